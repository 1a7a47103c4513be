"""Conversions to and from 16-bit floats, which registers and expressions hold as float32."""

from __future__ import annotations

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from . import uops
from .scalar import Scalar, scalar, uop, where
from .uops import HALVES, unsigned


def held_as(dtype: DType) -> DType:
    return dtypes.float32 if dtype in HALVES else dtype


def unpack(word: UOp, half: Scalar, dtype: DType) -> Scalar:
    """The low or the high float of a uint32."""
    if dtype == dtypes.bfloat16:
        low = uops.bitcast(word << unsigned(16), dtypes.float32)
        high = uops.bitcast(word & unsigned(0xFFFF0000), dtypes.float32)
        return where(half == 0, Scalar(low), Scalar(high))
    bits = uops.cast(word >> uop(half * 16, dtypes.uint32), dtypes.uint16)
    return Scalar(uops.cast(uops.bitcast(bits, dtypes.float16), dtypes.float32))


def rounded_bits(value: Scalar, dtype: DType) -> UOp:
    """The nearest even 16-bit float, in the low half of a uint32."""
    single = uop(value, dtypes.float32)
    if dtype == dtypes.float16:
        return uops.cast(uops.bitcast(UOp(Ops.CAST, dtype, (single,), dtype), dtypes.uint16), dtypes.uint32)
    bits = uops.bitcast(single, dtypes.uint32)
    rounded = (bits + unsigned(0x7FFF) + ((bits >> unsigned(16)) & unsigned(1))) >> unsigned(16)
    return uops.select(UOp(Ops.CMPEQ, src=(single, single)), rounded, unsigned(0x7FC0))


def converted(value: Scalar, dtype: DType) -> Scalar:
    if dtype in HALVES:
        return unpack(rounded_bits(value, dtype), scalar(0), dtype)
    return Scalar(uop(value, dtype))


def read_element(source: UOp, dtype: DType) -> Scalar:
    """One element of memory."""
    if dtype in HALVES:
        return unpack(uops.cast(uops.load(source, dtypes.uint16)[0], dtypes.uint32), scalar(0), dtype)
    return Scalar(uops.cast(uops.load(source, dtypes.uint8 if dtype == dtypes.bool else dtype)[0], dtype))
