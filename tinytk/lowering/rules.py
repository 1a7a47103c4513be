"""The rule for each statement that works on any target. A family adds `Product`, and replaces what it does better."""

from __future__ import annotations

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ..ir import planned, statements
from ..ir.scalar import expression, uop
from ..ir.uops import Instruction
from . import arithmetic, scans, slices, streams, transfer
from .emitter import Emitter, Rules


def _nothing(code: Emitter, statement: statements.Statement) -> None:
    pass


def _let(code: Emitter, let: statements.Let) -> None:
    code.define(let.variable, let.value)


def _assign(code: Emitter, assign: statements.Assign) -> None:
    code.assign(assign.variable, assign.value)


def loop(code: Emitter, statement: statements.Loop) -> None:
    with code.under(statement.index, None if statement.going is None else expression(statement.going)):
        code.lower(statement.body)


def _branch(code: Emitter, branch: statements.Branch) -> None:
    with code.under(UOp(Ops.IF, src=(expression(branch.condition),))):
        code.lower(branch.body)


def _load(code: Emitter, load: statements.Load) -> None:
    transfer.load(code, code.tiles[load.result], code.memory(load.source))


def store(code: Emitter, store: statements.Store) -> None:
    transfer.store(code, code.memory(store.target), code.tiles[store.tile], store.atomic)


def _copy(code: Emitter, copy: statements.Copy) -> None:
    threads = copy.target.buffer.warps * code.target.lanes
    transfer.copy(code, code.record.view(copy.target), copy.source, code.thread % threads, threads)


def _publish(code: Emitter, publish: statements.Publish) -> None:
    code.barrier(publish.tile.warps)  # others may still be reading the last one
    transfer.store(code, publish.board, code.tiles[publish.tile])
    code.barrier(publish.tile.warps)


def _barrier(code: Emitter, barrier: statements.Sync | planned.Barrier) -> None:
    code.barrier(barrier.warps)


def _alternate(code: Emitter, alternate: planned.Alternate) -> None:
    with code.at_start():  # the tile may be used after the loop
        code.define(alternate.copy, 1)
    code.assign(alternate.copy, alternate.copy ^ 1)


def _print(code: Emitter, statement: statements.Print) -> None:
    """Each thread reports its own elements. That takes no barrier, so it hides no race."""
    tile = code.tiles[statement.tile]
    for r, c in tile.each():
        code.add(
            Instruction("report_elements", "/* print */")(*map(uop, tile.position(r, c)), expression(tile.get(r, c)))
        )
    described = statement, statement.label, tile.layout.shape, tile.warps, code.record.warps // tile.warps
    code.add(Instruction("print_tile", "/* print */", described)())


COMMON: Rules = {
    statements.Let: _let,
    statements.Assign: _assign,
    statements.Loop: loop,
    statements.Branch: _branch,
    statements.Declare: arithmetic.declare,
    statements.Map: arithmetic.map_elements,
    statements.MapRows: arithmetic.map_rows,
    statements.Update: arithmetic.update,
    statements.Transpose: arithmetic.transpose,
    planned.Pick: slices.pick,
    planned.ReduceInThread: arithmetic.reduce_in_thread,
    planned.ReduceInWarp: arithmetic.reduce_in_warp,
    planned.ScanDigit: scans.scan_digit,
    planned.ScanCarry: scans.scan_carry,
    statements.Print: _print,
    statements.Load: _load,
    statements.Store: store,
    statements.Copy: _copy,
    statements.Publish: _publish,
    planned.Reserve: _nothing,
    planned.Alternate: _alternate,
    planned.Barrier: _barrier,
    statements.Sync: _barrier,
    statements.Open: streams.open_queue,
    statements.Take: streams.copy_when_taken,
    statements.Release: _nothing,
    statements.TakeTurn: _nothing,
    statements.PassTurn: _nothing,
}
