"""A kernel's tensors in global memory, and windows on them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from . import floats, uops
from .arithmetic import maximum, minimum, where
from .scalar import (
    INT32,
    Int,
    Scalar,
    alignment,
    bounds,
    element,
    expression,
    known,
    scalar,
    split_constant,
    uop,
    with_facts_of,
)


@dataclass(frozen=True, eq=False)
class Parameter:
    """A buffer that the kernel is launched with, or the board of a Publish."""

    name: str
    memory: UOp
    dtype: DType
    offset: Int  # of the tensor's first element
    written: bool


@dataclass(frozen=True, eq=False)
class Interval:
    """`size` indices from `start` along one axis of a tensor. Only those from `low` up to `high` exist."""

    stride: Int
    extent: Int  # of the whole tensor
    size: int
    start: Scalar
    low: Scalar
    high: Scalar
    axis: int | None = None  # of the tensor; None for one that indexing added
    varies: bool = False  # its length is a run-time value, of which `size` is only a bound
    # Of a gather's axis: a variable for the position along it, which the starts of the picked axes read.
    position: Scalar | None = None

    @staticmethod
    def whole(extent: Int, stride: Int, axis: int | None = None) -> Interval:
        size, zero = bounds(extent)[1], scalar(0)
        varies = isinstance(extent, Scalar)
        return Interval(stride if size > 1 else 0, extent, size, zero, zero, scalar(extent), axis, varies)

    @property
    def is_adjacent(self) -> bool:
        """Whether its elements are neighbours in memory. A stride of 0 or 1 is never a run-time value."""
        return known(self.stride) == 1

    @property
    def is_broadcast(self) -> bool:
        return known(self.stride) == 0

    def contains(self, index: Int) -> Scalar:
        return (self.start + index >= self.low) & (self.start + index < self.high)

    @property
    def reach(self) -> range:
        """The indices that it may cover, on any run."""
        first, last = bounds(self.start)
        return range(max(first, bounds(self.low)[0]), min(last + self.size, bounds(self.high)[1]))

    def part(self, start: Scalar, size: int) -> Interval:
        """What overhangs this interval does not exist for the part either."""
        first, last = bounds(start)
        low = self.low if first >= 0 else maximum(self.low, self.start)
        high = self.high if last + size <= self.size else minimum(self.high, self.start + self.size)
        return replace(self, start=self.start + start, size=size, low=low, high=high, varies=False)

    def cut(self, start: Scalar, stop: Scalar) -> Interval:
        """A slice whose length is known only at run time. Its static size is the most that it can be."""
        part = self.part(start, max(min(bounds(stop - start)[1], self.size), 0))
        return replace(part, high=minimum(part.high, self.start + stop), varies=self.varies)


@dataclass(frozen=True, eq=False)
class GlobalWindow:
    tensor: Parameter
    axes: tuple[Interval, ...]
    picked: tuple[Interval, ...] = ()  # the axes that an integer index dropped
    casts: tuple[DType, ...] = ()  # applied in order to what is loaded

    @property
    def memory(self) -> UOp:
        return self.tensor.memory

    @property
    def stored(self) -> DType:
        return self.tensor.dtype

    @property
    def dtype(self) -> DType:
        return self.casts[-1] if self.casts else self.stored

    @property
    def matrix(self) -> tuple[Interval, Interval]:
        """Of a window with at most two axes. A vector is a column."""
        rows, cols, *_ = *self.axes, _SINGLE, _SINGLE
        return rows, cols

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self.matrix
        return rows.size, cols.size

    @property
    def is_by_columns(self) -> bool:
        rows, cols = self.matrix
        return rows.is_adjacent and not cols.is_adjacent

    @property
    def T(self) -> GlobalWindow:
        *outer, rows, cols = self.axes if len(self.axes) > 2 else self.matrix
        return replace(self, axes=(*outer, cols, rows))

    def contains(self, row: Int, col: Int) -> Scalar:
        rows, cols = self.matrix
        inside = rows.contains(row) & cols.contains(col)
        for axis in self._picked_at(row, col):
            inside &= axis.contains(0)
        return inside

    @property
    def is_gathered(self) -> bool:
        return any(axis.position is not None for axis in self.axes)

    @property
    def is_near(self) -> bool:
        """Whether 32 bits reach from its corner to each of its elements."""
        return not self.is_gathered and bounds(self.distance(*self.shape))[1] <= INT32[1]

    def element(self, row: Int, col: Int) -> Scalar:
        """As an expression. Outside, it reads the buffer's first element and drops that, so it needs no branch."""
        inside = self.contains(row, col)
        offset = where(inside, self.offset(row, col), 0)
        value = element(floats.read_element(uops.pointer(self.memory, expression(offset)), self.stored))
        value = where(inside, value, False if self.stored == dtypes.bool else 0)
        for dtype in self.casts:
            value = value.cast(dtype)
        return value

    def may_overlap(self, other: GlobalWindow) -> bool:
        """For windows on outputs, in which no two elements share an address."""
        if self.tensor is not other.tensor:
            return False
        mine, theirs = ({each.axis: each.reach for each in (*x.axes, *x.picked)} for x in (self, other))
        pairs = ((mine[axis], theirs[axis]) for axis in mine if axis is not None)
        return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)

    def offset(self, row: Int, col: Int) -> Scalar:
        """In bytes."""
        return self._corner(row, col) + self.distance(row, col)

    def split_offset(self, row: Int, col: Int) -> tuple[Scalar, Scalar]:
        """The same, as a run-time term that many accesses have in common, and a constant."""
        common, constant = map(self.distance, split_constant(row), split_constant(col))
        return self._corner(row, col) + common, constant

    @property
    def run(self) -> int:
        """How many elements of a row one access may take: adjacent, aligned, and all inside or all outside."""
        rows, cols = self.matrix
        if not cols.is_adjacent:
            return 1
        ends = (cols.low, 0), (cols.high, cols.size - 1)
        edges = [edge for edge, index in ends if not known(cols.contains(index))]
        starts = [axis.start * axis.stride for axis in (*self.picked, rows)]
        row_stride = rows.stride if rows.size > 1 else 0
        widest = 16 // self.stored.itemsize
        return alignment(widest, self.tensor.offset, row_stride, cols.start, cols.size, *starts, *edges)

    def _picked_at(self, row: Int, col: Int) -> tuple[Interval, ...]:
        rows, cols = self.matrix
        return at_position(at_position(self.picked, rows, row), cols, col)

    def _corner(self, row: Int, col: Int) -> Scalar:
        size = self.stored.itemsize
        starts = (_scaled(axis.start, axis.stride, size) for axis in (*self._picked_at(row, col), *self.matrix))
        return sum(starts, scalar(self.tensor.offset * size))

    def distance(self, down: Int, across: Int) -> Scalar:
        """In bytes, from the corner."""
        (rows, cols), size = self.matrix, self.stored.itemsize
        return _scaled(down, rows.stride, size) + _scaled(across, cols.stride, size)


def at_position(picked: tuple[Interval, ...], axis: Interval, index: Int) -> tuple[Interval, ...]:
    """The axes that a gather picks, at one index along its own `axis`."""
    if axis.position is None:
        return picked
    done = {expression(axis.position): uop(where(axis.contains(index), axis.start + index, 0))}
    return tuple(replace(x, start=with_facts_of(x.start, uops.rewrite(expression(x.start), done))) for x in picked)


def _scaled(index: Int, stride: Int, itemsize: int) -> Scalar:
    """In this order a run-time stride takes one multiplication of two 32-bit numbers."""
    return scalar(index * stride * itemsize if isinstance(stride, Scalar) else index * (stride * itemsize))


_SINGLE = Interval.whole(1, 0)
