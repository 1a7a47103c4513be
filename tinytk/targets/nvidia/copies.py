"""A store of a global window into a shared tile runs in the background, until the tile's next use or a `sync`."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.uop.ops import AxisType

from ...ir.planned import StartProduct
from ...ir.record import Record
from ...ir.statements import Copy, Product, Statement, Sync, walk
from ...ir.tiles import Storage
from ...lowering.emitter import Rules
from ...passes.rewriter import Rewriter
from . import ptx
from .lowering import LANES, NvidiaEmitter


class WaitForCopies(Statement):
    """It costs nothing when none is running."""


class _Waits(Rewriter):
    def __init__(self, targets: set[Storage]):
        super().__init__()
        self._targets = targets

    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Sync) or not self._targets.isdisjoint(statement.reads + statement.writes):
            self.add(WaitForCopies())
        super().visit(statement)


def with_waits(record: Record) -> Record:
    statements = list(walk(record.body))
    targets = {tile for each in statements if isinstance(each, Copy) for tile in each.writes}
    return replace(record, body=_Waits(targets).rewrite(record.body)) if targets else record


def _start(code: NvidiaEmitter, statement: Copy) -> None:
    threads, target = statement.target.buffer.warps * LANES, code.record.view(statement.target)
    is_multiplied = any(
        isinstance(each, Product | StartProduct) and statement.writes[0] in each.reads
        for each in walk(code.record.body)
    )
    if code.copy_async(target, statement.source, code.thread % threads, threads, AxisType.UPCAST) and is_multiplied:
        _wait(code, statement)  # a proxy fence may follow at once


def _wait(code: NvidiaEmitter, _: Statement) -> None:
    code.add(ptx.COPY_ASYNC_WAIT(), ptx.SYNC_WARP())


RULES: Rules = {Copy: _start, WaitForCopies: _wait}
