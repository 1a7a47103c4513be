"""Chooses matmul's tile sizes and its split-K, from a model of their cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from tinygrad.helpers import ceildiv

import tinytk as tk

from ..families import is_rdna

Axis: TypeAlias = Literal["rows", "cols", "depth"]


class Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    cluster: int = 1
    along: Axis = "rows"  # what its blocks divide. They share the loads of an operand that lacks this axis

    def blocks_along(self, axis: Axis) -> int:
        return self.cluster if self.along == axis else 1


_FOR_WARPGROUPS = [
    Tiles(128, 256, 64, 8, 4),
    Tiles(128, 256, 64, 8, 4, cluster=2),
    Tiles(256, 128, 64, 8, 4),
    Tiles(192, 192, 64, 12, 3),
    Tiles(128, 224, 64, 8, 4, cluster=2),
    Tiles(192, 160, 64, 12, 4),
    Tiles(128, 192, 64, 8, 4),
    Tiles(128, 192, 64, 8, 4, cluster=2),
    Tiles(192, 128, 64, 12, 4),
    Tiles(192, 128, 64, 12, 4, cluster=2, along="cols"),
    Tiles(128, 160, 64, 8, 5),
    Tiles(128, 160, 64, 8, 5, cluster=2),
    Tiles(128, 128, 64, 8, 6),
    Tiles(128, 96, 64, 8, 6),
    Tiles(128, 96, 64, 8, 6, cluster=2),
    Tiles(64, 192, 64, 4, 6),
    Tiles(128, 64, 64, 8, 6, cluster=2, along="depth"),
    Tiles(64, 128, 64, 4, 8),
    Tiles(64, 96, 128, 4, 5),
    Tiles(64, 64, 128, 4, 6, cluster=2, along="depth"),
    Tiles(64, 64, 128, 4, 6),
    Tiles(64, 32, 128, 4, 8, cluster=2, along="depth"),
    Tiles(64, 32, 128, 4, 8),
]
_FOR_RDNA = [Tiles(256, 128, 64, 8, 1), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
_FOR_CDNA = [Tiles(256, 128, 32, 4, 2), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
# For up to 16 rows. Narrow tiles fill the GPU without split-K, and deep ones keep enough bytes in flight.
_FOR_FEW_ROWS = [Tiles(16, 64, 128, 4, 8), Tiles(16, 32, 256, 2, 6), Tiles(16, 32, 128, 2, 3)]
_FOR_FEW_ROWS_ON_AMD = [Tiles(16, 64, 128, 4, 2), Tiles(16, 32, 128, 2, 2)]
_LEAST_THIN_COLS, _WIDE = 1024, 8192
_MOST_PARTS = 16
_LARGE_TILE = 128 * 256  # elements
_KERNELS = 5  # for one weight's forward, and as many for its two gradients, since each takes time to compile
_SAMPLED_TOKENS = [round(2 ** (third / 3)) for third in range(18, 45)]
_STERNNESS = 8  # the power of each sample's slowdown, so that one large loss outweighs several small ones
_WEIGHT = 0.5  # the power of each sample's time, so that a loss counts for more in a long product
_USEFUL = 1.03  # a kernel is considered if it comes this near the best for some sample

# Costs are in nanoseconds, on one multiprocessor. They were fitted to 630 products on an H200.
_LAUNCH_COST = 4070
_MULTIPLY_COST = 0.00028  # of one multiply-add
_LOAD_COST = 0.0105  # of bringing an element of an operand into a block, while all blocks load
_REQUEST_COST, _OFF_SECTOR_COST = 0.0066, 0.022  # of asking L2 for it, which a cluster does once for all its blocks
_LATENCY = 960  # of a load, which a pipeline spreads over the stages that it is not reading
_STORE_COST, _EXCHANGE_COST = 0.058, 0.18  # of an element of the result
_MEMORY_COST = 0.00051  # of an element that the whole GPU moves to or from its memory
_CLUSTER_COST = 300
_SUM_COST, _PARTIAL_COST = 2150, 0.001  # of the kernel that adds parts, and of each element that it reads
_PANEL = 64  # columns. A row-major b whose tile is no multiple of this takes twice the requests


class Problem(NamedTuple):
    batches: int
    rows: int
    cols: int
    depth: int
    is_off_sectors: bool = False  # whether an operand's rows are, which slows TMA
    is_row_major: bool = False  # whether b is


class Schedule(NamedTuple):
    tile: Tiles
    parts: int  # into which the sum is cut, so that a small result fills the GPU


def fallbacks(target: tk.Target, tile: Tiles) -> list[Tiles]:
    """For `ker.choose`: `tile`, and then those that are no larger."""
    thin = _thin_candidates(target)
    candidates = [*thin, _candidates(target)[-1]] if tile in thin else _candidates(target)
    smaller = candidates[candidates.index(tile) + 1 :]
    return [tile, *(each for each in smaller if each.cluster == 1)]


@functools.lru_cache(maxsize=1024)
def schedule_for(target: tk.Target, problem: Problem, tokens: Axis, is_gradient: bool) -> Schedule:
    """`tokens` is the axis whose size differs from call to call. Few rows are too rare in training for a kernel."""
    if not is_gradient and (thin := _for_few_rows(target, problem)) is not None:
        return thin
    most = _kernels_of_gradient(target, problem, tokens) if is_gradient else _KERNELS
    kernels = _shortlist(target, _with(problem, tokens, 0), tokens, most)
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


def cost(target: tk.Target, problem: Problem, schedule: Schedule) -> float:
    """Jobs run in waves, one on each multiprocessor, and a wave that is not full takes as long as the others."""
    tile, parts = schedule
    batches, rows, cols, depth, *_ = problem
    tall, wide, deep = map(tile.blocks_along, get_args(Axis))
    jobs = batches * parts * ceildiv(rows, tile.rows * tall) * ceildiv(cols, tile.cols * wide)
    waves = max(ceildiv(jobs, target.clusters(tile.cluster)), 1)
    steps = max(ceildiv(depth, tile.depth * parts * deep), 1)
    busy = jobs * tile.cluster / (waves * target.multiprocessors)

    area, results = tile.rows * tile.cols, batches * rows * cols
    width = 2 if parts > 1 else 1  # of an element of the result, since parts are float32
    storing = area * (_STORE_COST * width / deep + _EXCHANGE_COST * (deep > 1))
    job = steps * _step_cost(target, problem, tile, busy) + storing
    moving = _MEMORY_COST * (batches * (rows + cols) * depth + results * parts * width)
    adding = _SUM_COST + _PARTIAL_COST * parts * results if parts > 1 else 0
    return _LAUNCH_COST + _overlapped(waves * job, moving) + adding + _CLUSTER_COST * (tile.cluster > 1)


def _step_cost(target: tk.Target, problem: Problem, tile: Tiles, busy: float) -> float:
    """`busy` is the share of the multiprocessors that have a job."""
    rows, cols = tile.rows, tile.cols * (2 if problem.is_row_major and tile.cols % _PANEL else 1)
    requests = rows / tile.blocks_along("cols") + cols / tile.blocks_along("rows")
    loading = _LOAD_COST * (rows + cols) + (_OFF_SECTOR_COST if problem.is_off_sectors else _REQUEST_COST) * requests
    multiplying = _MULTIPLY_COST * tile.rows * tile.cols
    waiting = _LATENCY / (tile.stages - 1) if target.overlaps_products else 0  # elsewhere, other blocks run meanwhile
    return _overlapped(tile.depth * multiplying, tile.depth * loading * busy, waiting)


def _overlapped(*times: float) -> float:
    """The longest, and more where others come near it."""
    return float(sum(time**4 for time in times) ** 0.25)


def _kernels_of_gradient(target: tk.Target, problem: Problem, tokens: Axis) -> int:
    """The weight's own has one shape for any number of tokens. So one kernel will do, unless long sums must be cut."""
    weight_size = math.prod(getattr(problem, axis) for axis in get_args(Axis) if axis != tokens)
    of_weight = 1 if weight_size >= target.multiprocessors * _LARGE_TILE else 2
    return of_weight if tokens == "depth" else _KERNELS - of_weight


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
def _shortlist(target: tk.Target, problem: Problem, tokens: Axis, most: int) -> tuple[tuple[Tiles, bool], ...]:
    """The few kernels, each a tile and whether the sum is cut, that between them serve any number of tokens best."""
    splittable = [tile for tile in _candidates(target) if tile.cluster == 1 and tile.cols % _PANEL == 0]
    kernels = [(tile, False) for tile in _candidates(target)]
    kernels += [(tile, True) for tile in splittable if target.overlaps_products]
    samples = [_with(problem, tokens, count) for count in _SAMPLED_TOKENS]
    times = np.array([[cost(target, x, _best_for(target, x, *kernel)) for x in samples] for kernel in kernels])
    least = times.min(axis=0)
    excess = (times / least) ** _STERNNESS * least**_WEIGHT
    useful = np.flatnonzero((times < _USEFUL * least).any(axis=1))
    choices = np.array(list(itertools.combinations(useful, min(len(useful), most))))
    return tuple(kernels[index] for index in choices[excess[choices].min(axis=1).sum(axis=1).argmin()])


def _with(problem: Problem, tokens: Axis, count: int) -> Problem:
    sizes: dict[str, Any] = {tokens: count}
    return problem._replace(**sizes)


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
