"""Deals a kernel's jobs out to its blocks."""
from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..trace import backend
from .flow import author_branch, author_loop
from .scalar import Scalar, assume, where

_GOOD_BALANCE = 0.93


def jobs(counts: Sequence[int], costs: str | None, persistent: bool) -> Iterator[list[Scalar]]:
    """Visits this block's jobs, as an index along each axis."""
    back, total = backend(), math.prod(counts)
    grid = back.start_grid(total, persistent)
    if costs is None or total == 0 or grid == 1:
        for turn in author_loop((total + (grid - 1) - back.block_index) // grid if total != grid else 1):
            yield _digits(assume(turn * grid + back.block_index, 0, max(total - 1, 0)), counts)
        return
    *outer, last = counts
    pairs = math.prod(outer) * -(-last // 2)
    order = _in_pairs if total / 2 / (-(-pairs // grid) * grid) >= _GOOD_BALANCE and total > grid else _dearest_first
    for indices, rank in order(outer, last, grid):
        yield [*indices, last - 1 - rank if costs == "rising" else rank]


def _in_pairs(outer: Sequence[int], last: int, grid: int) -> Iterator[tuple[list[Scalar], Scalar]]:
    """A dear job with a cheap one. All pairs cost alike, so they can run in the axes' order, which keeps their data in the cache."""
    half = -(-last // 2)
    pairs, block = math.prod(outer) * half, backend().block_index
    for turn in author_loop((pairs + (grid - 1) - block) // grid * 2):
        *indices, rank = _digits(assume(turn // 2 * grid + block, 0, pairs - 1), [*outer, half])
        with author_branch((turn % 2 == 0) | (rank < last // 2)):
            yield indices, where(turn % 2 == 0, rank, last - 1 - rank)


def _dearest_first(outer: Sequence[int], last: int, grid: int) -> Iterator[tuple[list[Scalar], Scalar]]:
    """Dealt back and forth, so that the block with one round's dearest job gets the next round's cheapest."""
    total, block = math.prod(outer) * last, backend().block_index
    for turn in author_loop(-(-total // grid)):
        job = turn * grid + where(turn % 2 == 0, block, grid - 1 - block)
        with author_branch(job < total):
            rank, *indices = _digits(assume(job, 0, total - 1), [last, *outer])
            yield indices, rank


def _digits(number: Scalar, counts: Sequence[int]) -> list[Scalar]:
    return [number // max(math.prod(counts[axis + 1:]), 1) % max(count, 1) for axis, count in enumerate(counts)]
