"""Writes a thread's steps in order: variables, loops and branches."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

from tinygrad import UOp
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import AxisType, Ops

from ..ir import uops
from ..ir.arithmetic import where
from ..ir.program import Step
from ..ir.scalar import Int, Number, Scalar, expression, known, scalar, uop
from ..ir.statements import NOWHERE
from ..ir.variables import cell_of, index_below, register_of, variable, variable_like


class Builder:
    def __init__(self) -> None:
        self.where = NOWHERE  # the author's line that is being lowered
        self.prologue: list[Step] = []
        self.steps: list[Step] = []
        self._body = self.steps
        self._counters: dict[Hashable, Counter] = {}

    def add(self, *steps: UOp) -> None:
        self._body += (Step(step, self.where) for step in steps)

    def registers(self, name: str, size: int, dtype: DType) -> UOp:
        self.add(buffer := uops.buffer(name, size, dtype, AddrSpace.REG))
        return buffer

    def define(self, name: Scalar, value: Number) -> None:
        """Declares a variable, and gives it a value."""
        self.add(register_of(name))
        self.assign(name, value)

    def assign(self, name: Scalar, value: Number) -> None:
        self.add(uops.store(cell_of(name), [uop(value, name.dtype)]))

    def let(self, value: Scalar, name: str) -> Scalar:
        """Evaluates `value` here, once."""
        if known(value) is not None:
            return value
        self.define(result := variable_like(name, value), value)
        return result

    def counter(self, name: str, owner: Hashable, period: int) -> Counter:
        """The same one for the same name and owner."""
        if (name, owner) not in self._counters:
            self._counters[name, owner] = Counter(self, name, period)
        return self._counters[name, owner]

    def at_start(self) -> contextlib.AbstractContextManager[None]:
        """Steps added here run once, on every warp, before the kernel's body."""
        return self._writing_to(self.prologue)

    def under(self, header: UOp, going: UOp | None = None) -> contextlib.AbstractContextManager[None]:
        """`header` is a RANGE or an IF."""
        self._body.append(step := Step(header, self.where, going=going))
        return self._writing_to(step.body)

    def only_if(self, condition: Scalar) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if known(condition) else self.under(UOp(Ops.IF, src=(expression(condition),)))

    def loop(self, count: Int, kind: AxisType = AxisType.LOOP) -> Iterator[Scalar]:
        if known(count) == 1:
            yield scalar(0)
            return
        with self.under(index := uops.loop_index(uop(count), kind)):
            yield index_below(Scalar(index), count)

    def in_turn(self, count: int) -> Iterator[Scalar]:
        """An unrolled loop."""
        return self.loop(count, AxisType.UNROLL)

    def at_once(self, count: int) -> Iterator[Scalar]:
        """An unrolled loop in which no iteration reads what another writes."""
        return self.loop(count, AxisType.UPCAST)

    @contextlib.contextmanager
    def _writing_to(self, body: list[Step]) -> Iterator[None]:
        outer, self._body = self._body, body
        yield
        self._body = outer


class Counter:
    """Counts modulo `period` for the whole life of a block. Each role has its own copy."""

    def __init__(self, code: Builder, name: str, period: int):
        self._code, self._period, self._variable = code, period, variable(name)
        self.value = Scalar(expression(self._variable), 0, period - 1)
        with code.at_start():
            code.define(self._variable, 0)

    def advance(self) -> None:
        after, period = self.value + 1, self._period
        self._code.assign(
            self._variable, after % period if period.bit_count() == 1 else where(after < period, after, 0)
        )
