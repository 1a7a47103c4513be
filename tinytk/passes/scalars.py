"""The scalars that decide what a statement does, apart from those inside its tiles."""

from __future__ import annotations

from collections.abc import Iterator

from ..ir.scalar import Scalar, scalar
from ..ir.statements import Assign, Branch, Let, Loop, Open, Statement, Work
from ..ir.tensors import GlobalWindow


def scalars_read(statement: Statement) -> Iterator[Scalar]:
    match statement:
        case Let() | Assign():
            yield statement.value
        case Branch():
            yield statement.condition
        case Work():
            yield from map(scalar, statement.counts)
        case Loop():
            yield from (Scalar(statement.index.src[0]), *([] if statement.going is None else [statement.going]))
        case Open():
            yield statement.queue.count
            yield from (x for parts in statement.queue.sources for window in parts for x in scalars_placing(window))


def scalars_placing(window: GlobalWindow) -> Iterator[Scalar]:
    return (x for axis in (*window.axes, *window.picked) for x in (axis.start, axis.low, axis.high))
