"""matmul: one kernel, whose gradients are itself on transposed views. A small result with a long sum is made in parts."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import sint

import tinytk as tk

from ..checks import check_tensors, concrete, power_of_two_from, round_up, shape_of
from ..repack import repacked
from .tiles import depth_parts, matmul_tiles

_BAND = 16  # jobs go down this many rows of tiles before moving right, so that those running together share operands in the cache


@tk.kernel(independent=1)
def product(
    ker: tk.Block,
    c: tk.Global,
    a: tk.Global,
    b: tk.Global,
    a_copy: tk.Global | None,
    b_copy: tk.Global | None,
    *,
    dtype: DType,
    parts: int = 1,
) -> None:
    """With several `parts`, c has an axis for them before its rows, and each sums over its own share of the depth.

    A copy is read in its operand's place, and the gradient goes to the operand.
    """
    (*batches, m, depth), n = a.shape, b.shape[-1]
    a, b = a if a_copy is None else a_copy, b if b_copy is None else b_copy
    tile = ker.choose(*matmul_tiles(ker.target, math.prod(batches) * parts, m, n))
    band, share = math.gcd(-(-m // tile.rows), _BAND), round_up(-(-depth // parts), tile.depth)
    ker.launch(tile.warps)
    for *batch, part, top, cols, level in ker.work(
        *batches, parts, tk.blocks(m, band * tile.rows), tk.blocks(n, tile.cols), band
    ):
        rows, total = tk.Span(top.start + level * tile.rows, tile.rows), ker.zeros(tile.rows, tile.cols)
        steps = tk.blocks(tk.minimum((part + 1) * share, depth), tile.depth, start=part * share)
        for _, (left, right) in ker.pipeline(
            steps, a[*batch, rows].cast(dtype).T, b[*batch, :, cols].cast(dtype), stages=tile.stages
        ):
            ker.mma(left.T, right, into=total)
        c[*batch, *[part] * (parts > 1), rows, cols] = total


@tk.kernel(independent=1)
def product_sum(ker: tk.Block, c: tk.Global, a: tk.Global, b: tk.Global, partial: tk.Global, *, dtype: DType) -> None:
    """Adds the parts in a fixed order. The gradient hangs on this kernel, so it also takes a and b."""
    *batches, m, n = c.shape
    width = min(power_of_two_from(n), 256)
    for *batch, rows, cols in ker.work(*batches, tk.blocks(m, 1024 // width), tk.blocks(n, width), persistent=False):
        first, *others = (ker.load(partial[*batch, part, rows, cols], wide=4) for part in range(partial.shape[-3]))
        c[*batch, rows, cols] = sum(others, first)


def _multiply(result: tk.Output, a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    (*batches, m, depth), n = shape_of(a), shape_of(b)[-1]
    copies = repacked(a, dtype, uses=n, partner=b), repacked(b, dtype, uses=m, partner=a)
    if (parts := depth_parts(tk.target_for(a.device or b.device), math.prod(batches), m, n, depth)) == 1:
        return product(result, a, b, *copies, dtype=dtype)[0]
    (partial,) = product(
        tk.Output((*batches, parts, m, n), dtypes.float32), a.detach(), b.detach(), *copies, dtype=dtype, parts=parts
    )
    return product_sum(result, a, b, partial, dtype=dtype)[0]


@product.gradient
@product_sum.gradient
def _gradients(
    grads: Mapping[str, Tensor], c: Tensor, a: Tensor, b: Tensor, *_: Tensor | None, dtype: DType
) -> dict[str, Tensor]:
    grad = grads["c"].cast(c.dtype)
    return {
        "a": _product_like(a, grad, b.transpose(-1, -2), grad),
        "b": _product_like(b, a.transpose(-1, -2), grad, grad),
    }


def _product_like(like: Tensor, left: Tensor, right: Tensor, grad: Tensor) -> Tensor:
    # A float32 gradient may be of any size, so it must not be rounded to float16.
    dtype = tk.target_for(grad.device).operand_dtype(
        left.dtype, right.dtype, dtypes.bfloat16 if grad.dtype == dtypes.float32 else grad.dtype
    )
    if (result := tk.Output.like(like)).order[-1] == like.ndim - 1:
        return _multiply(result, left, right, dtype)
    # A weight that came transposed gets its gradient the way it is stored.
    return _multiply(
        tk.Output.like(like.transpose(-1, -2)), right.transpose(-1, -2), left.transpose(-1, -2), dtype
    ).transpose(-1, -2)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, summed in float32, in a's dtype. a is [..., M, K] and b is [K, N] or [..., K, N]. A transposed view costs no copy."""
    check_tensors(a=a, b=b)
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a must be [..., M, K] and b must be [K, N] or [..., K, N], got a {a.shape} and b {b.shape}")
    try:
        batches = np.broadcast_shapes(shape_of(a)[:-2], shape_of(b)[:-2])
    except ValueError:
        raise ValueError(f"the leading axes of a and b must broadcast, got a {a.shape} and b {b.shape}") from None
    shape, a, b = (*batches, a.shape[-2], b.shape[-1]), concrete(a), concrete(b)
    if (axis := _sharded_axis(a, b, len(shape))) is not None:
        return _sharded(a, b, shape, axis)
    if b.ndim == 2:  # one tall product, so that b's gradient is one product too
        a = a.reshape(math.prod(shape_of(a)[:-1]), a.shape[-1])
    else:
        a, b = a.expand(*batches, *a.shape[-2:]), b.expand(*batches, *b.shape[-2:])
    return _product(a, b).reshape(shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    dtype = tk.target_for(a.device or b.device).operand_dtype(a.dtype, b.dtype)
    return _multiply(tk.Output((*a.shape[:-1], b.shape[-1]), a.dtype), a, b, dtype)


def _sharded_axis(a: Tensor, b: Tensor, rank: int) -> int | None:
    """Of the result."""
    found = {
        name: x.uop.axis + rank - x.ndim
        for name, x in (("a", a), ("b", b))
        if isinstance(x.device, tuple) and x.uop.axis is not None
    }
    if len(set(found.values())) > 1 or found.get("a", 0) > rank - 2 or found.get("b", -1) > rank - 3:
        raise ValueError(
            "a and b must be sharded along one batch axis, or a alone along its rows; "
            f"got a {a.shape} along {a.uop.axis} and b {b.shape} along {b.uop.axis}"
        )
    return next(iter(found.values()), None)


def _sharded(a: Tensor, b: Tensor, shape: tuple[sint, ...], axis: int) -> Tensor:
    """The sharded axis goes first. A weight is expanded along it, so that its gradient is summed over the devices."""
    if b.ndim == 2 and math.prod(shape[:axis]) == 1:
        devices = len(a.device or "")
        return _product(
            a.reshape(devices, math.prod(shape[:-1]) // devices, a.shape[-1]), b.expand(devices, *b.shape)
        ).reshape(shape)
    if axis == len(shape) - 2:
        raise ValueError(
            f"a may be sharded along its rows only if there are no batches; got a {a.shape} and b {b.shape}"
        )
    a, b = (x.expand(*shape[:-2], *x.shape[-2:]).transpose(0, axis) for x in (a, b))
    return _product(a, b).transpose(0, axis)
