"""Programmatic dependent launch: a kernel starts and prefetches while the one before it ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinygrad.dtype import AddrSpace
from tinygrad.helpers import ceildiv
from tinygrad.uop.ops import Ops

from ...ir.arithmetic import minimum
from ...ir.planned import Reserve
from ...ir.record import Record
from ...ir.scalar import Scalar, expression, known, uop
from ...ir.statements import Assign, Branch, Declare, Let, Loop, Nested, Prefetch, Statement, walk
from . import ptx
from .hopper_emitter import HopperEmitter
from .lowering import LANES

_UNIT_BYTES = 16  # a prefetch starts at a multiple of this, and has a multiple


class AwaitEarlier(Statement):
    """Waits until the kernel before has ended and its stores can be seen. Then the next kernel may start."""


def with_waits(record: Record) -> Record:
    """Every block waits, even one without a job, or the next kernel could overtake the one before."""
    if not record.is_early or not record.body:
        return record
    body = _waiting(record.body)
    has_wait = any(isinstance(statement, AwaitEarlier) for statement in body)
    return replace(record, body=body if has_wait else [*body, AwaitEarlier(where=body[-1].where)])


def _waiting(body: Sequence[Statement]) -> list[Statement]:
    """On every path, a wait comes before the first statement that may touch global memory."""
    found: list[Statement] = []
    for place, statement in enumerate(body):
        if not all(map(_may_precede, walk([statement]))):
            if not (_may_precede(statement) and any(isinstance(each, Prefetch) for each in walk([statement]))):
                return [*found, AwaitEarlier(where=statement.where), *body[place:]]
            assert isinstance(statement, Nested)
            statement = replace(statement, body=_waiting(statement.body))
        found.append(statement)
    return found


def _may_precede(statement: Statement) -> bool:
    match statement:
        case Let(value=value) | Assign(value=value) | Branch(condition=value):
            return not _loads(value)
        case Loop():
            return not _loads(Scalar(statement.index.src[0]))
        case Prefetch(source=window):
            axes = (*window.axes, *window.picked)
            return not any(_loads(x) for axis in axes for x in (axis.start, axis.low, axis.high))
    return isinstance(statement, Declare | Reserve)


def _loads(value: Scalar) -> bool:
    buffers = (u for u in expression(value).toposort() if u.op in (Ops.PARAM, Ops.BUFFER))
    return any(u.arg.addrspace is AddrSpace.GLOBAL for u in buffers)


def await_earlier(code: HopperEmitter, _: AwaitEarlier) -> None:
    code.add(ptx.AWAIT_EARLIER())


def prefetch(code: HopperEmitter, statement: Prefetch) -> None:
    """A thread asks the copy engine for a row. Rows that are not aligned are left out."""
    window = statement.source.T if statement.source.is_by_columns else statement.source
    (rows, cols), itemsize, threads = window.matrix, window.stored.itemsize, statement.warps * LANES
    if window.run * itemsize < _UNIT_BYTES or not known(cols.start >= cols.low):
        return
    size = minimum(cols.high - cols.start, cols.size) * itemsize
    for step in code.loop(ceildiv(rows.size, threads)):
        row = step * threads + code.thread % threads
        with code.only_if((row < rows.size) & window.contains(row, 0)):
            code.add(ptx.PREFETCH(code.pointer(window, row, 0), uop(size)))
