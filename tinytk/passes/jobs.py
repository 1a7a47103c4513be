"""Finds whether a kernel's jobs can run in separate blocks, each of which has its own registers and shared memory.

So nothing may pass from one job to another, or from the jobs to what follows them. The exception is a sum: a tile
that starts at zero, to which jobs only add, and which then reaches memory through `atomic_add`.

The pass follows what each tile `Holds` in a block, compared with what it would hold if one block ran every job.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import TypeAlias

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

from ..ir.scalar import expression
from ..ir.statements import (
    Allocate,
    Assign,
    Copy,
    Declare,
    Exchange,
    Let,
    Load,
    Loop,
    Map,
    Monoid,
    Nested,
    Product,
    Publish,
    Reduce,
    Scan,
    Share,
    Slice,
    Statement,
    Store,
    Take,
    Transpose,
    Work,
    walk,
)
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Registers, SharedBuffer, SharedWindow, Storage, storage_of
from ..ir.variables import Function


class Dependence(Exception):
    """The jobs must run in order, in one block."""

    def __init__(self, reason: str, statement: Statement):
        super().__init__(reason)
        self.where = statement.where


class Holds(enum.Enum):
    ZERO = enum.auto()
    RIGHT = enum.auto()  # the same value
    PART = enum.auto()  # a value whose sum over the blocks is the right one
    WRONG = enum.auto()


# Inside a job, a tile stands for what it held when the job began, plus something right.
Value: TypeAlias = Holds | Registers
State: TypeAlias = dict[Storage, Value]  # without the tiles that hold nothing yet

_SOUND = (Holds.ZERO, Holds.RIGHT)


def partial_sum_stores(body: Sequence[Statement], work: Work) -> list[Statement]:
    """The atomic adds after `work` that every block must make, since each holds a part of a sum. Raises Dependence."""
    check_outputs_apart(body, work)
    _check_variables_own(work)
    flow = _Flow()
    flow.after(body, {})
    return flow.partial_sum_stores


def _check_variables_own(work: Work) -> None:
    own = {expression(statement.variable) for statement in walk(work.body) if isinstance(statement, Let)}
    for statement in walk(work.body):
        if isinstance(statement, Assign) and expression(statement.variable) not in own:
            raise Dependence("this changes a variable that was made before the jobs", statement)


def check_outputs_apart(body: Sequence[Statement], work: Work) -> None:
    """Nothing orders one block's jobs with what another block does before or after its own."""
    outside, inside = walk([statement for statement in body if statement is not work]), walk(work.body)
    for (statement, window), (other, others) in itertools.product(_output_accesses(outside), _output_accesses(inside)):
        ways = {x.atomic if isinstance(x, Store) else "read" for x in (statement, other)}
        commute = len(ways) == 1 and None not in ways
        if not commute and window.may_overlap(others):
            raise Dependence(f"this uses a part of {window.tensor.name} that the jobs also use", statement)


def _output_accesses(statements: Iterable[Statement]) -> list[tuple[Statement, GlobalWindow]]:
    accesses = ((statement, tile) for statement in statements for tile in statement.operands_and_results)
    return [(statement, tile) for statement, tile in accesses if isinstance(tile, GlobalWindow) and tile.tensor.written]


class _Flow:
    def __init__(self) -> None:
        self.partial_sum_stores: list[Statement] = []
        self._in_job = False
        self._stored_in_loops: list[Storage] = []  # the shared tiles that the job's loops around here write

    def after(self, statements: Sequence[Statement], before: State) -> State:
        state = dict(before)
        for statement in statements:
            if isinstance(statement, Work):
                state = self._after_jobs(statement, state)
            elif isinstance(statement, Nested):
                state = self._after_nested(statement, state)
            elif isinstance(statement, Declare):
                state.pop(statement.tile, None)
            elif isinstance(statement, Allocate):
                state.pop(statement.buffer, None)
            else:
                self._step(statement, state)
        return state

    def _after_jobs(self, work: Work, before: State) -> State:
        self._in_job = True
        written = set(_written(work, Registers | SharedBuffer))
        zeros = {tile for tile in written if before.get(tile) is Holds.ZERO and isinstance(tile, Registers)}
        cleared: set[Storage] = set(zeros)  # zero whenever a job begins, until that is disproved
        while True:
            start = {tile: tile if isinstance(tile, Registers) else Holds.WRONG for tile in written - cleared}
            end = self.after(work.body, before | start)
            if not (dirty := {tile for tile in cleared if end[tile] is not Holds.ZERO}):
                break
            cleared -= dirty
        self._in_job = False
        sums = {tile for tile in zeros if end[tile] is tile}
        return before | {tile: Holds.PART if tile in sums else Holds.WRONG for tile in written - cleared}

    def _after_nested(self, nested: Nested, before: State) -> State:
        """A job writes a shared tile in parts and under conditions, so there any store counts as filling it.

        That is an earlier store or, for a read in a branch, one anywhere in the loops around it.
        """
        stored = _written(nested, SharedBuffer) if self._in_job else []
        outer = self._stored_in_loops
        if isinstance(nested, Loop):
            self._stored_in_loops = outer + stored
            state = before
            while (joined := _joined(state, self.after(nested.body, state))) != state:
                state = joined
        else:
            state = _joined(before, self.after(nested.body, before | dict.fromkeys(outer, Holds.RIGHT)))
        self._stored_in_loops = outer
        return state | dict.fromkeys(stored, Holds.RIGHT)

    def _step(self, statement: Statement, state: State) -> None:
        value = _computed(statement, state)
        target = statement.target if isinstance(statement, Store | Copy | Share) else None
        if isinstance(statement, Store) and statement.atomic == "add" and value is Holds.PART:
            self.partial_sum_stores.append(statement)
        elif (
            isinstance(statement, Take | Publish)
            or isinstance(target, GlobalWindow)
            or (target is not None and self._in_job)
        ):
            self._check_sound(value, statement)
            if isinstance(target, SharedWindow):
                state[target.buffer] = Holds.RIGHT
        elif isinstance(target, SharedWindow) and target.shape != target.buffer.shape:
            state[target.buffer] = _either(state.get(target.buffer, value), value)
        else:
            state.update(dict.fromkeys(statement.writes, value))

    def _check_sound(self, value: Value, statement: Statement) -> None:
        if value in _SOUND:
            return
        if self._in_job:
            raise Dependence("this reads a tile that an earlier job may have changed", statement)
        raise Dependence("this reads a tile that the jobs have changed, other than to add it to memory", statement)


