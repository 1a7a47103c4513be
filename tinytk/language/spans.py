"""Runs of indices: a Span names a tile's place along an axis, and Blocks is a sequence of them."""
from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import KernelError
from .scalar import Int, Scalar, integer, maximum

if TYPE_CHECKING:
    from .tile import Tile


def static_size(size: Any, what: str) -> int:
    if not isinstance(size, int) or size < 1:
        raise KernelError(f"{what} must be a positive Python integer, got {size!r}")
    return size


@dataclass(frozen=True, eq=False)
class Span:
    """`size` consecutive indices from `start`. It may overhang the tensor that it indexes."""
    start: Int
    size: int

    def __post_init__(self) -> None:
        integer(self.start)
        static_size(self.size, "a span's size")

    @property
    def stop(self) -> Int:
        return self.start + self.size

    @property
    def indices(self) -> Tile:
        """The indices as a [size, 1] tile, which takes no registers."""
        from .tile import Formula
        return Formula((self.size, 1), lambda row, _: row + self.start)


@dataclass(frozen=True, eq=False)
class Blocks:
    """`count` spans of one size. Made by `blocks`; looped over by `ker.range`, `ker.work` and `ker.pipeline`."""
    size: int
    count: Int
    _first: Int
    _step: int

    def __getitem__(self, position: Int) -> Span:
        return Span(self._first + position * self._step, self.size)

    def __iter__(self) -> NoReturn:
        raise KernelError("loop over blocks with ker.range(), ker.work() or ker.pipeline()")

    def reversed(self) -> Blocks:
        return replace(self, _first=self[self.count - 1].start, _step=-self._step)

    def skip(self, count: int) -> Blocks:
        """All but the first `count`."""
        return replace(self, count=_not_negative(self.count - count), _first=self[count].start)


def _not_negative(value: Int) -> Int:
    return maximum(value, 0) if isinstance(value, Scalar) else max(value, 0)


def blocks(stop: Int, size: int, start: Int = 0) -> Blocks:
    """Spans of `size` that cover `start` to `stop`; the last may overhang. Both bounds may be run-time values."""
    static_size(size, "a block's size")
    return Blocks(size, _not_negative((stop - start + (size - 1)) // size), start, size)
