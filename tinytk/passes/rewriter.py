"""The walk that every pass makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir.statements import NOWHERE, Nested, Statement


class Rewriter:
    """Copies statements. A pass overrides `visit`, and calls `add` for what should take a statement's place."""

    def __init__(self) -> None:
        self.where = NOWHERE
        self.enclosing: list[Nested] = []  # the loops and branches around the statement, outermost first
        self.bodies: list[list[Statement]] = []  # what has been added so far at each depth

    def rewrite(self, statements: Sequence[Statement]) -> list[Statement]:
        self.bodies.append([])
        for statement in statements:
            self.where = statement.where
            self.visit(statement)
        self.end_body()
        return self.bodies.pop()

    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Nested):
            self.enclosing.append(statement)
            body = self.rewrite(statement.body)
            self.enclosing.pop()
            statement = replace(statement, body=body)
        self.add(statement)

    def end_body(self) -> None:
        """Called after the last statement of the kernel, and of each loop or branch."""

    def add(self, statement: Statement, depth: int = -1) -> None:
        """At an outer `depth`, it goes just before the loop or branch that is open there."""
        if statement.where is NOWHERE:
            statement.where = self.where
        self.bodies[depth].append(statement)
