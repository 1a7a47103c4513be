"""Joining register tiles, and finding the largest elements of each row."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from tinygrad import dtypes
from tinygrad.dtype import DType

from ..errors import KernelError
from ..ir import uops
from ..ir.scalar import Scalar, dtype_of, uop
from ..ir.statements import Loop
from ..ir.variables import element_variable
from .collectives import checked_axis
from .functions import where
from .recorder import current
from .spans import Span, static_size
from .tile import RegisterTile, Tile, declare, in_registers, positions, scope_of


def concatenate(tiles: Sequence[Tile], axis: int = 0) -> RegisterTile:
    """The tiles one after another along `axis`."""
    if isinstance(tiles, Tile) or not tiles or not all(isinstance(tile, Tile) for tile in tiles):
        raise KernelError("concatenate takes a list of tiles")
    axis, scope, shapes = checked_axis(axis), scope_of(*tiles), [tile._shape2d for tile in tiles]
    if len({shape[1 - axis] for shape in shapes}) > 1:
        raise KernelError(f"tiles of shapes {' and '.join(map(str, shapes))} do not join along axis {axis}")
    length, across = sum(shape[axis] for shape in shapes), shapes[0][1 - axis]
    held = [in_registers(tile, scope) for tile in tiles]
    dtype = _holding_all({tile.dtype for tile in tiles})
    result, start = declare((across, length) if axis else (length, across), dtype, scope, like=held[0]).assign(0), 0
    for tile in held:
        span = Span(start, tile.shape[axis])
        result[(..., span) if axis else span] = tile
        start += span.size
    return result


def _holding_all(kinds: set[DType]) -> DType:
    """Mixed dtypes promote as they do in arithmetic."""
    if len(kinds) == 1:
        return kinds.pop()
    return dtype_of(functools.reduce(operator.add, (element_variable("x", kind) for kind in kinds)))


def topk(tile: Tile, k: int) -> tuple[RegisterTile, RegisterTile]:
    """The `k` largest elements of each row from the largest down, and their columns. It takes `k` passes.

    Of equal elements the leftmost comes first, and NaN counts as -inf.
    """
    if not isinstance(tile, Tile):
        raise KernelError(f"topk takes a tile, not {type(tile).__name__}")
    held = +in_registers(tile)
    (rows, cols), scope = held.shape, held._scope
    if static_size(k, "k") > cols:
        raise KernelError(f"a row of {cols} elements has no {k} largest")
    lowest = -math.inf if dtypes.is_float(held.dtype) else held.dtype.min
    keys, columns = where(held == held, held, lowest), positions(cols, axis=1)
    is_left = declare(held.shape, dtypes.bool, scope, like=held).assign(True)
    values, indices = (declare((rows, k), dtype, scope).assign(0) for dtype in (held.dtype, dtypes.int32))

    recorder, rank = current(), uops.loop_index(uop(k))
    recorder.enter(loop := Loop(rank), [rank])
    best = where(is_left, keys, lowest).max(1)
    column = where(is_left & (keys == best), columns, cols).min(1)
    is_left &= columns != column
    for result, found in (values, best), (indices, column):
        result.assign(where(positions(k, axis=1) == Scalar(rank), found, result))
    recorder.leave(loop)
    return values, indices
