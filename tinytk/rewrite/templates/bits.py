"""Small integers, kept as fields of the 32-bit words that they were loaded in.

A format unpacks a byte at a time, and then converts to float, which is slow. From fields, the same value takes one
logical instruction and one addition: the bits go where they lie into the fraction of a power of two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

import tinytk as tk

Words: TypeAlias = Callable[[Hashable], tk.Scalar]
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127
_HALF_WORD = 16


class Field(NamedTuple):
    """`width` bits of word ^ flipped, from its bit `first`, which stand at bit `place` of a value."""

    word: Hashable
    first: int
    width: int
    place: int = 0
    flipped: int = 0

    @property
    def mask(self) -> int:
        return 2**self.width - 1 << self.place


class Bits(NamedTuple):
    """The sum of `offset` and of fields that do not overlap."""

    fields: tuple[Field, ...]
    offset: int = 0

    @property
    def mask(self) -> int:
        return sum(field.mask for field in self.fields)

    def fits(self, dtype: DType) -> bool:
        return dtype.min <= self.offset and self.offset + self.mask <= dtype.max

    def between(self, low: int, high: int) -> Bits:
        """With only the bits from `low` up to `high`."""
        fields = []
        for field in self.fields:
            start, stop = max(field.place, low), min(field.place + field.width, high)
            if start < stop:
                fields.append(field._replace(first=field.first + start - field.place, width=stop - start, place=start))
        return Bits(tuple(fields))

    def shifted(self, left: int) -> Bits:
        kept = self.between(-left, 32 - left)
        return Bits(tuple(field._replace(place=field.place + left) for field in kept.fields))

    def wrapped(self, dtype: DType) -> Bits | None:
        """What it becomes in `dtype`. A sign bit is flipped, which leaves a field with an offset."""
        width = 8 * dtype.itemsize
        if self.fits(dtype) or self.offset:
            return self if self.fits(dtype) else None
        if (low := self.between(0, width)).fits(dtype):
            return low
        field = low.fields[0]
        if len(low.fields) > 1 or field.width < width or field.first % width or field.flipped:
            return None
        signs = sum(1 << bit for bit in range(width - 1, 32, width))
        return Bits((field._replace(flipped=signs),), -(2 ** (width - 1)))

    def as_integer(self, words: Words, dtype: DType) -> tk.Scalar:
        return (self._gathered(words, 0, 0).cast(dtypes.int64 if self.offset else dtypes.uint32) + self.offset).cast(
            dtype
        )

    def as_float(self, words: Words) -> tk.Scalar | None:
        if (shift := self._shift_into_fraction()) is None:
            return None
        exponent = _FRACTION_BITS - shift
        power = self._gathered(words, shift, exponent + _EXPONENT_BIAS << _FRACTION_BITS).bitcast(dtypes.float32)
        return power - float(2**exponent - self.offset)

    def as_subnormal(self, words: Words) -> tuple[tk.Scalar, float] | None:
        """The fields as a tiny float, and the factor that brings it to their value."""
        if (shift := self._shift_into_fraction()) is None:
            return None
        return self._gathered(words, shift, 0).bitcast(dtypes.float32), 2.0 ** (
            _EXPONENT_BIAS + _FRACTION_BITS - 1 - shift
        )

    def _shift_into_fraction(self) -> int | None:
        """It leaves the first field where it lies in its word, or in the word's upper half, if it can."""
        room = _FRACTION_BITS - self.mask.bit_length()
        if room < 0 or not self.fields or abs(self.offset) >= 2**_HALF_WORD:
            return None
        shift = (self.fields[0].first - self.fields[0].place) % _HALF_WORD
        return shift if shift <= room else 0

    def _gathered(self, words: Words, shift: int, others: int) -> tk.Scalar:
        """The fields << shift | others. Neighbouring values shift their words alike, and so share that work."""
        parts = [tk.apply(lambda x: x.cast(dtypes.uint32), others)] if others or not self.fields else []
        for field in self.fields:
            word, left = words(field.word), field.place + shift - field.first
            word = word ^ field.flipped if field.flipped else word
            parts.append((word << left if left > 0 else word >> -left if left else word) & field.mask << shift)
        found: tk.Scalar = functools.reduce(lambda earlier, masked: masked | earlier, parts)
        return found


def applied(op: Ops, dtype: DType, x: Bits, other: Bits | int | None = None) -> Bits | bool | None:
    """An integer operation's result, if that is fields too, or is a comparison that is always the same."""
    if op is Ops.CMPLT and isinstance(other, int):
        return False if x.offset >= other else True if x.offset + x.mask < other else None
    found = _unwrapped(op, x, other) if dtype in dtypes.ints and dtype.itemsize <= 4 else None
    return found and found.wrapped(dtype)


def _unwrapped(op: Ops, x: Bits, other: Bits | int | None) -> Bits | None:
    if other is None:
        return x if op in (Ops.CAST, Ops.BITCAST) else None
    if isinstance(other, Bits):
        is_sum = not x.mask & other.mask and (op is Ops.ADD or (op is Ops.OR and not x.offset and not other.offset))
        return Bits(_joined(x.fields + other.fields), x.offset + other.offset) if is_sum else None
    if op is Ops.ADD:
        return x._replace(offset=x.offset + other)
    if x.offset or other < 0:
        return None
    lowest = (other & -other).bit_length() - 1
    if op is Ops.AND and other and (other + 2**lowest).bit_count() == 1:
        return x.between(lowest, other.bit_length())
    if op in (Ops.SHL, Ops.SHR) and other < 32:
        return x.shifted(other if op is Ops.SHL else -other)
    if op in (Ops.MUL, Ops.CDIV, Ops.FLOORDIV) and other.bit_count() == 1:
        return x.shifted(lowest if op is Ops.MUL else -lowest)
    return None


def _joined(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """Neighbours in a value that are neighbours in a word become one."""
    found: list[Field] = []
    for field in sorted(fields, key=lambda field: field.place):
        last = found[-1] if found else None
        if last and field == last._replace(
            first=last.first + last.width, width=field.width, place=last.place + last.width
        ):
            found[-1] = last._replace(width=last.width + field.width)
        else:
            found.append(field)
    return tuple(found)
