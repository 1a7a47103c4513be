"""The role pass: gives the loading warps a copy of the kernel's control flow, in which they fill the streams."""

from __future__ import annotations

from dataclasses import replace

from ..ir.planned import Computing, Fill, Loading
from ..ir.record import Record
from ..ir.statements import Let, Nested, Open, Statement, Take, walk
from .rewriter import Rewriter


def split_roles(record: Record) -> Record:
    first = next((statement for statement in walk(record.body) if isinstance(statement, Open)), None)
    if first is None:
        return record
    loading = Loading(body=_Loader().rewrite(record.body), where=first.where)
    computing = Computing(body=_Computer().rewrite(record.body), where=first.where)
    return replace(record, body=[loading, computing])


class _Loader(Rewriter):
    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Take):
            self.add(Fill(statement.queue))
        elif isinstance(statement, Let | Nested | Open):
            super().visit(statement)


class _Computer(Rewriter):
    def visit(self, statement: Statement) -> None:
        if not isinstance(statement, Open):
            super().visit(statement)
