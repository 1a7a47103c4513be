"""The exit pass: turns `break_` and `continue_` into variables, and branches around what they skip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinygrad import dtypes

from ..ir.record import Record
from ..ir.scalar import Scalar, scalar
from ..ir.statements import Assign, Branch, Exit, Let, Loop, Statement, Work, exits_of
from ..ir.variables import variable
from .rewriter import Rewriter


def remove_exits(record: Record) -> Record:
    return replace(record, body=_Exits().rewrite(record.body))


class _Exits(Rewriter):
    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Loop | Work) and exits_of(statement.body):
            statement = self._without_exits(statement)
        super().visit(statement)

    def _without_exits(self, loop: Loop | Work) -> Statement:
        running, going = variable("running", dtypes.bool), variable("going", dtypes.bool)
        has_break = any(each.for_good for each in exits_of(loop.body))
        if has_break:
            self.add(Let(going, scalar(True)))
        start = Let(running, scalar(True), where=loop.where)
        if isinstance(loop, Loop) and loop.is_pipeline:
            # Its loads are under way, so every step is still taken and released.
            take, *body, release = loop.body
            step = Branch(going if has_break else scalar(True), body=[start, *_guarded(body, running, going)])
            step.where = loop.where
            return replace(loop, body=[take, step, release])
        loop = replace(loop, body=[start, *_guarded(loop.body, running, going)])
        return replace(loop, going=going) if isinstance(loop, Loop) and has_break else loop


def _guarded(body: Sequence[Statement], running: Scalar, going: Scalar) -> list[Statement]:
    """What follows a possible exit happens only while the iteration is `running`."""
    at = next((place for place, statement in enumerate(body) if exits_of([statement])), None)
    if at is None:
        return list(body)
    leaving, rest = body[at], _guarded(body[at + 1 :], running, going)
    if isinstance(leaving, Exit):
        ended = (running, going) if leaving.for_good else (running,)
        instead: list[Statement] = [Assign(flag, scalar(False), where=leaving.where) for flag in ended]
    else:
        assert isinstance(leaving, Branch)
        instead = [replace(leaving, body=_guarded(leaving.body, running, going))]
    return [*body[:at], *instead, *([Branch(running, body=rest, where=leaving.where)] if rest else [])]
