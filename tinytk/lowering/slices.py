"""The rule for taking a part of a register tile, or replacing one."""

from __future__ import annotations

from ..ir import floats
from ..ir.arithmetic import where
from ..ir.planned import Pick
from ..ir.scalar import Scalar, assume, known, scalar, uop
from ..ir.tiles import Cut, Registers
from .emitter import Emitter, Held


def pick(code: Emitter, statement: Pick) -> None:
    result, source = code.tiles[statement.result], statement.source
    held = code.tiles[source] if isinstance(source, Registers) else None
    shape = source.shape if held is None else (held.layout.rows.held, held.layout.cols.held)
    locate = _in_part if statement.inserts else _in_whole

    moves_words = held is not None and held.packed and result.packed and _keeps_pairs(statement.cuts[1])

    def from_registers(tile: Held, r: Scalar, c: Scalar) -> Scalar:
        return Scalar(tile.word(r, c)) if moves_words else tile.get(r, c)

    def read(row: Scalar, col: Scalar) -> Scalar:
        if isinstance(source, Registers):
            return from_registers(code.tiles[source], row, col)
        return Scalar(floats.read_element(code.pointer(code.record.view(source), row, col), source.dtype))

    def element(r: Scalar, c: Scalar) -> Scalar:
        place, exists = [], scalar(True)
        for cut, at, size in zip(statement.cuts, result.position(r, c) if held is None else (r, c), shape, strict=True):
            index = locate(cut, at)
            is_inside = (index >= 0) & (index < size)
            place.append(assume(where(is_inside, index, 0), 0, size - 1))
            exists &= is_inside
        return where(exists, read(*place), from_registers(result, r, c) if statement.inserts else False)

    if moves_words:
        result.fill_words(lambda r, c: uop(element(r, c), result.buffer.dtype))
    else:
        result.fill(element, exact=True)


def _keeps_pairs(cut: Cut) -> bool:
    start = known(cut.start)
    return start is not None and cut.step == 1 and start % 2 == cut.size % 2 == 0


def _in_whole(cut: Cut, index: Scalar) -> Scalar:
    return cut.start + index * cut.step


def _in_part(cut: Cut, index: Scalar) -> Scalar:
    """Negative between the part's positions."""
    distance = index - cut.start if cut.step > 0 else cut.start - index
    return where(distance % abs(cut.step) == 0, distance // abs(cut.step), -1)
