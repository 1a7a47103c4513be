"""The cluster pass: finds what a cluster's blocks do alike.

They may wait for one another only there, so waiting cannot hang. A window that all of them stream at once
is loaded once (multicast).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tinygrad import UOp

from ..errors import KernelError
from ..ir import uops
from ..ir.record import Record
from ..ir.scalar import Scalar, expression
from ..ir.statements import (
    Assign,
    Exchange,
    Let,
    Nested,
    Open,
    PassTurn,
    Publish,
    Release,
    Statement,
    Take,
    TakeTurn,
    Work,
    walk,
)
from ..ir.tiles import Queue
from ..ir.variables import ANY_MEMBER, ANY_WARP, register_of
from .jobs import Dependence, check_outputs_apart
from .scalars import scalars_placing, scalars_read

_CAUSE = "depends on the index of a block or a warp, or on an item() of a tile"


def plan_clusters(record: Record) -> Record:
    if record.cluster == 1:
        return record
    differences = _Differences(record.body)
    for work in (statement for statement in record.body if isinstance(statement, Work)):
        _check_work(record.body, work, differences)
    _check_exchanges(record.body, differences)

    uneven = {each.queue for each in differences.divergent if isinstance(each, Open | Take | Release)}
    queues = (each.queue for each in walk(record.body) if isinstance(each, Open) and each.queue not in uneven)
    common = {queue: differences.common_windows(queue) for queue in queues}
    return replace(record, multicast={queue: windows for queue, windows in common.items() if any(windows)})


def _check_exchanges(body: Sequence[Statement], differences: _Differences) -> None:
    in_turn = False
    for statement in walk(body):
        if isinstance(statement, TakeTurn | PassTurn):
            in_turn = isinstance(statement, TakeTurn)
        elif isinstance(statement, Exchange) and in_turn:
            raise KernelError("exchange() waits for every warp, so it cannot stand inside turn()", statement.where)
        elif isinstance(statement, Exchange) and statement in differences.divergent:
            reason = f"every warp of a cluster must reach exchange(), but a loop or branch around it {_CAUSE}"
            raise KernelError(reason, statement.where)


def _check_work(body: Sequence[Statement], work: Work, differences: _Differences) -> None:
    if differences.reach(scalars_read(work)):
        raise KernelError(f"a cluster's blocks share their jobs, but this count {_CAUSE}", work.where)
    try:
        check_outputs_apart(body, work)
    except Dependence as dependence:
        raise KernelError(f"{dependence}, and nothing orders a cluster's blocks", dependence.where) from None


class _Differences:
    """The variables that may differ between a cluster's blocks, and the statements that only some of them may reach."""

    def __init__(self, body: Sequence[Statement]):
        self.divergent: set[Statement] = set()
        self._variables = {register_of(ANY_MEMBER), register_of(ANY_WARP)}
        self._named: dict[UOp, frozenset[UOp]] = {}
        found = 0
        while found < len(self._variables):  # a loop carries a difference back to its start
            found = len(self._variables)
            self._follow(body)

    def reach(self, scalars: Iterable[Scalar]) -> bool:
        return any(self._variables & uops.named_in(expression(x), self._named) for x in scalars)

    def common_windows(self, queue: Queue) -> tuple[bool, ...]:
        windows = (window for parts in queue.sources for window in parts)
        return tuple(not self.reach([queue.count, *scalars_placing(window)]) for window in windows)

    def _follow(self, body: Sequence[Statement]) -> None:
        for statement in walk(body):
            differs = statement in self.divergent or self.reach(scalars_read(statement))
            if isinstance(statement, Publish):
                self._variables.add(statement.board.memory)
            elif differs and isinstance(statement, Let | Assign):
                self._variables.add(register_of(statement.variable))
            elif differs and isinstance(statement, Nested):
                self.divergent.update(statement.body)
