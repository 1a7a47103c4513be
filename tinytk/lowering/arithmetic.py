"""Rules for statements on registers alone: maps, transposes and reductions."""

from __future__ import annotations

import functools
import operator

from ..ir import uops
from ..ir.planned import ReduceInThread, ReduceInWarp
from ..ir.scalar import Scalar, expression, scalar
from ..ir.statements import Declare, Map, MapRows, Transpose, Update
from ..ir.tiles import Registers
from .emitter import Emitter, Held


def declare(code: Emitter, statement: Declare) -> None:
    tile = statement.tile
    code.tiles[tile] = Held(code, code.record.formats[tile], tile.dtype, tile.warps)


def map_elements(code: Emitter, statement: Map) -> None:
    result, function = code.tiles[statement.result], statement.function
    operands = [code.tiles[operand] for operand in statement.operands if isinstance(operand, Registers)]
    if function.is_identity and (operands[0].format, operands[0].dtype) == (result.format, result.dtype):
        result.fill_words(operands[0].word)
        return

    def element(r: Scalar, c: Scalar) -> Scalar:
        position = result.position(r, c) if function.reads_position else None
        return function(*(_broadcast(operand, r, c) for operand in operands), position=position)[0]

    result.fill(element)


def map_rows(code: Emitter, statement: MapRows) -> None:
    """One step for the whole row, so that what its elements have in common is computed once."""
    result = code.tiles[statement.result]
    operands = [code.tiles[operand] for operand in statement.operands if isinstance(operand, Registers)]
    for r in (code.at_once if code.target.is_gpu else code.loop)(result.layout.rows.held):
        row = statement.function(*(_broadcast(x, r, scalar(c)) for x in operands for c in range(x.layout.shape[1])))
        code.add(uops.together([result.storing(r, c, value) for c, value in enumerate(row)]))


def update(code: Emitter, statement: Update) -> None:
    result, column = code.tiles[statement.result], code.tiles[statement.column]
    matters = (column.get(r, 0) != statement.neutral for r in range(column.layout.rows.held))
    with code.only_if(functools.reduce(operator.or_, matters)):
        result.fill(lambda r, c: statement.function(result.get(r, c), _broadcast(column, r, c))[0])


def transpose(code: Emitter, statement: Transpose) -> None:
    tile = code.tiles[statement.tile]
    code.tiles[statement.result].fill(lambda r, c: tile.get(c, r), exact=True)


def reduce_in_thread(code: Emitter, statement: ReduceInThread) -> None:
    result, tile = code.tiles[statement.result], code.tiles[statement.tile]
    result.fill(lambda r, _: tile.get(r, 0))
    if (remaining := tile.layout.cols.held - 1) > 0:
        for r, _ in result.each():
            for c in code.in_turn(remaining):
                code.add(result.storing(r, 0, *statement.combine(result.get(r, 0), tile.get(r, c + 1))))


def reduce_in_warp(code: Emitter, statement: ReduceInWarp) -> None:
    terms = code.tiles[statement.terms]
    for size, stride in terms.layout.cols.digits:
        while stride < code.target.lanes and size % 2 == 0:
            for r, _ in terms.each():
                mine = terms.get(r, 0)
                other = Scalar(code.shuffle(expression(mine), stride))
                code.add(terms.storing(r, 0, *statement.combine(mine, other)))
            size, stride = size // 2, stride * 2
    code.tiles[statement.result].fill(terms.get)


def _broadcast(tile: Held, r: Scalar, c: Scalar) -> Scalar:
    rows, cols = tile.layout.shape
    return tile.get(r if rows > 1 else scalar(0), c if cols > 1 else scalar(0))
