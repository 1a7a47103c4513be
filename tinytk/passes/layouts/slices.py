"""A slice stays in its threads where it can, and otherwise goes through shared memory."""

from __future__ import annotations

from ...ir.layout import Layout
from ...ir.planned import Pick
from ...ir.scalar import known, scalar
from ...ir.statements import Insert, Slice
from ...ir.tiles import Cut, Registers
from .moves import Moves


def take(moves: Moves, part: Slice) -> None:
    result = part.result
    if own := _within_threads(moves, part.tile, part.cuts):
        moves.add(Pick(moves.declare(result, own[0]), part.tile, own[1], inserts=False))
    else:
        moves.declare(result, moves.default_layout(result.shape, result.warps))
        moves.add(Pick(result, moves.shared(part.tile), part.cuts, inserts=False))


def insert(moves: Moves, part: Insert) -> None:
    if own := _within_threads(moves, part.result, part.cuts):
        moves.add(Pick(part.result, moves.brought(part.tile, own[0], part.tile.warps), own[1], inserts=True))
    else:
        moves.add(Pick(part.result, moves.shared(part.tile), part.cuts, inserts=True))


def _within_threads(moves: Moves, tile: Registers, cuts: tuple[Cut, Cut]) -> tuple[Layout, tuple[Cut, Cut]] | None:
    """A slice's layout and which of a thread's own elements it has, if none need move."""
    found = []
    for axis, cut in zip((moves.layout(tile).rows, moves.layout(tile).cols), cuts, strict=True):
        if (start := known(cut.start)) is None or (sliced := axis.sliced(start, cut.step, cut.size)) is None:
            return None
        found.append((sliced[0], Cut(scalar(sliced[1]), cut.step, sliced[0].held)))
    (rows, down), (cols, across) = found
    return Layout(rows, cols), (down, across)
