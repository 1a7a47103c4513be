"""Checks and records a matrix product."""

from __future__ import annotations

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir.layout import FRAGMENT
from ..ir.statements import Declare, Product
from ..ir.tiles import Registers, SharedWindow
from ..ir.uops import FP8, HALVES
from .recorder import current


def multiply(
    a: Registers | SharedWindow,
    b: Registers | SharedWindow,
    into: Registers | None,
    warps: int,
    *,
    fast_sums: bool = False,
) -> Registers:
    dtype, shape = _result_dtype(a.dtype, b.dtype), (a.shape[0], b.shape[1])
    if a.shape[1] != b.shape[0]:
        raise KernelError(f"cannot multiply a {a.shape} tile by a {b.shape} tile")
    if any(size % FRAGMENT for size in a.shape + b.shape) or a.shape[1] * a.dtype.itemsize % (2 * FRAGMENT):
        raise KernelError(
            f"mma needs sizes that are multiples of {FRAGMENT}, and of {2 * FRAGMENT} along the sum of 8-bit "
            f"operands; got {a.shape} and {b.shape}. A Span may overhang its tensor"
        )
    if into is not None and (into.shape, into.dtype) != (shape, dtype):
        kind = "an int32" if dtype == dtypes.int32 else "a float32"
        raise KernelError(f"into must be {kind} register tile of shape {shape}, got {into.dtype} and {into.shape}")
    result = into or Registers(shape, dtype, warps)
    if into is None:
        current().add(Declare(result), [result])
    current().add(Product(result, a, b, accumulate=into is not None, fast_sums=bool(fast_sums)))
    return result


def _result_dtype(a: DType, b: DType) -> DType:
    if a == b == dtypes.int8:
        return dtypes.int32
    if (a == b and a in (*HALVES, dtypes.float32)) or (a in FP8 and b in FP8):
        return dtypes.float32
    raise KernelError(
        f"mma needs two float16, two bfloat16, two float32, two fp8 or two int8 tiles, got {a} and {b}. "
        "Cast both, as to target.operand_dtype()"
    )
