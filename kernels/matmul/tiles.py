"""Chooses matmul's tile sizes and its split-K, from a model of their cost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ..families import is_rdna


class Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


_FOR_WARPGROUPS = [
    Tiles(128, 256, 64, 8, 4),
    Tiles(192, 192, 64, 12, 3),
    Tiles(128, 192, 64, 8, 4),
    Tiles(192, 96, 64, 12, 4),
    Tiles(128, 128, 64, 8, 6),
    Tiles(64, 64, 64, 4, 8),
]
_FOR_RDNA = [Tiles(256, 128, 64, 8, 1), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
_FOR_CDNA = [Tiles(256, 128, 32, 4, 2), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
# For up to 16 rows. Narrow tiles fill the GPU without split-K, and deep ones keep enough bytes in flight.
_FOR_FEW_ROWS = [Tiles(16, 64, 128, 4, 8), Tiles(16, 32, 256, 2, 6), Tiles(16, 32, 128, 2, 3)]
_FOR_FEW_ROWS_ON_AMD = [Tiles(16, 64, 128, 4, 2), Tiles(16, 32, 128, 2, 2)]
_LEAST_THIN_COLS, _WIDE = 1024, 8192
_MOST_PARTS = 16
_KERNELS = 3  # for one weight, since each takes time to compile
_SAMPLED_TOKENS = [2**power for power in range(6, 15)]

# Costs are in the time of one multiply-add on one multiprocessor.
_LOAD_COST = 32  # of bringing in one element of an operand
_LAUNCH_COST = 12_000_000  # of the kernel that adds parts
_PARTIAL_COST = 8  # of each element that it reads


Axis: TypeAlias = Literal["rows", "cols", "depth"]


class Problem(NamedTuple):
    batches: int
    rows: int
    cols: int
    depth: int


class Schedule(NamedTuple):
    tile: Tiles
    parts: int  # into which the sum is cut, so that a small result fills the GPU


def fallbacks(target: tk.Target, tile: Tiles) -> list[Tiles]:
    """For `ker.choose`: `tile`, and then the smaller ones."""
    thin = _thin_candidates(target)
    candidates = [*thin, _candidates(target)[-1]] if tile in thin else _candidates(target)
    return candidates[candidates.index(tile) :]


@functools.lru_cache(maxsize=1024)
def schedule_for(target: tk.Target, problem: Problem, tokens: Axis, is_gradient: bool) -> Schedule:
    """`tokens` is the axis whose size differs from call to call. Few rows are too rare in training for a kernel."""
    if not is_gradient and (thin := _for_few_rows(target, problem)) is not None:
        return thin
    kernels = _shortlist(target, problem._replace(**{tokens: 0}), tokens)
    return min(
        (_best_for(target, problem, *kernel) for kernel in kernels), key=lambda each: cost(target, problem, each)
    )


def best_schedule(target: tk.Target, problem: Problem, counts: Sequence[int]) -> Schedule:
    """For a product whose sizes are all compiled in. `counts` are the numbers of parts that it may have."""
    if (thin := _for_few_rows(target, problem)) is not None:
        return thin
    schedules = itertools.starmap(Schedule, itertools.product(_candidates(target), counts))
    return min(schedules, key=lambda each: cost(target, problem, each))


def fp8_tiles(target: tk.Target, problem: Problem, *, in_blocks: bool, fast_sums: bool) -> list[Tiles]:
    """For `ker.choose`. If the scales come `in_blocks`, a tile must lie within one."""
    if not target.is_gpu:
        return [Tiles(128, 128, 64, 1, 1)]
    if target.overlaps_products:
        widest = [Tiles(128, 256, 128, 8, 4)] if fast_sums else []  # or else a step's sums need registers of their own
        large = [] if in_blocks else [*widest, Tiles(128, 192, 128, 8, 4)]
        tiles = [*large, Tiles(128, 128, 128, 8, 6), Tiles(64, 64, 128, 4, 8)]
    else:
        tiles = [Tiles(128, 128, 64, 8, 3 if target.loads_ahead else 1), Tiles(64, 64, 32, 4, 2)]
    best = min(tiles, key=lambda tile: cost(target, problem, Schedule(tile, 1)))
    return tiles[tiles.index(best) :]


def cost(target: tk.Target, problem: Problem, schedule: Schedule) -> int:
    (batches, rows, cols, depth), (tile, parts) = problem, schedule
    share = round_up(max(ceildiv(depth, parts), 1), tile.depth)
    adding = _LAUNCH_COST + _PARTIAL_COST * parts * batches * rows * cols if parts > 1 else 0
    return int(share * _cost_per_depth(target, tile, batches * parts, rows, cols) + adding)


def _for_few_rows(target: tk.Target, problem: Problem) -> Schedule | None:
    cols = problem.batches * problem.cols
    if not target.is_gpu or problem.rows > 16 or cols < _LEAST_THIN_COLS or problem.depth < 256:
        return None
    return Schedule(_thin_candidates(target)[cols < _WIDE], 1)


def _thin_candidates(target: tk.Target) -> list[Tiles]:
    return _FOR_FEW_ROWS if target.loads_ahead else _FOR_FEW_ROWS_ON_AMD


def _best_for(target: tk.Target, problem: Problem, tile: Tiles, is_split: bool) -> Schedule:
    counts = range(2, _MOST_PARTS + 1) if is_split else [1]
    return min((Schedule(tile, parts) for parts in counts), key=lambda each: cost(target, problem, each))


@functools.lru_cache(maxsize=1024)
def _shortlist(target: tk.Target, problem: Problem, tokens: Axis) -> tuple[tuple[Tiles, bool], ...]:
    """The few kernels, each a tile and whether the sum is cut, that between them serve any number of tokens best."""
    kernels = list(itertools.product(_candidates(target), (False, True) if target.overlaps_products else (False,)))
    samples = [problem._replace(**{tokens: count}) for count in _SAMPLED_TOKENS]
    costs = np.array([[cost(target, x, _best_for(target, x, *kernel)) for x in samples] for kernel in kernels], float)
    excess = np.log1p(costs)
    choices = np.array(list(itertools.combinations(range(len(kernels)), min(len(kernels), _KERNELS))))
    return tuple(kernels[index] for index in choices[excess[choices].min(axis=1).sum(axis=1).argmin()])


def _candidates(target: tk.Target) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(128, 128, 64, 1, 1)]
    if target.overlaps_products:
        return _FOR_WARPGROUPS
    if target.loads_ahead:
        return [Tiles(128, 128, 32, 4, 3), Tiles(64, 64, 32, 4, 3)]
    if is_rdna(target):
        return _FOR_RDNA
    return _FOR_CDNA if target.shared_bytes <= 64 * 1024 else [Tiles(256, 128, 64, 8, 2), *_FOR_CDNA[1:]]


def _cost_per_depth(target: tk.Target, tile: Tiles, batches: int, rows: int, cols: int) -> int:
    """Jobs run in waves, one on each multiprocessor, and a wave that is not full takes as long as the others."""
    jobs = batches * ceildiv(rows, tile.rows) * ceildiv(cols, tile.cols)
    waves: int = ceildiv(jobs, target.multiprocessors)
    return waves * (tile.rows * tile.cols + _LOAD_COST * (tile.rows + tile.cols))
