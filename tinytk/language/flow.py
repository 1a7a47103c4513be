"""Loops, branches and variables. An author's are the same for a whole warp and every role; those inside a tile op need not be."""
from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tinygrad.uop.ops import AxisType, UOp

from .. import ir
from ..trace import Role, backend, emit
from .scalar import Int, Number, Scalar, bounds, known, scalar, uop, where


def _index(index: UOp, count: Int) -> Scalar:
    return Scalar(index, 0, last) if (last := bounds(count)[1] - 1) > 0 else scalar(0)


def loop(count: Int, kind: AxisType = AxisType.LOOP) -> Iterator[Scalar]:
    if known(count) == 1:
        yield scalar(0)
        return
    for index in backend().trace.loop(uop(count), kind):
        yield _index(index, count)


def in_turn(count: int) -> Iterator[Scalar]:
    """An unrolled loop."""
    return loop(count, AxisType.UNROLL)


def at_once(count: int) -> Iterator[Scalar]:
    """An unrolled loop in which no iteration reads what another writes."""
    return loop(count, AxisType.UPCAST)


def only_if(condition: Scalar) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if known(condition) else backend().trace.branch(condition._uop)


def author_loop(count: Int) -> Iterator[Scalar]:
    back = backend()
    for index in back.trace.loop(uop(count), AxisType.LOOP, Role.BOTH):
        with back.region():
            yield _index(index, count)


@contextlib.contextmanager
def author_branch(condition: Scalar) -> Iterator[None]:
    back = backend()
    with back.trace.branch(condition._uop, Role.BOTH), back.region():
        yield


def let(value: Number, name: str, role: Role | None = None) -> Scalar:
    """Evaluates `value` here, once."""
    x, trace = scalar(value), backend().trace
    if known(x) is not None:
        return x
    cell = ir.pointer(trace.registers(name, 1, x.dtype, role), uop(0))
    trace.add(ir.store(cell, [x._uop]), role)
    return Scalar(ir.load(cell, x.dtype)[0], x._low, x._high, x._multiple)


class Counter:
    """Counts modulo `period` for the whole life of a block. Each role keeps its own copy."""

    def __init__(self, name: str, period: int):
        trace, self.period = backend().trace, period
        with trace.at_start():
            self._cell = ir.pointer(trace.registers(name, 1, uop(0).dtype), uop(0))
            emit(ir.store(self._cell, [uop(0)]))

    @property
    def value(self) -> Scalar:
        return Scalar(ir.load(self._cell, uop(0).dtype)[0], 0, self.period - 1)

    def advance(self) -> None:
        after = self.value + 1
        emit(ir.store(self._cell, [uop(after % self.period if self.period.bit_count() == 1 else where(after < self.period, after, 0))]))
