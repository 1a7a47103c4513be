"""Positions in a tensor, as sums of the digits of a kernel's axes. Equal positions are usually equal objects."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad.helpers import ceildiv


class Axis(NamedTuple):
    """A variable from 0 up to `size`."""

    name: str
    size: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.size - 1

    @property
    def value(self) -> Index:
        return _sum([(Digit(self, 1, self.size), 1)])


class Digit(NamedTuple):
    """of // step % size"""

    of: Axis | Index
    step: int
    size: int

    @property
    def is_leading(self) -> bool:
        """Whether the remainder changes nothing."""
        return self.of.bounds[1] < self.step * self.size

    def split(self, base: int) -> tuple[Digit, Digit] | None:
        """This digit // base and % base, if those are digits too."""
        if self.size <= base or (self.size % base and not self.is_leading):
            return None
        return Digit(self.of, self.step * base, ceildiv(self.size, base)), Digit(self.of, self.step, base)


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Digit, int], ...] = ()  # each with its factor
    constant: int = 0

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return _sum(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        return _sum(((digit, own * factor) for digit, own in self.terms), self.constant * factor)

    def __divmod__(self, base: int) -> tuple[Index, Index]:
        return _divided(self, base)

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        reaches = [(digit.size - 1) * factor for digit, factor in self.terms]
        return self.constant + sum(x for x in reaches if x < 0), self.constant + sum(x for x in reaches if x > 0)

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        owners = [digit.of for digit, _ in self.terms]
        return frozenset(axis for of in owners for axis in (of.axes if isinstance(of, Index) else [of]))

    def strides(self, axes: Sequence[Axis]) -> tuple[int, ...] | None:
        """None unless it is `constant` plus a multiple of each axis, and no multiple is negative."""
        factors = dict(self.terms)
        found = tuple(factors.pop(Digit(axis, 1, axis.size), 0) for axis in axes)
        return None if factors or min(found, default=0) < 0 else found

    def substituted(self, values: Mapping[Axis, Index]) -> Index:
        total = Index((), self.constant)
        for (of, step, size), factor in self.terms:
            whole = of.substituted(values) if isinstance(of, Index) else values.get(of, of.value)
            total += divmod(divmod(whole, step)[0], size)[1] * factor
        return total

    def at(self, values: Mapping[Axis, Any]) -> Any:
        """Its value, where those of the axes are numbers, scalars or tiles."""
        total = self.constant
        for digit, factor in self.terms:
            quotient = (digit.of.at(values) if isinstance(digit.of, Index) else values[digit.of]) // digit.step
            total = total + (quotient if digit.is_leading else quotient % digit.size) * factor
        return total


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The position in a dense tensor. Along an axis of size 1 any coordinate counts as 0, which broadcasts."""
    terms: list[tuple[Digit, int]] = []
    constant = 0
    for axis, coordinate in enumerate(coordinates):
        stride = math.prod(shape[axis + 1 :]) * (shape[axis] > 1)
        terms += [(digit, factor * stride) for digit, factor in coordinate.terms]
        constant += coordinate.constant * stride
    return _sum(terms, constant)


def unravel(position: Index, shape: Sequence[int]) -> list[Index]:
    coordinates = []
    for axis, size in reversed(list(enumerate(shape))):
        is_slowest = math.prod(shape[:axis]) == 1
        position, coordinate = (Index(), position) if is_slowest and size > 1 else divmod(position, size)
        coordinates.append(coordinate)
    return coordinates[::-1]


@functools.lru_cache(maxsize=4096)
def _divided(index: Index, base: int) -> tuple[Index, Index]:
    high, low = [], []
    for digit, factor in index.terms:
        sign = 1 if factor > 0 else -1
        whole, rest = divmod(abs(factor), base)
        high.append((digit, sign * whole))
        if rest and base % rest == 0 and (parts := digit.split(base // rest)):
            high.append((parts[0], sign))
            digit = parts[1]
        low.append((digit, sign * rest))
    remainder = _sum(low, index.constant)
    carried = remainder.bounds[0] // base
    quotient, remainder = _sum(high, carried), remainder + -carried * base
    if (largest := remainder.bounds[1]) < base:
        return quotient, remainder
    carry = Digit(remainder, base, largest // base + 1)
    return quotient + Index(((carry, 1),)), Index(((Digit(remainder, 1, base), 1),))


def _sum(terms: Iterable[tuple[Digit, int]], constant: int = 0) -> Index:
    factors: dict[Digit, int] = {}
    for digit, factor in terms:
        factors[digit] = factors.get(digit, 0) + factor
    factors = {digit: factor for digit, factor in factors.items() if factor and digit.size > 1}
    for low, factor in factors.items():
        others = [term for term in factors.items() if term[0] is not low]
        if isinstance(low.of, Index) and low.step == 1 and low.is_leading:
            return _sum(others, constant) + low.of * factor
        for high, its_factor in others:
            if (high.step, its_factor, high.of) == (low.step * low.size, factor * low.size, low.of):
                size = min(low.size * high.size, low.of.bounds[1] // low.step + 1)
                rest = [term for term in others if term[0] is not high]
                return _sum([*rest, (Digit(low.of, low.step, size), factor)], constant)
    return Index(tuple(sorted(factors.items(), key=_rank)), constant)


def _rank(term: tuple[Digit, int]) -> tuple[int, int, int, str]:
    (of, step, size), factor = term
    return -factor, step, size, of.name if isinstance(of, Axis) else repr(of)
