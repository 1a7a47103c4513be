"""Operands that a GPU cannot multiply, as sums of 16-bit floats that lose nothing of them."""

from __future__ import annotations

from tinygrad import dtypes
from tinygrad.dtype import DType

from ...ir.arithmetic import where
from ...ir.uops import FP8, TF32_BITS
from ...ir.variables import Function, variable


def as_halves(dtype: DType) -> tuple[DType, list[Function]]:
    """The terms' dtype, and the function that gives each from an element."""
    if dtype in FP8:
        return dtypes.float16, [Function.identity(dtypes.float32)]
    x = variable("x", dtypes.float32)
    bits = x.bitcast(dtypes.uint32) & TF32_BITS
    whole = bits.bitcast(dtypes.float32)
    # Strictly nearer to zero, so that the rest is never 0: an infinity in the other operand would make that NaN.
    high = where(whole == 0, whole, (bits - 1 & 0xFFFF0000).bitcast(dtypes.float32))
    return dtypes.bfloat16, [Function((x,), (high,)), Function((x,), (whole - high,))]
