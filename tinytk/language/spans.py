"""Runs of indices: a Span names a tile's place along an axis, and Blocks is a sequence of them."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from ..errors import KernelError
from ..ir.arithmetic import maximum
from ..ir.scalar import Int, Scalar, assume, bounds, index, scalar
from .slices import Run
from .tile import Tile, positions


def static_size(size: object, what: str) -> int:
    if not isinstance(size, numbers.Integral) or int(size) < 1:
        raise KernelError(f"{what} must be a positive Python integer, got {size!r}")
    return int(size)


@dataclass(frozen=True, eq=False)
class Span(Run):
    """`size` consecutive indices from `start`. It may overhang the tensor that it indexes.

    The indices below `low`, which is counted as `start` is, overhang too.
    """

    start: Int
    size: int
    low: Int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", index(self.start))
        object.__setattr__(self, "size", static_size(self.size, "a span's size"))
        object.__setattr__(self, "low", None if self.low is None else index(self.low))

    @property
    def stop(self) -> Int:
        return self.start + self.size

    @property
    def indices(self) -> Tile:
        """The indices as a [size, 1] tile, which takes no registers."""
        return positions(self.size, self.start)

    def __eq__(self, other: object) -> Any:
        """A Scalar, if either has a run-time bound."""
        if not isinstance(other, Span) or self.size != other.size or (self.low is None) != (other.low is None):
            return False
        return (self.start == other.start) & (self.low == other.low)

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> int:
        return hash((self.start, self.size))


@dataclass(frozen=True)
class Blocks:
    """`count` spans of one size. Made by `blocks`; looped over by `ker.range`, `ker.work` and `ker.pipeline`."""

    size: int
    count: Int
    _first: Int
    _step: int
    _lowest: int  # a bound on their starts, which is not plain from a count that runs down

    def __getitem__(self, position: Int) -> Span:
        if isinstance(position, numbers.Integral) and position < 0:
            raise KernelError("a negative index does not count from the end here. Use reversed(), or count - 1")
        return Span(self._start_of(index(position)), self.size)

    def __iter__(self) -> NoReturn:
        raise KernelError("loop over blocks with ker.range(), ker.work() or ker.pipeline()")

    def reversed(self) -> Blocks:
        return replace(self, _first=self._start_of(self.count - 1), _step=-self._step)

    def skip(self, count: int) -> Blocks:
        """All but the first `count`."""
        return replace(self, count=_not_negative(self.count - count), _first=self._start_of(count))

    def _start_of(self, position: Int) -> Int:
        return self._first + position * self._step


def _not_negative(value: Int) -> Int:
    return maximum(value, 0) if isinstance(value, Scalar) else int(max(value, 0))


def blocks(stop: Int, size: int, start: Int = 0) -> Blocks:
    """Spans of `size` that cover `start` to `stop`; the last may overhang. Both bounds may be run-time values."""
    size = static_size(size, "a block's size")
    start, stop = index(start), index(stop)
    return Blocks(size, _not_negative((stop - start + (size - 1)) // size), start, size, bounds(start)[0])


def visited(steps: Blocks, position: Scalar) -> Span:
    """`steps[position]`, where the position is known to be below the count."""
    span = steps[position]
    (low, high), lowest = bounds(span.start), steps._lowest
    return replace(span, start=assume(scalar(span.start), lowest, high)) if low < lowest <= high else span
