"""The role pass: gives the loading warps a copy of the control flow and the scalars that filling the streams needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp

from ..ir import uops
from ..ir.planned import Computing, Fill, Loading, Meet
from ..ir.record import Record
from ..ir.scalar import expression
from ..ir.statements import Assign, Let, Nested, Open, Publish, Statement, Store, Take, walk
from ..ir.variables import register_of
from .rewriter import Rewriter
from .scalars import scalars_read


def split_roles(record: Record) -> Record:
    first = next((statement for statement in walk(record.body) if isinstance(statement, Open)), None)
    if first is None:
        return record
    needed = _needed(record.body)
    loading = Loading(body=_Loader(needed).rewrite(record.body), where=first.where)
    computing = Computing(body=_Computer(needed).rewrite(record.body), where=first.where)
    return replace(record, body=[loading, computing])


def _needed(body: Sequence[Statement]) -> set[Statement]:
    """The streams' own statements, those around them, and those that set what any of these reads."""
    needed: set[Statement] = set()
    read: set[UOp] = set()
    known: dict[UOp, frozenset[UOp]] = {}

    def is_needed(statement: Statement) -> bool:
        if isinstance(statement, Let | Assign):
            return register_of(statement.variable) in read
        if isinstance(statement, Nested):
            return not needed.isdisjoint(statement.body)
        return statement.board.memory in read if isinstance(statement, Publish) else isinstance(statement, Open | Take)

    statements = list(walk(body))
    while found := [statement for statement in statements if statement not in needed and is_needed(statement)]:
        needed.update(found)
        read.update(*(uops.named_in(expression(x), known) for statement in found for x in scalars_read(statement)))
    return needed


class _Role(Rewriter):
    def __init__(self, needed: set[Statement]):
        super().__init__()
        self._needed = needed


class _Loader(_Role):
    def visit(self, statement: Statement) -> None:
        if statement not in self._needed:
            return
        if isinstance(statement, Take):
            self.add(Fill(statement.queue))
        elif isinstance(statement, Publish):
            self.add(Meet())
            self.add(Meet())
        else:
            super().visit(statement)


class _Computer(_Role):
    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Publish) and statement in self._needed:
            for step in Meet(), Store(statement.board, statement.tile), Meet():
                self.add(step)
        elif not isinstance(statement, Open):
            super().visit(statement)
