"""Collects the statements of the kernel that is being traced, and knows which values each may still use."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TypeAlias

from tinygrad import UOp

from ..errors import KernelError, Location, author_line
from ..ir import uops
from ..ir.grid import Grid
from ..ir.layout import Layout
from ..ir.record import Record
from ..ir.scalar import Number, Scalar, expression, known, scalar
from ..ir.statements import Assign, Branch, Exit, Let, Nested, Statement, Work
from ..ir.target import Target
from ..ir.tensors import GlobalWindow, Parameter
from ..ir.tiles import Queue, Registers, SharedBuffer
from ..ir.variables import ANY_MEMBER, ANY_WARP, COL, ROW, Function, register_of, variable_like
from .agreement import Agreement

Name: TypeAlias = Registers | SharedBuffer | Queue | Parameter | UOp  # what one statement makes, and others use
LayoutFinder: TypeAlias = Callable[[Record, Registers], Layout]
ScopeSize: TypeAlias = int | None  # the warps that the author asked for, or None for the whole block

DEFAULT_WARPS = 4

_current: ContextVar[Recorder] = ContextVar("tinytk_recorder")


def current() -> Recorder:
    if (recorder := _current.get(None)) is None:
        raise KernelError("tiles exist only inside a function decorated with @tinytk.kernel")
    return recorder


@dataclasses.dataclass
class Choices:
    """Which of its candidates `choose` gives, and how many the kernel offered."""

    taken: int = 0
    offered: int = 1

    def advance(self) -> bool:
        """False if none is left."""
        self.taken += 1
        return self.taken < self.offered


@dataclasses.dataclass
class _Region:
    statement: Nested
    made: set[Name]
    complaint: KernelError | None  # to raise if the body uses a value that has ended


class Recorder:
    """`start` is the record without statements. Only pictures and partial sums need `find_layout`."""

    def __init__(self, start: Record, choices: Choices, find_layout: LayoutFinder, outermost: FrameType):
        self.target: Target = start.target
        self.choices, self.outermost = choices, outermost
        self.launch: tuple[int, int] | None = None  # warps and occupancy, fixed at their first use
        self.is_early, self.cluster = False, 1
        self.has_chosen = self.has_work = False
        self.visible: dict[Name, None] = dict.fromkeys(map(register_of, (ANY_WARP, ANY_MEMBER, ROW, COL)))
        self.visible.update(dict.fromkeys(name for each in start.parameters for name in (each, each.memory)))
        self.visible.update(dict.fromkeys(start.numbers))
        self._start, self._find_layout = start, find_layout
        self._body: list[Statement] = []
        self._regions: list[_Region] = []
        self._function: str | None = None
        self._agreement = Agreement()
        self._owed: list[tuple[int, Callable[[], Statement]]] = []  # each with the depth of its region
        self._named: dict[UOp, frozenset[UOp]] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def so_far(self) -> Record:
        warps, occupancy = self.launch or (self.warps_of(None), 1)
        grid = Grid(cluster=self.cluster)
        return dataclasses.replace(
            self._start, body=self._body, warps=warps, occupancy=occupancy, is_early=self.is_early, grid=grid
        )

    def finish(self) -> Record:
        self._check_innermost(None)
        return self.so_far()

    def warps_of(self, scope: ScopeSize) -> int:
        self.launch = self.launch or (DEFAULT_WARPS if self.target.is_gpu else 1, 1)
        return scope if scope and self.target.is_gpu else self.launch[0]

    def scope_agreeing_on(self, *values: object) -> ScopeSize:
        """The widest, for scalars and windows that may depend on a scope's index."""
        return self._agreement.of(*values, block_warps=self.launch[0]) if self.launch and self.launch[0] > 1 else None

    def layout_of(self, tile: Registers) -> Layout:
        self.check_visible(tile)
        return self._find_layout(self.so_far(), tile)

    @property
    def is_nested(self) -> bool:
        return bool(self._regions)

    def add(self, statement: Statement, makes: Iterable[object] = (), *, lasting: bool = False) -> None:
        """What it `makes` may be used until the loop or branch around it ends; if `lasting`, until the kernel does."""
        self.check_outside_function("may work only on scalars and windows, and may not loop or branch")
        made = self.names_in(tuple(makes))
        self.check_visible(statement, made)
        self.visible.update(dict.fromkeys(made))
        if self._regions and not lasting:
            self._regions[-1].made.update(made)
        if isinstance(statement, Let | Assign) and self.launch:
            self._agreement.note(statement.variable, statement.value, self.launch[0])
        statement.where = author_line()
        self._innermost_body.append(statement)

    def let(self, value: Number, name: str) -> Scalar:
        """Evaluates `value` here, once."""
        given = scalar(value)
        if known(given) is not None or self._function is not None:
            return given
        result = variable_like(name, given)
        self.add(Let(result, given), [result])
        return result

    @contextlib.contextmanager
    def in_function(self, description: str) -> Iterator[None]:
        """For a function that is traced once and evaluated many times, so that it can hold no statement."""
        outer, self._function = self._function, description
        try:
            yield
        finally:
            self._function = outer

    def check_outside_function(self, complaint: str) -> None:
        if self._function is not None:
            raise KernelError(f"{self._function} {complaint}")

    @contextlib.contextmanager
    def closing(self, statement: Callable[[], Statement]) -> Iterator[None]:
        """Adds `statement()` at the end, and before any exit that would skip the end."""
        self._owed.append((len(self._regions), statement))
        try:
            yield
        finally:
            self._owed.pop()
        self.add(statement())

    def add_exit(self, condition: Scalar, for_good: bool) -> None:
        loops = [depth for depth, region in enumerate(self._regions) if not isinstance(region.statement, Branch)]
        if not loops:
            raise KernelError("break_() and continue_() belong inside ker.range(), while_(), pipeline() or work()")
        if for_good and isinstance(self._regions[loops[-1]].statement, Work):
            raise KernelError("jobs run in no fixed order, so one cannot end the rest. continue_() ends this job")
        self.enter(branch := Branch(condition))
        for depth, statement in reversed(self._owed):
            if depth > loops[-1]:
                self.add(statement())
        self.add(Exit(for_good))
        self.leave(branch)

    def enter(self, statement: Nested, makes: Iterable[object] = (), complaint: KernelError | None = None) -> None:
        made = self.names_in(tuple(makes))
        self.add(statement, made, lasting=True)
        self._regions.append(_Region(statement, made, complaint))

    def leave(self, statement: Nested) -> None:
        self._check_innermost(statement)
        for name in self._regions.pop().made:
            self.visible.pop(name, None)

    def end(self, value: object) -> None:
        for name in self.names_in(value):
            self.visible.pop(name, None)

    def retract(self, statement: Nested) -> None:
        self._innermost_body.remove(statement)

    def check_visible(self, value: object, made: set[Name] | None = None) -> None:
        if all(name in self.visible for name in self.names_in(value).difference(made or ())):
            return
        complaints = (region.complaint for region in reversed(self._regions) if region.complaint)
        raise next(complaints, None) or KernelError(
            "this value was made inside a fetch, loop or branch that has ended, or in another kernel. "
            "Make a tile before the loop or branch, and update that with assign() or an in-place operator"
        )

    def names_in(self, value: object) -> set[Name]:
        """Of a statement or any part of one."""
        if isinstance(value, Scalar | UOp):
            return set(uops.named_in(expression(value) if isinstance(value, Scalar) else value, self._named))
        if isinstance(value, Registers | SharedBuffer | Queue | Parameter):
            return {value}
        if isinstance(value, Function):
            return self.names_in(value.results) - self.names_in(value.parameters)
        if isinstance(value, GlobalWindow) and value.is_gathered:
            positions = tuple(axis.position for axis in value.axes)
            return self.names_in(tuple(vars(value).values())) - self.names_in(positions)
        if isinstance(value, tuple) and not isinstance(value, Location):
            return set().union(*map(self.names_in, value))
        if type(value).__module__.startswith("tinytk.ir.") and dataclasses.is_dataclass(value):
            return self.names_in(tuple(vars(value).values()))
        return set()

    @property
    def _innermost_body(self) -> list[Statement]:
        return self._regions[-1].statement.body if self._regions else self._body

    def _check_innermost(self, expected: Nested | None) -> None:
        if self._regions and (abandoned := self._regions[-1].statement) is not expected:
            raise KernelError(
                "break and return cannot leave a traced loop or branch, and nor can an exception: "
                "its body is traced once. Use ker.break_(), ker.continue_() or ker.when()",
                abandoned.where,
            )
