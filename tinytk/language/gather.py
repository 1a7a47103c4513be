"""Indexing global memory by tiles of integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir import uops
from ..ir.arithmetic import where
from ..ir.scalar import Scalar, assume, expression, integer, scalar, uop, with_facts_of
from ..ir.tensors import GlobalWindow, Interval
from ..ir.variables import COL, ROW, index_below, variable
from .tile import Formula, Tile, broadcast_shape, check_indices, publish

_NOWHERE = -1


class Gather:
    """The index tiles of one key. As in numpy they broadcast together, and their axes stand where the first does.

    Unless they are `alone` in the result, a row or a column of indices gives it just one axis.
    """

    def __init__(self, tiles: Sequence[Tile], alone: bool):
        rows, cols = broadcast_shape(*tiles) if tiles else (1, 1)
        down, across = _axis(rows), _axis(cols)
        self._position = [scalar(0) if axis.position is None else axis.position for axis in (down, across)]
        if not any(tile.shape for tile in tiles):  # each is one number
            self._axes = []
        elif cols == 1:
            self._axes = [down]
        else:
            self._axes = [down, across] if alone or rows > 1 else [across]

    def new_axes(self) -> list[Interval]:
        """For the first index tile of the key, and none for the others."""
        axes, self._axes = self._axes, []
        return axes

    def index(self, tile: Tile, size: int) -> Scalar:
        """Into an axis of `size`, as an expression of the position."""
        check_indices(tile)
        row, col = (x if extent > 1 else scalar(0) for x, extent in zip(self._position, tile._shape2d, strict=True))
        found = _element(tile, row, col)
        # Bounded, it needs no wider arithmetic than the tensor does.
        return assume(where((found >= 0) & (found < size), found, _NOWHERE), _NOWHERE, max(size - 1, 0))


def _axis(size: int) -> Interval:
    return replace(Interval.whole(size, 0), position=index_below(variable("position"), size) if size > 1 else None)


def _element(tile: Tile, row: Scalar, col: Scalar) -> Scalar:
    """An index that itself overhangs its tensor points nowhere, though it would load as zero."""
    if isinstance(tile, Formula):
        moved = uops.substitute(expression(tile._value), {expression(ROW): uop(row), expression(COL): uop(col)})
        return integer(with_facts_of(tile._value, moved))
    window = tile._operand
    is_readable = isinstance(window, GlobalWindow) and not window.tensor.written
    readable = window if isinstance(window, GlobalWindow) and is_readable else publish(tile)
    exists = window.contains(row, col) if isinstance(window, GlobalWindow) else scalar(True)
    return where(exists, integer(readable.element(row, col)), _NOWHERE)
