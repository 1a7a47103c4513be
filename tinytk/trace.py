"""A kernel as a list of statements in program order. An expression is evaluated where its statement stands."""
from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import AxisType, Ops, UOp

from . import ir
from .errors import KernelError, Location, author_line

if TYPE_CHECKING:
    from .targets.base import Backend


class Role(enum.Flag):
    """Which warps run a statement. Only targets with a loading warp tell them apart."""
    COMPUTE = enum.auto()
    LOADER = enum.auto()
    BOTH = COMPUTE | LOADER


@dataclass
class Statement:
    uop: UOp
    where: Location
    role: Role = Role.COMPUTE
    body: list[Statement] = field(default_factory=list)  # under a RANGE or an IF


def _filtered(statements: list[Statement], role: Role) -> list[Statement]:
    return [replace(s, body=_filtered(s.body, role)) for s in statements if s.role & role]


@dataclass(frozen=True)
class Program:
    """A traced kernel: what a renderer prints and the simulator runs."""
    name: str
    params: tuple[UOp, ...]
    written: frozenset[UOp]
    statements: list[Statement]
    shared: dict[UOp, int]  # each allocation's offset in the block's shared memory
    shared_bytes: int
    blocks: int
    threads: int
    computing_threads: int  # the first ones; the rest load
    occupancy: int
    scratch_bytes: int  # global memory that the kernel needs for itself, passed as its last parameter


class Trace:
    def __init__(self) -> None:
        self.prologue: list[Statement] = []
        self.statements: list[Statement] = []
        self.role = Role.COMPUTE
        self.open: list[Statement] = []
        self.last_use: dict[UOp, int] = {}
        self._used_in: dict[UOp, set[UOp]] = {}
        self._clock = itertools.count()
        self._visible: set[UOp] = set()
        self._defined: list[list[UOp]] = [[]]

    def tick(self) -> int:
        return next(self._clock)

    def add(self, uop: UOp, role: Role | None = None) -> Statement:
        now = self.tick()
        if uop.op in (Ops.BUFFER, Ops.RANGE):
            self._define(uop)
        for node in uop.toposort():
            if node.op is Ops.RANGE or (node.op is Ops.BUFFER and node.arg.addrspace is AddrSpace.REG):
                if node not in self._visible:
                    raise KernelError("this value was made inside a loop or branch that has ended. "
                                      "Make a tile before it, and update that with assign() or an in-place operator")
                self.last_use[node] = now
            elif node.op is Ops.BUFFER:
                self.last_use[node] = now
                entered_since = (s.uop for s in self.open if s.uop.op is Ops.RANGE and s.uop.arg[0] > node.arg.slot)
                self._used_in.setdefault(node, set()).update(entered_since)
        statement = Statement(uop, author_line(), role or self.role)
        (self.open[-1].body if self.open else self.statements).append(statement)
        return statement

    def for_role(self, role: Role) -> list[Statement]:
        return _filtered(self.statements, role)

    def lifetime(self, memory: UOp) -> tuple[int, int]:
        """From a shared allocation to its last use, or to the end of a later loop that uses it."""
        return memory.arg.slot, max(self.last_use.get(u, memory.arg.slot) for u in (memory, *self._used_in.get(memory, ())))

    def _define(self, uop: UOp) -> None:
        self._visible.add(uop)
        self._defined[-1].append(uop)

    def registers(self, name: str, size: int, dtype: DType, role: Role | None = None) -> UOp:
        return self.add(ir.buffer(name, size, dtype, self.tick(), AddrSpace.REG), role).uop

    @contextlib.contextmanager
    def _nested(self, uop: UOp, role: Role | None) -> Iterator[None]:
        self._defined.append([])
        statement = self.add(uop, role)
        self.open.append(statement)
        yield
        if self.open[-1] is not statement:
            self.check_closed()
        self.last_use[self.open.pop().uop] = self.tick()
        self._visible.difference_update(self._defined.pop())

    def check_closed(self) -> None:
        if self.open:
            raise KernelError("break and return cannot leave a traced loop: its body is traced once. Use ker.when()", self.open[-1].where)

    def branch(self, condition: UOp, role: Role | None = None) -> contextlib.AbstractContextManager[None]:
        return self._nested(UOp(Ops.IF, src=(condition,)), role)

    def loop(self, count: UOp, kind: AxisType, role: Role | None = None) -> Iterator[UOp]:
        """LOOP stays a loop; UNROLL is unrolled; UPCAST is unrolled and promises that iterations are independent."""
        index = UOp(Ops.RANGE, dtypes.int32, (count,), (self.tick(), kind))
        with self._nested(index, role):
            yield index

    @contextlib.contextmanager
    def running_on(self, role: Role) -> Iterator[None]:
        outer, self.role = self.role, role
        yield
        self.role = outer

    @contextlib.contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """Statements added here go just before the open loop or branch at `depth`, if there is one."""
        inner, self.open = self.open[depth:], self.open[:depth]
        body = self.open[-1].body if self.open else self.statements
        postponed = [body.pop()] if inner else []
        yield
        body += postponed
        self.open += inner

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """Statements added here run once, on every warp, before the kernel's body."""
        outer = self.statements, self.open, self._defined
        self.statements, self.open, self._defined = self.prologue, [], [[]]
        with self.running_on(Role.BOTH):
            yield
        self.statements, self.open, self._defined = outer


active_backend: ContextVar[Backend] = ContextVar("tinytk_backend")


def backend() -> Backend:
    """The backend of the kernel being traced."""
    if (active := active_backend.get(None)) is None:
        raise KernelError("tiles exist only inside a function decorated with @tinytk.kernel")
    return active


def emit(*uops: UOp) -> None:
    for uop in uops:
        backend().trace.add(uop)
