"""The grid pass: chooses how many blocks run, and turns `Work` into each block's loop over its own jobs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp

from ..ir import uops
from ..ir.arithmetic import maximum, where
from ..ir.grid import Grid
from ..ir.host import host_can_evaluate
from ..ir.record import Record
from ..ir.scalar import INT32, Int, Scalar, assume, bounds, expression, known, scalar, uop
from ..ir.statements import Assign, Branch, Let, Loop, Open, Print, Statement, Store, Work, walk
from ..ir.tensors import GlobalWindow
from ..ir.variables import block_index, index_below, variable_like
from .hardware import Hardware
from .jobs import Dependence, partial_sum_stores
from .rewriter import Rewriter

_GOOD_BALANCE = 93  # the percentage of the blocks' time that pairs of jobs must fill
_MOST_JOBS = 2**30  # of a launch whose count the host works out, so that they are numbered in 32 bits
_RESIDENT_THREADS = 2048  # of a multiprocessor


def plan_grid(record: Record, hardware: Hardware) -> Record:
    work = next((statement for statement in record.body if isinstance(statement, Work)), None)
    if work is None:
        return record
    grid = _grid_for(record, hardware, work)
    try:
        in_every_block = partial_sum_stores(record.body, work) if grid.blocks > 1 else []
    except Dependence as dependence:
        grid, in_every_block = replace(grid, blocks=1, most_jobs=_MOST_JOBS), []
        advice = "so all jobs run in one block, which is slow. Jobs that share nothing run side by side"
        warnings.warn_explicit(f"{dependence}, {advice}", UserWarning, *dependence.where)
    body = _Dealer(grid, in_every_block).rewrite(record.body)
    return replace(record, body=body, grid=grid, persistent=work.persistent)


def _grid_for(record: Record, hardware: Hardware, work: Work) -> Grid:
    target, total = record.target, scalar(math.prod(work.counts))
    threads, is_static = record.warps * target.lanes, known(total) is not None
    jobs = None if is_static else _for_the_host(total, record.body)
    has_streams = any(isinstance(statement, Open) for statement in walk(record.body))
    most_jobs = _MOST_JOBS
    at_once = max(target.clusters(record.cluster), 2)  # so that the simulator's few multiprocessors also divide jobs
    if not target.is_gpu:
        blocks = 1
    elif hardware.has_loader and (work.persistent or (has_streams and not is_static)):
        blocks = at_once * record.occupancy
    elif is_static or jobs is not None:
        blocks = most_jobs = INT32[1] // (threads * record.cluster)
    else:  # only the device knows the count
        blocks = at_once * max(_RESIDENT_THREADS // threads, 1)
    outside = walk([statement for statement in record.body if statement is not work])
    has_effects = any(isinstance(statement, Store | Print) for statement in outside)
    return Grid(max(min(bounds(total)[1], blocks), 1), jobs, most_jobs, has_effects, record.cluster)


def _for_the_host(value: Scalar, body: Sequence[Statement]) -> UOp | None:
    """As an expression of the launch's numbers alone, if it is one."""
    values: dict[UOp, UOp] = {}
    changing = {expression(statement.variable) for statement in walk(body) if isinstance(statement, Assign)}
    for let in (each for each in body if isinstance(each, Let) and expression(each.variable) not in changing):
        values[expression(let.variable)] = uops.substitute(uop(let.value, let.variable.dtype), values)
    found = uops.substitute(expression(value), values)
    return found if host_can_evaluate(found) else None


