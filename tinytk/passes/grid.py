"""The grid pass: chooses how many blocks run, and turns `Work` into each block's loop over its own jobs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from ..ir import uops
from ..ir.record import Record
from ..ir.scalar import Int, Scalar, assume, known, uop, where
from ..ir.statements import Branch, Let, Loop, Statement, Store, Work
from ..ir.tensors import GlobalWindow
from ..ir.variables import block_index, index_below
from .hardware import Hardware
from .jobs import Dependence, partial_sum_stores
from .rewriter import Rewriter

_GOOD_BALANCE = 0.93  # the share of the blocks' time that pairs of jobs must fill


def plan_grid(record: Record, hardware: Hardware) -> Record:
    work = next((statement for statement in record.body if isinstance(statement, Work)), None)
    if work is None:
        return record
    blocks = max(min(math.prod(work.counts), _most_blocks(record, hardware, work.persistent)), 1)
    try:
        in_every_block = partial_sum_stores(record.body, work) if blocks > 1 else []
    except Dependence as dependence:
        blocks, in_every_block = 1, []
        advice = "so all jobs run in one block, which is slow. Jobs that share nothing run side by side"
        warnings.warn_explicit(f"{dependence}, {advice}", UserWarning, *dependence.where)
    body = _Grid(blocks, in_every_block).rewrite(record.body)
    return replace(record, body=body, blocks=blocks, persistent=work.persistent)


def _most_blocks(record: Record, hardware: Hardware, persistent: bool) -> int:
    if not record.target.is_gpu:
        return 1
    if persistent and hardware.has_loader:
        return record.target.multiprocessors * record.occupancy
    return 2**31 // (record.warps * record.target.lanes) - 1


class _Grid(Rewriter):
    def __init__(self, blocks: int, in_every_block: Sequence[Statement]):
        super().__init__()
        self._blocks, self._block, self._in_every_block = blocks, block_index(blocks), in_every_block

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
        total, blocks = math.prod(work.counts), self._blocks
        if work.costs is None or blocks == 1:
            return self._in_order(work)
        pairs = math.prod(work.counts[:-1]) * -(-work.counts[-1] // 2)
        balance = total / 2 / (-(-pairs // blocks) * blocks)
        return self._in_pairs(work) if balance >= _GOOD_BALANCE and total > blocks else self._dearest_first(work)

    def _in_order(self, work: Work) -> Loop:
        total = math.prod(work.counts)
        loop, turn = _loop(1 if total == self._blocks else self._share_of(total))
        job = index_below(turn * self._blocks + self._block, total)
        return replace(loop, body=_job(work, _digits(job, work.counts)))

    def _in_pairs(self, work: Work) -> Loop:
        """A dear job with a cheap one. Pairs cost alike, so they run in order, which keeps their data in the cache."""
        *outer, last = work.counts
        half = -(-last // 2)
        pairs = math.prod(outer) * half
        loop, turn = _loop(self._share_of(pairs) * 2)
        *indices, rank = _digits(assume(turn // 2 * self._blocks + self._block, 0, pairs - 1), [*outer, half])
        is_first = turn % 2 == 0
        body = _job(work, [*indices, _by_rank(work, where(is_first, rank, last - 1 - rank))])
        return replace(loop, body=[Branch(is_first | (rank < last // 2), body=body, where=work.where)])

    def _dearest_first(self, work: Work) -> Loop:
        """Dealt back and forth, so that the block with one round's dearest job gets the next round's cheapest."""
        *outer, last = work.counts
        total, blocks = math.prod(work.counts), self._blocks
        loop, turn = _loop(-(-total // blocks))
        job = turn * blocks + where(turn % 2 == 0, self._block, blocks - 1 - self._block)
        rank, *indices = _digits(assume(job, 0, total - 1), [last, *outer])
        body = _job(work, [*indices, _by_rank(work, rank)])
        return replace(loop, body=[Branch(job < total, body=body, where=work.where)])

    def _share_of(self, total: int) -> Scalar:
        return (total + (self._blocks - 1) - self._block) // self._blocks


def _loop(count: Int) -> tuple[Loop, Scalar]:
    index = uops.loop_index(uop(count))
    return Loop(index), index_below(Scalar(index), count)


def _job(work: Work, values: Sequence[Scalar]) -> list[Statement]:
    pairs = zip(work.indices, values, strict=True)
    return [*(Let(index, value, where=work.where) for index, value in pairs if known(index) is None), *work.body]


def _by_rank(work: Work, rank: Scalar) -> Scalar:
    """The last index of the job that is `rank` from the dearest."""
    return work.counts[-1] - 1 - rank if work.costs == "rising" else rank


def _digits(number: Scalar, counts: Sequence[int]) -> list[Scalar]:
    return [number // max(math.prod(counts[axis + 1 :]), 1) % max(count, 1) for axis, count in enumerate(counts)]