def _written(nested: Nested, kind: type | UnionType) -> list[Storage]:
    return [tile for statement in walk(nested.body) for tile in statement.writes if isinstance(tile, kind)]


def _joined(one: State, other: State) -> State:
    return one | {tile: _either(one.get(tile, value), value) for tile, value in other.items()}


def _computed(statement: Statement, state: State) -> Value:
    read = [state.get(tile, Holds.RIGHT) for tile in statement.reads]
    match statement:
        case Map():
            result, kept = statement.function.results[0], statement.result.dtype
            value = _evaluated(expression(result), _arguments(statement, state))
            return value if _keeps_sums(result.dtype, kept) or value is Holds.ZERO else _any_function([value])
        case Product():
            product = _product(*read)
            return _sum(state.get(statement.result, Holds.RIGHT), product) if statement.accumulate else product
        case Reduce():
            return _combined(statement.combine, _moved(read[0]))
        case Scan(monoid=Monoid(identity=[identity])) if _evaluated(expression(identity), {}) is Holds.ZERO:
            return _combined(statement.monoid.combine, _moved(read[0]))
        case Exchange():
            return functools.reduce(_either, map(_moved, read))
        case Transpose() | Slice() | Share() | Load() | Store():
            return _moved(read[0])
    return _any_function(read)


def _arguments(statement: Map, state: State) -> dict[UOp, Value]:
    pairs = zip(statement.function.parameters, statement.operands, strict=True)
    return {expression(parameter): state.get(storage_of(operand), Holds.RIGHT) for parameter, operand in pairs}


def _combined(combine: Function, value: Value) -> Value:
    result = _evaluated(expression(combine.results[0]), dict.fromkeys(map(expression, combine.parameters), value))
    return _either(value, result)


def _evaluated(result: UOp, arguments: Mapping[UOp, Value]) -> Value:
    if all(value is Holds.RIGHT for value in arguments.values()) and result.op not in (Ops.CONST, Ops.CAST):
        return Holds.RIGHT
    values = dict(arguments)
    for u in result.toposort():
        if u not in values:
            values[u] = _applied(u, [values[source] for source in u.src])
    return values[result]


def _applied(u: UOp, operands: Sequence[Value]) -> Value:
    match u.op:
        case Ops.CONST if u.val == 0:
            return Holds.ZERO
        case Ops.ADD:
            return _sum(*operands)
        case Ops.SUB:
            return _sum(operands[0], _moved(operands[1]))
        case Ops.MUL:
            return _product(*operands)
        case Ops.NEG:
            return _moved(operands[0])
        case Ops.WHERE if operands[0] in _SOUND:
            return _either(*operands[1:])
        case Ops.CAST if _keeps_sums(u.src[0].dtype, u.dtype):
            return operands[0]
    return _any_function(operands)


def _keeps_sums(source: DType, target: DType) -> bool:
    """Whether the parts of a sum may be converted one by one, with no more than a float's rounding."""
    if dtypes.is_float(target):
        return target.itemsize > 1
    return dtypes.is_int(source) and dtypes.is_int(target) and target.itemsize >= 4 and target != dtypes.uint32


def _any_function(operands: Iterable[Value]) -> Value:
    return Holds.RIGHT if all(value in _SOUND for value in operands) else Holds.WRONG


def _moved(value: Value) -> Value:
    """After a linear function other than the identity."""
    return _product(value, Holds.RIGHT)


def _either(a: Value, b: Value) -> Value:
    if a is b:
        return a
    return Holds.PART if {a, b} == {Holds.ZERO, Holds.PART} else _any_function([a, b])


def _sum(a: Value, b: Value) -> Value:
    for one, other in ((a, b), (b, a)):
        if other is Holds.ZERO or (other is Holds.RIGHT and isinstance(one, Registers)):
            return one
    return Holds.PART if a is b is Holds.PART else _any_function([a, b])


def _product(a: Value, b: Value) -> Value:
    for one, other in ((a, b), (b, a)):
        if one in (Holds.ZERO, Holds.PART) and other in _SOUND:
            return one
    return _any_function([a, b])
