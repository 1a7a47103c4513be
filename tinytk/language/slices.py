"""Records the slicing of register tiles, and assignment to a slice."""

from __future__ import annotations

import numbers

from ..errors import KernelError
from ..ir.scalar import Scalar, integer, known, scalar
from ..ir.statements import Slice
from ..ir.tiles import Cut, Registers, Shape
from .recorder import current


class Run:
    """What a Span is to a tile's index: `size` consecutive positions from `start`."""

    start: int | Scalar
    size: int
    low: int | Scalar | None


def check_indexes_tiles(key: Run) -> None:
    if key.low is not None:
        raise KernelError("a Span with a `low` indexes global memory only, since a tile has nothing to overhang")


def by_axis(key: object) -> tuple[object, object]:
    keys = list(key) if isinstance(key, tuple) else [key]
    given = [each for each in keys if each is not ...]
    whole = [slice(None)] * (2 - len(given))
    keys = whole + given if keys and keys[0] is ... else given + whole
    if len(keys) > 2:
        raise KernelError("too many indices for a tile, which has two axes")
    return keys[0], keys[1]


def cuts_of(key: object, shape: Shape) -> tuple[Cut, Cut]:
    rows, cols = by_axis(key)
    return cut_of(rows, shape[0]), cut_of(cols, shape[1])


def take(tile: Registers, cuts: tuple[Cut, Cut]) -> Registers:
    result = Registers((cuts[0].size, cuts[1].size), tile.dtype, tile.warps)
    current().add(Slice(result, tile, cuts), [result])
    return result


def cut_of(key: object, size: int) -> Cut:
    if isinstance(key, Run):
        check_indexes_tiles(key)
        return Cut(integer(key.start), 1, key.size)
    if isinstance(key, slice):
        return _of_slice(key, size)
    if isinstance(key, bool) or not isinstance(key, numbers.Integral):
        return Cut(+integer(key), 1, 1)
    if not -size <= int(key) < size:
        raise KernelError(f"index {key} is outside an axis of size {size}")
    return Cut(scalar(int(key) % size), 1, 1)


def _of_slice(key: slice, size: int) -> Cut:
    given = [key.start, key.stop, key.step]
    static = [None if bound is None else known(integer(bound)) for bound in given]
    if any(bound is not None and value is None for bound, value in zip(given, static, strict=True)):
        raise KernelError("a register tile's slice has static bounds. For a run-time start, use a Span")
    if static[2] == 0 or not (positions := range(size)[slice(*static)]):
        raise KernelError(f"this slice of an axis of size {size} is empty, and a tile cannot be")
    return Cut(scalar(positions.start), positions.step if len(positions) > 1 else 1, len(positions))