class _Dealer(Rewriter):
    def __init__(self, grid: Grid, in_every_block: Sequence[Statement]):
        super().__init__()
        self._grid, self._in_every_block = grid, in_every_block
        self._blocks, self._block = grid.blocks, block_index(grid.blocks * grid.cluster) // grid.cluster

    def visit(self, statement: Statement) -> None:
        match statement:
            case Work():
                self.add(self._own_jobs(statement))
            case Store(target=GlobalWindow()) if self._blocks > 1 and statement not in self._in_every_block:
                # It stands outside the jobs, so it should happen once.
                self.add(Branch(self._block == 0, body=[statement]))
            case _:
                super().visit(statement)

    def _own_jobs(self, work: Work) -> Loop:
        return self._in_order(work) if work.costs is None or self._blocks == 1 else self._balanced(work)

    def _in_order(self, work: Work) -> Loop:
        total, steps = self._product(work.counts), _Steps(work)
        has_one_each = bounds(total)[1] <= self._blocks
        loop, turn = _loop(1 if has_one_each else self._share_of(total))
        job = turn * self._blocks + self._block
        body = steps.then_job(steps.digits(index_below(job, total), work.counts))
        return replace(loop, body=_only_if(job < total, body, work) if has_one_each else body)

    def _balanced(self, work: Work) -> Loop:
        """In pairs of a dear job and a cheap one. If the last round would leave many blocks idle, the end differs.

        Pairs cost alike, so they run in order, which keeps their data in the cache. The last rows' jobs go singly,
        dearest first and back and forth, so that the block with one round's dearest job gets the next round's cheapest.
        """
        *outer, last = work.counts
        blocks, block, half = self._blocks, self._block, (last + 1) // 2
        before, choosing, steps = _Steps(work), _Steps(work), _Steps(work)
        total, rows = (before.let(self._product([*outer, count])) for count in (last, 1))
        paired_rows = before.let(index_below(self._paired_rows(total, rows, scalar(half)), rows + 1))
        paired_turns = before.let(self._share_of(assume(paired_rows * half, 0, bounds(total)[1])) * 2)
        singles = assume((rows - paired_rows) * last, 0, bounds(total)[1])
        loop, turn = _loop(before.let(paired_turns + (singles + (blocks - 1)) // blocks))
        for statement in before.statements:
            self.add(statement)

        is_even, paired = turn % 2 == 0, turn < paired_turns
        number = where(paired, turn // 2, turn - paired_turns) * blocks
        number += where(paired | is_even, block, blocks - 1 - block)
        number = choosing.let(assume(number, 0, bounds(total)[1] + blocks))
        divisor = maximum(where(paired, half, rows - paired_rows), 1)  # one division serves either order
        quotient, remainder = choosing.divided(number, divisor)
        row = index_below(where(paired, quotient, paired_rows + remainder), rows)
        # From the dearest. Of an odd number, that one has no partner, and so costs as much as a pair.
        rank = where(paired, where(is_even, remainder, 2 * half - 1 - remainder), quotient)
        body = steps.then_job([*steps.digits(row, outer), last - 1 - rank if work.costs == "rising" else rank])
        return replace(loop, body=[*choosing.statements, *_only_if(rank < last, body, work)])

    def _paired_rows(self, total: Scalar, rows: Scalar, pairs_in_row: Scalar) -> Scalar:
        """All, or so many that one round of pairs or more is left for single jobs to even out."""
        blocks = self._blocks
        if bounds(total)[1] <= blocks:
            return scalar(0)
        pairs = assume(rows * pairs_in_row, 0, bounds(total)[1])
        rounds = (pairs + (blocks - 1)) // blocks
        fills_well = (total > blocks) & (pairs * 100 >= rounds * (blocks * _GOOD_BALANCE))
        return where(fills_well, rows, maximum(rounds - 2, 0) * blocks // maximum(pairs_in_row, 1))

    def _product(self, counts: Sequence[Int]) -> Scalar:
        product = scalar(math.prod(counts))
        return product if self._grid.jobs is None else assume(product, 0, self._grid.most_jobs)

    def _share_of(self, total: Scalar) -> Scalar:
        return (total + (self._blocks - 1) - self._block) // self._blocks


def _loop(count: Int) -> tuple[Loop, Scalar]:
    index = uops.loop_index(uop(count))
    return Loop(index), index_below(Scalar(index), count)


class _Steps:
    """Scalars that are each computed once. A division by a run-time value takes a GPU hundreds of cycles."""

    def __init__(self, work: Work):
        self._work = work
        self.statements: list[Statement] = []

    def let(self, value: Scalar) -> Scalar:
        if known(value) is not None:
            return value
        self.statements.append(Let(result := variable_like("dealing", value), value, where=self._work.where))
        return result

    def divided(self, number: Scalar, divisor: Scalar) -> tuple[Scalar, Scalar]:
        if known(divisor) is not None:
            return number // divisor, number % divisor
        quotient = self.let(number // divisor)
        return quotient, index_below(number - assume(quotient * divisor, 0, bounds(number)[1]), divisor)

    def digits(self, number: Scalar, counts: Sequence[Int]) -> list[Scalar]:
        """Of a number below the product of `counts`. The last is the fastest."""
        digits = []
        for axis in reversed(range(len(counts))):
            size = maximum(counts[axis], 1)
            is_top = known(math.prod(counts[:axis])) == 1  # which needs no division
            number, digit = (scalar(0), index_below(number, size)) if is_top else self.divided(number, size)
            digits.append(digit)
        return digits[::-1]

    def then_job(self, values: Sequence[Scalar]) -> list[Statement]:
        work, pairs = self._work, zip(self._work.indices, values, strict=True)
        indices = (Let(index, value, where=work.where) for index, value in pairs if known(index) is None)
        return [*self.statements, *indices, *work.body]


def _only_if(condition: Scalar, body: list[Statement], work: Work) -> list[Statement]:
    return body if known(condition) else [Branch(condition, body=body, where=work.where)]
