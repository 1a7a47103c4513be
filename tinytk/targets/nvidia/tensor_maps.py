"""Descriptors for Hopper's tensor copy engine (TMA). The host encodes them for each launch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from tinygrad import UOp, dtypes

from ...ir.arithmetic import maximum, minimum, where
from ...ir.host import HostMap, numbers_in
from ...ir.program import Program
from ...ir.scalar import Int, Scalar, alignment, bounds, known, uop
from ...ir.shared import Arrangement
from ...ir.tensors import GlobalWindow, Interval, Parameter
from ...ir.tiles import Shape

_LARGEST_BOX, _MOST_AXES = 256, 5
_FARTHEST = 2**31 - 1024  # of a box's corner


@dataclass(frozen=True)
class TensorMap:
    tensor: Parameter
    swizzle: int
    extents: tuple[UOp, ...]  # the fastest axis first
    strides: tuple[UOp, ...]  # in bytes, of every axis but the fastest
    box: tuple[int, ...]

    @property
    def offset(self) -> UOp:
        return uop(self.tensor.offset * self.tensor.dtype.itemsize, dtypes.int64)

    @functools.cached_property
    def numbers(self) -> set[UOp]:
        return {number for size in (self.offset, *self.extents, *self.strides) for number in numbers_in(size)}

    def for_host(self, program: Program) -> HostMap:
        positions = tuple(i for i, number in enumerate(program.numbers) if number in self.numbers)
        return HostMap(
            buffer=program.params.index(self.tensor.memory),
            numbers=positions,
            slots=tuple(program.numbers[i].arg.slot for i in positions),
            offset=self.offset,
            itemsize=self.tensor.dtype.itemsize,
            swizzle=self.swizzle,
            extents=self.extents,
            strides=self.strides,
            box=self.box,
        )


@dataclass(frozen=True, eq=False)
class Boxes:
    """A window of global memory, cut into the boxes that fill a shared tile."""

    map: TensorMap
    axes: tuple[Interval, ...]
    usable: Scalar  # the engine knows only the tensor's own edges, so not where the window overhangs a slice

    def coordinates(self, row: Int, col: Int) -> list[UOp]:
        return [_coordinate(axis, shift) for axis, shift in zip(self.axes, (col, row, 0, 0, 0), strict=False)]

    def corners(self, shape: Shape) -> Iterator[tuple[int, int]]:
        rows = self.map.box[1] if len(self.map.box) > 1 else 1
        return ((row, col) for col in range(0, shape[1], self.map.box[0]) for row in range(0, shape[0], rows))


def boxes(window: GlobalWindow, arrangement: Arrangement) -> Boxes | None:
    """None if the engine cannot make this copy: it converts nothing and needs 16-byte strides."""
    (rows, cols), size = window.matrix, window.stored.itemsize
    if window.casts or window.is_gathered or not cols.is_adjacent:
        return None
    if not arrangement.swizzle and arrangement.rows > _LARGEST_BOX:
        return None
    has_rows = arrangement.rows > 1 or not rows.is_broadcast
    axes = ((cols, rows) if has_rows else (cols,)) + tuple(axis for axis in window.picked if not axis.is_broadcast)
    unmapped = (() if has_rows else (rows,)) + tuple(axis for axis in window.picked if axis.is_broadcast)
    usable = functools.reduce(operator.and_, [*map(_ends_at_edges, axes), *(axis.contains(0) for axis in unmapped)])
    if len(axes) > _MOST_AXES or known(usable) == 0 or not all(map(_fits_coordinates, axes)):
        return None
    strides = tuple(axis.stride * size if bounds(axis.extent)[1] > 1 else 16 for axis in axes[1:])
    box_rows = arrangement.rows if arrangement.rows <= _LARGEST_BOX else math.gcd(arrangement.rows, _LARGEST_BOX)
    box = (arrangement.panel_cols, box_rows, 1, 1, 1)[: len(axes)]
    is_aligned = alignment(*strides, window.tensor.offset * size, cols.start * size, box[0] * size) % 16 == 0
    if 0 in map(known, strides) or box[0] > _LARGEST_BOX or not is_aligned:
        return None
    extents = tuple(uop(axis.extent) for axis in axes)
    in_bytes = tuple(uop(stride, dtypes.int64) for stride in strides)
    return Boxes(TensorMap(window.tensor, arrangement.swizzle, extents, in_bytes, box), axes, usable)


def _fits_coordinates(axis: Interval) -> bool:
    return 0 < bounds(axis.extent)[1] <= _FARTHEST


def _coordinate(axis: Interval, shift: Int) -> UOp:
    """In 32 bits. A map cannot have an empty axis, so it then has one element, and every box lies beyond that."""
    position = axis.start + shift
    if position.dtype != dtypes.int32:
        position = minimum(maximum(position, -_FARTHEST), _FARTHEST)
    return uop(where(axis.extent == 0, 16, position))


def _ends_at_edges(axis: Interval) -> Scalar:
    starts_well = (axis.low == 0) | (axis.start >= axis.low)
    return starts_well & ((axis.high == axis.extent) | (axis.start + axis.size <= axis.high))
