"""matmul's entry point, and its gradient: two more products, on transposed views."""

from __future__ import annotations

import functools
import itertools
import math

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import all_int

import tinytk as tk

from ..checks import check_tensors, concrete
from ..repack import repacked
from ..sizes import Size, is_one, last_symbolic_axis
from .launches import launch
from .tiles import Axis

_SMALLEST_TILE = 64  # fewer tokens take as long as this many
# What each axis of a product becomes.
_IN_DA: dict[Axis, Axis] = {"rows": "rows", "cols": "depth", "depth": "cols"}
_IN_DB: dict[Axis, Axis] = {"rows": "depth", "cols": "cols", "depth": "rows"}
_TRANSPOSED: dict[Axis, Axis] = {"rows": "cols", "cols": "rows", "depth": "depth"}


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, summed in float32, in a's dtype.

    a is [..., M, K] and b is [K, N] or [..., K, N]. A transposed view costs no copy.
    """
    shape = _result_shape(a, b)
    a, b = concrete(a), concrete(b)
    axis = _sharded_axis(a, b, len(shape))
    if axis is not None:
        return _sharded_product(a, b, shape, axis)
    if b.ndim > 2:
        return _batched_product(_broadcast(a, shape), _broadcast(b, shape))
    if all_int(shape[:-1]):  # one tall product, so that b's gradient is one product too
        return _batched_product(a.reshape(math.prod(shape[:-1]), a.shape[-1]), b).reshape(shape)
    time = last_symbolic_axis(shape[:-1])  # which cannot be merged with the others in place, so they stay batches
    return _batched_product(a.transpose(time, -2), b).transpose(time, -2)


@tk.op
def _multiply(
    a: Tensor,
    b: Tensor,
    *,
    operand_dtype: DType,
    dtype: DType,
    rank: int,
    order: tuple[int, ...] = (),
    tokens: Axis = "rows",
    is_gradient: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """a @ b, for operands with the same batches. `dtype`, `rank` and `order` are the result's.

    An operand may have no batches, and is then broadcast. If the result has none, it is summed over them.
    """
    batches = max(a.shape[:-2], b.shape[:-2], key=len)
    shape = (*batches, a.shape[-2], b.shape[-1])
    count = {"rows": shape[-2], "cols": shape[-1], "depth": a.shape[-1]}[tokens]
    idle = _SMALLEST_TILE / count if isinstance(count, int) and 1 < count < _SMALLEST_TILE else 1
    left = _broadcast(_loadable(a, operand_dtype, shape[-1], b, idle), shape)
    right = _broadcast(_loadable(b, operand_dtype, shape[-2], a, idle), shape)
    result = tk.Output(shape[-rank:], dtype, order=order)
    return launch(result, left, right, operand_dtype, tokens, is_gradient), (a, b)


@_multiply.gradient
def _gradients(
    dc: Tensor, operands: tuple[Tensor, Tensor], *, dtype: DType, tokens: Axis, **_: object
) -> dict[str, Tensor]:
    """da = dc @ b^T, and db = a^T @ dc."""
    a, b = operands
    dc = dc.cast(dtype)
    # A float32 gradient may be of any size, so it must not be rounded to float16.
    dc_rounded = dtypes.bfloat16 if dtype == dtypes.float32 else dtype
    target = tk.target_for(dc.device)
    da = _product_like(a, dc, _transposed(b), target.operand_dtype(dc_rounded, b.dtype), _IN_DA[tokens])
    db = _product_like(b, _transposed(a), dc, target.operand_dtype(dc_rounded, a.dtype), _IN_DB[tokens])
    return {"a": da, "b": db}


def _product_like(like: Tensor, left: Tensor, right: Tensor, operand_dtype: DType, tokens: Axis) -> Tensor:
    """left @ right, stored as `like` is. So a weight that came transposed gets its gradient transposed."""
    order = tk.Output.like(like).order
    multiply = functools.partial(
        _multiply, operand_dtype=operand_dtype, dtype=like.dtype, rank=like.ndim, is_gradient=True
    )
    if order[-1] == like.ndim - 1:
        return multiply(left, right, order=order, tokens=tokens)
    return _transposed(multiply(_transposed(right), _transposed(left), tokens=_TRANSPOSED[tokens]))


def _batched_product(a: Tensor, b: Tensor) -> Tensor:
    target = tk.target_for(a.device or b.device)
    return _multiply(a, b, operand_dtype=target.operand_dtype(a.dtype, b.dtype), dtype=a.dtype, rank=a.ndim)


def _sharded_product(a: Tensor, b: Tensor, shape: tuple[Size, ...], axis: int) -> Tensor:
    """The sharded axis goes first. A weight is expanded along it, so that its gradient is summed over the devices."""
    if b.ndim == 2 and all(map(is_one, shape[:axis])):
        devices = len(a.device or ())
        tall = a.reshape(devices, math.prod(shape[:-1]) // devices, a.shape[-1])
        return _batched_product(tall, b.expand(devices, *b.shape)).reshape(shape)
    if axis == len(shape) - 2:
        raise ValueError(f"a may be sharded along its rows only if there are no batches; got {_shapes(a, b)}")
    a = _broadcast(a, shape).transpose(0, axis)
    b = _broadcast(b, shape).transpose(0, axis)
    return _batched_product(a, b).transpose(0, axis)


def _result_shape(a: Tensor, b: Tensor) -> tuple[Size, ...]:
    check_tensors(a=a, b=b)
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1:] != b.shape[-2:-1]:
        raise ValueError(f"a must be [..., M, K] and b must be [K, N] or [..., K, N], got {_shapes(a, b)}")
    pairs = list(itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if not all(is_one(x) or is_one(y) or x == y for x, y in pairs):
        raise ValueError(f"the leading axes of a and b must broadcast, got {_shapes(a, b)}")
    batches, m, n = (y if is_one(x) else x for x, y in pairs), a.shape[-2], b.shape[-1]
    return *batches, m, n


def _sharded_axis(a: Tensor, b: Tensor, rank: int) -> int | None:
    """Of the result, which has `rank` axes."""
    a_axis, b_axis = _axis_in_result(a, rank), _axis_in_result(b, rank)
    a_fits = a_axis is None or a_axis <= rank - 2
    b_fits = b_axis is None or (b_axis <= rank - 3 and a_axis in (None, b_axis))
    if not (a_fits and b_fits):
        raise ValueError(
            "a and b must be sharded along one batch axis, or a alone along its rows; "
            f"got a {a.shape} along {a.uop.axis} and b {b.shape} along {b.uop.axis}"
        )
    return b_axis if a_axis is None else a_axis


def _axis_in_result(x: Tensor, rank: int) -> int | None:
    if not isinstance(x.device, tuple) or x.uop.axis is None:
        return None
    return x.uop.axis + rank - x.ndim


def _loadable(x: Tensor, dtype: DType, uses: Size, partner: Tensor, idle: float) -> Tensor:
    copy = repacked(x, dtype, uses, partner, idle=idle)
    return x if copy is None else copy


def _broadcast(x: Tensor, result_shape: tuple[Size, ...]) -> Tensor:
    return x.expand(*result_shape[:-2], *x.shape[-2:])


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"a {a.shape} and b {b.shape}"
