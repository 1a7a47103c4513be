"""Which elements of a window exist, and an address that is safe to read for each, in few vector instructions."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import UOp, dtypes

from ...ir import uops
from ...ir.arithmetic import maximum, minimum, where
from ...ir.scalar import Scalar, expression, known, scalar, uop
from ...ir.tensors import GlobalWindow, Interval
from ...lowering.emitter import Emitter
from .instructions import KEPT


class Column(NamedTuple):
    """The rows that exist in one column of a window."""

    first: Scalar
    height: Scalar

    def contains(self, row: Scalar) -> Scalar:
        return (row - self.first).cast(dtypes.uint32) < self.height


class Reach:
    """For a window that `is_near`. Its corner and its edges are the same in every lane, so scalars find them."""

    def __init__(self, code: Emitter, window: GlobalWindow, wanted: Scalar):
        self._window = window
        (self.top, bottom), (self._left, self._right) = (_edges(code, axis) for axis in window.matrix)
        exists = wanted & (self.top < bottom) & (self._left < self._right)
        for axis in window.picked:
            exists &= axis.contains(0)
        # Inside the choice, its multiplications would be under a branch.
        corner = code.let(window.offset(0, 0).cast(dtypes.int64), "corner")
        self._corner = code.let(where(exists, corner, 0), "corner")
        self._height = code.let(where(exists, bottom - self.top, 0), "height")
        self._safe = code.let(where(exists, window.distance(self.top, self._left), 0), "safe")

    def column(self, col: Scalar) -> Column:
        return Column(self.top, kept(where((col >= self._left) & (col < self._right), self._height, 0)))

    def pointer(self, row: Scalar, col: Scalar, inside: Scalar) -> UOp:
        """Outside, it is to an element that does exist, or else to the buffer's start."""
        distance = kept(where(inside, self._window.distance(row, col), self._safe))
        return uops.pointer(self._window.memory, expression(self._corner + distance.cast(dtypes.int64)))


def _edges(code: Emitter, axis: Interval) -> tuple[Scalar, Scalar]:
    """The start and the stop of what exists, counted from the window's corner."""

    def clamped(edge: Scalar) -> Scalar:
        return code.let(minimum(maximum(edge - axis.start, 0), axis.size).cast(dtypes.int32), "edge")

    first = scalar(0) if known(axis.start >= axis.low) else clamped(axis.low)
    return first, scalar(axis.size) if known(axis.start + axis.size <= axis.high) else clamped(axis.high)


def kept(value: Scalar) -> Scalar:
    return Scalar(KEPT(uop(value, dtypes.uint32), dtype=dtypes.uint32))
