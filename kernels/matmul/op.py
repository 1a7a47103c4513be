"""matmul's entry point: its checks, and the forms into which it brings batches and shards."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias, get_args

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import all_int

import tinytk as tk

from ..checks import FLOATS, FP8, check_flags, check_shape, check_tensors, concrete
from ..sizes import Size, is_one, last_symbolic_axis
from .fp8 import Scaling, quantized, sharing_for
from .fused import Extras
from .options import Options, checked_scales, finished_matmul, inlined_epilogue
from .products import broadcast, multiply

_Product: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # of operands with the same batches, or a b with none


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
    epilogue: Callable[..., Any] | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    fp8: Scaling | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """epilogue(a @ b + bias), summed in float32, in `out_dtype` or else a's.

    a is [..., M, K], b is [K, N] or [..., K, N], and `bias` is [N]. A transposed view costs no copy. `epilogue` takes
    an element and then its index along each axis of the result, and is inlined.

    fp8 operands stand for themselves times `scale_a` and `scale_b`, and give bfloat16. With `fp8` set to "tensor",
    "row" or "block", operands of more bits are scaled and rounded so, forward and backward. `use_fast_accum` lets
    Hopper keep fewer bits of forward's fp8 sums. See docs/matmul.md.
    """
    check_flags(use_fast_accum=use_fast_accum)
    shape = _result_shape(a, b)
    a, b = concrete(a), concrete(b)
    is_fp8 = _check_fp8(a, b, scale_a, scale_b, fp8)
    if out_dtype not in (None, *FLOATS):
        raise TypeError(f"out_dtype must be bfloat16, float16 or float32, got {out_dtype}")
    dtype = out_dtype or (dtypes.bfloat16 if a.dtype in FP8 else a.dtype)
    if not is_fp8 and bias is None and epilogue is None:
        return _arranged(a, b, shape, functools.partial(_plain_product, dtype=dtype))

    if bias is not None:
        check_tensors(bias=bias)
        check_shape("bias", bias := concrete(bias), shape[-1:], "[N]")
    of_a, a_sharing = checked_scales("scale_a", scale_a, a.shape)
    of_b, b_sharing = checked_scales("scale_b", scale_b, b.shape[::-1])
    inlined, closed = (None, ()) if epilogue is None else inlined_epilogue(epilogue, len(shape))
    extras = Extras(of_a, of_b, bias, closed)
    options = Options(dtype, (a_sharing, b_sharing), fp8, fast_sums=use_fast_accum)
    if inlined is not None and any(map(inlined.uses, range(1, len(shape)))):  # so the axes must stay as they are
        if _sharded_axis(a, b, len(shape)) is not None or (is_fp8 and len(shape) > 2):
            raise ValueError(
                "an epilogue that uses the row or a batch takes neither sharded operands nor batches in fp8"
            )
        right = b if b.ndim == 2 else broadcast(b, shape)
        return finished_matmul(broadcast(a, shape), right, extras, options=options._replace(epilogue=inlined))

    def product(left: Tensor, right: Tensor) -> Tensor:
        by_column = inlined and inlined.renumbered({0: 0, len(shape): left.ndim})
        return finished_matmul(left, right, extras, options=options._replace(epilogue=by_column))

    if is_fp8:
        return product(a.reshape(math.prod(shape[:-1]), a.shape[-1]), b).reshape(shape)
    return _arranged(a, b, shape, product)


def quantize_fp8(
    x: Tensor, scaling: Scaling = "row", *, is_weight: bool = False, dtype: DType = dtypes.fp8e4m3
) -> tuple[Tensor, Tensor]:
    """A matrix [rows, K] in fp8, and its float32 scales, as `matmul` takes an `a`, or the transpose of a `b`.

    A block is 1 x 128, or with `is_weight` 128 x 128. The results have no gradient.
    """
    check_tensors(x=x)
    _check_scaling("scaling", scaling)
    if x.ndim != 2 or isinstance(x.device, tuple):
        raise ValueError(f"x must be a matrix on one device, got the shape {x.shape} on {x.device}")
    if dtype not in FP8:
        raise TypeError(f"dtype must be fp8e4m3 or fp8e5m2, got {dtype}")
    values, scales = quantized(concrete(x).detach(), sharing_for(scaling, is_weight=is_weight), dtype)
    assert scales is not None
    return values.detach(), scales.detach()


def _check_fp8(a: Tensor, b: Tensor, scale_a: object, scale_b: object, fp8: object) -> bool:
    """Whether the product is in fp8."""
    is_given = a.dtype in FP8
    if is_given != (b.dtype in FP8):
        raise TypeError(f"a and b must both be fp8, or neither; got {a.dtype} and {b.dtype}")
    if not is_given and (scale_a is not None or scale_b is not None):
        raise ValueError(f"scale_a and scale_b are for fp8 operands, got {a.dtype}. To round these, pass fp8='row'")
    if fp8 is not None:
        _check_scaling("fp8", fp8)
        if is_given:
            raise ValueError("a and b are fp8 already, so give their scales, and leave fp8 as None")
    if (is_fp8 := is_given or fp8 is not None) and (b.ndim != 2 or _sharded_axis(a, b, a.ndim) is not None):
        raise ValueError(f"in fp8, b must be a matrix, and a must not be sharded; got {_shapes(a, b)}")
    return is_fp8


def _check_scaling(name: str, scaling: object) -> None:
    if scaling not in get_args(Scaling):
        raise ValueError(f"{name} must be 'tensor', 'row' or 'block', got {scaling!r}")


def _arranged(a: Tensor, b: Tensor, shape: tuple[Size, ...], product: _Product) -> Tensor:
    axis = _sharded_axis(a, b, len(shape))
    if axis is not None:
        return _sharded_product(a, b, shape, axis, product)
    if b.ndim > 2:
        return product(broadcast(a, shape), broadcast(b, shape))
    if all_int(shape[:-1]):  # one tall product, so that b's gradient is one product too
        return product(a.reshape(math.prod(shape[:-1]), a.shape[-1]), b).reshape(shape)
    time = last_symbolic_axis(shape[:-1])  # which cannot be merged with the others in place, so they stay batches
    return product(a.transpose(time, -2), b).transpose(time, -2)


def _plain_product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    target = tk.target_for(a.device or b.device)
    return multiply(a, b, operand_dtype=target.operand_dtype(a.dtype, b.dtype), dtype=dtype, rank=a.ndim)


def _sharded_product(a: Tensor, b: Tensor, shape: tuple[Size, ...], axis: int, product: _Product) -> Tensor:
    """The sharded axis goes first. A weight is expanded along it, so that its gradient is summed over the devices."""
    if b.ndim == 2 and all(map(is_one, shape[:axis])):
        devices = len(a.device or ())
        tall = a.reshape(devices, math.prod(shape[:-1]) // devices, a.shape[-1])
        return product(tall, b.expand(devices, *b.shape)).reshape(shape)
    if axis == len(shape) - 2:
        raise ValueError(f"a may be sharded along its rows only if there are no batches; got {_shapes(a, b)}")
    a = broadcast(a, shape).transpose(0, axis)
    b = broadcast(b, shape).transpose(0, axis)
    return product(a, b).transpose(0, axis)


def _result_shape(a: Tensor, b: Tensor) -> tuple[Size, ...]:
    check_tensors(FP8, a=a, b=b)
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


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"a {a.shape} and b {b.shape}"
