"""Finds whether a kernel's jobs can run in separate blocks, each of which has its own registers and shared memory.

So nothing may pass from one job to another, or from the jobs to what follows them. The exception is a sum: a tile
that starts at zero, to which jobs only add, and which then reaches memory through `atomic_add`.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from ..ir.scalar import expression
from ..ir.statements import (
    Allocate,
    Declare,
    Load,
    Loop,
    Map,
    Nested,
    Print,
    Product,
    Reduce,
    Share,
    Statement,
    Store,
    Transpose,
    Work,
    walk,
)
from ..ir.tensors import GlobalWindow, Parameter
from ..ir.tiles import SharedBuffer, Storage, storage_of


class Dependence(Exception):
    """The jobs must run in order, in one block."""

    def __init__(self, reason: str, statement: Statement):
        super().__init__(reason)
        self.where = statement.where


def partial_sum_stores(body: Sequence[Statement], work: Work) -> list[Statement]:
    """The atomic adds after `work` that every block must make, since each holds a part of a sum. Raises Dependence."""
    at = body.index(work)
    before, inside, after = (list(walk(part)) for part in (body[:at], work.body, body[at + 1 :]))
    _check_outputs_apart(before + after, inside)
    made_before = {tile for statement in before for tile in _made_by(statement)}
    carried = made_before & _written_by(inside)
    sums = {tile for tile in carried if all(_only_adds_to(tile, statement) for statement in inside)}
    _check_written_first(work.body, carried - sums, written=set(), in_loop=set())
    parts = sums & _zeros_after(before)
    return _follow_parts(after, parts, carried - parts)


def _check_outputs_apart(outside: Sequence[Statement], inside: Sequence[Statement]) -> None:
    """Nothing orders one block's jobs with what another block does before or after its own."""
    for (statement, window), (other, others) in itertools.product(_output_accesses(outside), _output_accesses(inside)):
        both = statement, other
        commute = all(isinstance(x, Store) and x.add for x in both) or not any(isinstance(x, Store) for x in both)
        if not commute and window.may_overlap(others):
            raise Dependence(f"this uses a part of {window.tensor.name} that the jobs also use", statement)


def _output_accesses(statements: Sequence[Statement]) -> list[tuple[Statement, GlobalWindow]]:
    windows = (
        (each, tile) for each in statements for tile in each.operands_and_results if isinstance(tile, GlobalWindow)
    )
    return [(statement, window) for statement, window in windows if window.tensor.written]


def _written_by(statements: Iterable[Statement]) -> set[Storage]:
    return {tile for statement in statements for tile in statement.writes}


def _made_by(statement: Statement) -> list[Storage]:
    if isinstance(statement, Declare):
        return [statement.tile]
    if isinstance(statement, Allocate):
        return [statement.buffer]
    return [tile for tile in statement.writes if not isinstance(tile, Parameter)]


def _reads(statement: Statement) -> list[Storage]:
    accumulates = isinstance(statement, Product) and statement.accumulate
    return statement.reads + statement.writes if accumulates else statement.reads


def _only_adds_to(tile: Storage, statement: Statement) -> bool:
    if tile not in statement.reads + statement.writes or isinstance(statement, Print):
        return True
    if isinstance(statement, Product):
        return statement.accumulate and tile not in statement.reads
    if not isinstance(statement, Map) or statement.result is not tile or statement.reads.count(tile) != 1:
        return False
    own, result = _parameters_for(statement, {tile})[0], _without_casts(expression(statement.function.results[0]))
    if result.op not in (Ops.ADD, Ops.SUB):
        return False
    first, second = map(_without_casts, result.src)
    if result.op is Ops.ADD and second is own:
        first, second = second, first
    return first is own and own not in second.toposort()


def _check_written_first(
    statements: Sequence[Statement], carried: set[Storage], written: set[Storage], in_loop: set[Storage]
) -> None:
    """A register tile counts as written where that is certain.

    Shared tiles are written in parts and under conditions, so any store counts: an earlier one, or for a read in a
    branch, one anywhere in the loops around it, which write `in_loop`.
    """
    for statement in statements:
        if isinstance(statement, Nested):
            stored = {tile for tile in _written_by(walk(statement.body)) if isinstance(tile, SharedBuffer)}
            if isinstance(statement, Loop):
                _check_written_first(statement.body, carried, set(written), in_loop | stored)
            else:
                _check_written_first(statement.body, carried, written | in_loop, in_loop)
            written.update(stored)
        elif carried.difference(written).intersection(_reads(statement)):
            raise Dependence("this reads a tile that an earlier job may have changed", statement)
        written.update(statement.writes)


def _zeros_after(statements: Sequence[Statement]) -> set[Storage]:
    zeros: set[Storage] = set()
    seen: set[Storage] = set()
    for statement in statements:
        for tile in statement.writes:
            if _is_linear(statement, zeros) and (tile in zeros or tile not in seen):
                zeros.add(tile)
            else:
                zeros.discard(tile)
            seen.add(tile)
    return zeros


def _follow_parts(statements: Sequence[Statement], parts: set[Storage], lost: set[Storage]) -> list[Statement]:
    """`parts` sum over the blocks to their true values. Nothing says what those that are `lost` should be."""
    stores: list[Statement] = []
    for statement in statements:
        reads = _reads(statement)
        if isinstance(statement, Print) or (parts.isdisjoint(reads) and lost.isdisjoint(reads)):
            parts.difference_update(statement.writes)
            lost.difference_update(statement.writes)
        elif isinstance(statement, Store) and statement.add and statement.tile in parts:
            stores.append(statement)
        elif lost.isdisjoint(reads) and _is_linear(statement, parts):
            parts.update(statement.writes)
        else:
            raise Dependence("this reads a tile that the jobs have changed, other than to add it to memory", statement)
    return stores


def _is_linear(statement: Statement, inputs: Collection[Storage]) -> bool:
    """Whether what it writes is a linear function of `inputs`."""
    match statement:
        case Map():
            exact = dtypes.is_float(statement.result.dtype) or statement.function.results[0].dtype != dtypes.float32
            linear = _is_linear_in(expression(statement.function.results[0]), _parameters_for(statement, inputs))
            return linear and exact and statement.result.dtype != dtypes.bool
        case Reduce() if statement.combine.is_sum:
            return statement.tile in inputs
        case Store(target=GlobalWindow()):
            return False
        case Transpose() | Share() | Load() | Store():
            return statement.reads[0] in inputs
    return False


def _is_linear_in(u: UOp, parameters: Sequence[UOp]) -> bool:
    def is_free(source: UOp) -> bool:
        return not any(parameter in source.toposort() for parameter in parameters)

    if u in parameters or (u.op is Ops.CONST and u.val == 0):
        return True
    if u.op in (Ops.ADD, Ops.SUB, Ops.NEG):
        return all(_is_linear_in(source, parameters) for source in u.src)
    if u.op is Ops.MUL:
        return any(_is_linear_in(a, parameters) and is_free(b) for a, b in (u.src, u.src[::-1]))
    if u.op is Ops.WHERE:
        return is_free(u.src[0]) and all(_is_linear_in(source, parameters) for source in u.src[1:])
    return u.op is Ops.CAST and _is_linear_in(u.src[0], parameters)


def _parameters_for(statement: Map, tiles: Collection[Storage]) -> list[UOp]:
    pairs = zip(statement.operands, statement.function.parameters, strict=True)
    return [expression(parameter) for operand, parameter in pairs if storage_of(operand) in tiles]


def _without_casts(u: UOp) -> UOp:
    return _without_casts(u.src[0]) if u.op is Ops.CAST else u
