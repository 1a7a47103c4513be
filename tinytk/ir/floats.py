"""Conversions to and from floats of 8 and 16 bits, which registers and expressions hold as float32."""

from __future__ import annotations

import math
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from . import uops
from .uops import FP8, HALVES, unsigned

NARROW = (*HALVES, *FP8)
_INFINITY = 0x7F800000


class _Fp8(NamedTuple):
    fraction_bits: int
    bias: int
    largest: int  # as bits, like the next
    infinity: int  # e4m3 has none, so that is its NaN


_FORMATS = {dtypes.fp8e4m3: _Fp8(3, 7, 0x7E, 0x7F), dtypes.fp8e5m2: _Fp8(2, 15, 0x7B, 0x7C)}


def held_as(dtype: DType) -> DType:
    return dtypes.float32 if dtype in NARROW else dtype


def stored_as(dtype: DType) -> DType:
    """The dtype of one element's load or store."""
    return dtypes.uint16 if dtype in HALVES else dtypes.uint8 if dtype in (*FP8, dtypes.bool) else dtype


def from_stored(bits: UOp, dtype: DType) -> UOp:
    return widened(uops.cast(bits, dtypes.uint32), dtype) if dtype in NARROW else uops.cast(bits, dtype)


def to_stored(value: UOp, dtype: DType) -> UOp:
    return uops.cast(rounded_bits(value, dtype) if dtype in NARROW else uops.cast(value, dtype), stored_as(dtype))


def converted(value: UOp, dtype: DType) -> UOp:
    return widened(rounded_bits(value, dtype), dtype) if dtype in NARROW else uops.cast(value, dtype)


def read_element(source: UOp, dtype: DType) -> UOp:
    return from_stored(uops.load(source, stored_as(dtype))[0], dtype)


def widened(bits: UOp, dtype: DType) -> UOp:
    """The float in the low bits of a uint32."""
    if dtype == dtypes.bfloat16:
        return uops.bitcast(bits << unsigned(16), dtypes.float32)
    if dtype == dtypes.float16:
        return uops.cast(uops.bitcast(uops.cast(bits, dtypes.uint16), dtypes.float16), dtypes.float32)
    if dtype == dtypes.fp8e5m2:
        return widened(bits << unsigned(8), dtypes.float16)
    size, sign = bits & unsigned(0x7F), bits & unsigned(0x80)
    small = widened(sign << unsigned(8) | size << unsigned(7), dtypes.float16)  # whose exponent's bias is 8 more
    return uops.select(_below(size, 0x7F), small * _float(2**8), _float(math.nan))


def rounded_bits(value: UOp, dtype: DType) -> UOp:
    """The nearest even float, in the low bits of a uint32."""
    single = uops.cast(value, dtypes.float32)
    if dtype in FP8:
        return _rounded_to_fp8(single, _FORMATS[dtype])
    if dtype == dtypes.float16:
        return uops.cast(uops.bitcast(UOp(Ops.CAST, dtype, (single,), dtype), dtypes.uint16), dtypes.uint32)
    rounded = _without_low_bits(uops.bitcast(single, dtypes.uint32), 16)
    return uops.select(UOp(Ops.CMPEQ, src=(single, single)), rounded, unsigned(0x7FC0))


def with_bfloat16_on_top(single: UOp) -> UOp:
    """`rounded_bits` in the high half of a uint32, whose low half is arbitrary. That saves a shift."""
    if single.op is Ops.BITCAST and single.src[0].op is Ops.SHL and single.src[0].src[1] is unsigned(16):
        return single.src[0]  # it is a bfloat16 already
    rounded = _carried(uops.bitcast(single, dtypes.uint32), 16)
    return uops.select(UOp(Ops.CMPEQ, src=(single, single)), rounded, unsigned(0x7FC00000))


def _rounded_to_fp8(single: UOp, form: _Fp8) -> UOp:
    """As in tinygrad, a finite number that is too large becomes the largest."""
    bits = uops.bitcast(single, dtypes.uint32)
    size, sign = bits & unsigned(0x7FFFFFFF), bits >> unsigned(24) & unsigned(0x80)
    rebias, dropped = 127 - form.bias, 23 - form.fraction_bits
    normal = _without_low_bits(size, dropped) + unsigned(-(rebias << form.fraction_bits) % 2**32)
    # Adding a number whose last place is the least subnormal rounds to a count of those.
    anchor = _float(2.0 ** (dropped + 1 - form.bias))
    subnormal = uops.bitcast(uops.bitcast(size, dtypes.float32) + anchor, dtypes.uint32) & unsigned(0xFF)
    finite = uops.select(_below(normal, form.largest), normal, unsigned(form.largest))
    finite = uops.select(_below(size, rebias + 1 << 23), subnormal, finite)
    special = uops.select(_below(size, _INFINITY + 1), unsigned(form.infinity), unsigned(0x7F))
    return sign | uops.select(_below(size, _INFINITY), finite, special)


def _without_low_bits(bits: UOp, count: int) -> UOp:
    return _carried(bits, count) >> unsigned(count)


def _carried(bits: UOp, count: int) -> UOp:
    """Rounded to the nearest even, if the low `count` bits are then dropped."""
    is_odd = bits >> unsigned(count) & unsigned(1)
    return bits + unsigned(2 ** (count - 1) - 1) + is_odd


def _below(bits: UOp, limit: int) -> UOp:
    return UOp(Ops.CMPLT, src=(bits, unsigned(limit)))


def _float(value: float) -> UOp:
    return uops.const(float(value), dtypes.float32)
