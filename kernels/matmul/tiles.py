"""Chooses matmul's tile sizes and its split-K, from a model of their cost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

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


_FOR_WARPGROUPS = [
    Tiles(128, 256, 64, 8, 4),
    Tiles(128, 256, 64, 8, 4, cluster=2),
    Tiles(192, 192, 64, 12, 3),
    Tiles(128, 224, 64, 8, 4, cluster=2),
    Tiles(128, 192, 64, 8, 4),
    Tiles(128, 192, 64, 8, 4, cluster=2),
    Tiles(192, 128, 64, 12, 4),
    Tiles(192, 128, 64, 12, 4, cluster=2, along="cols"),
    Tiles(128, 160, 64, 8, 5),
    Tiles(128, 128, 64, 8, 6),
    Tiles(64, 128, 64, 4, 8),
    Tiles(64, 96, 64, 4, 8),
    Tiles(64, 64, 128, 4, 6, cluster=2, along="depth"),
    Tiles(64, 64, 128, 4, 6),
    Tiles(64, 32, 128, 4, 8),
]
_FOR_RDNA = [Tiles(256, 128, 64, 8, 1), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
_FOR_CDNA = [Tiles(256, 128, 32, 4, 2), Tiles(128, 128, 32, 4, 2), Tiles(64, 64, 32, 4, 2)]
# For up to 16 rows. Narrow tiles fill the GPU without split-K, and deep ones keep enough bytes in flight.
_FOR_FEW_ROWS = [Tiles(16, 64, 128, 4, 8), Tiles(16, 32, 256, 2, 6), Tiles(16, 32, 128, 2, 3)]
_FOR_FEW_ROWS_ON_AMD = [Tiles(16, 64, 128, 4, 2), Tiles(16, 32, 128, 2, 2)]
_LEAST_THIN_COLS, _WIDE = 1024, 8192
_MOST_PARTS = 16
# For one weight, since each takes time to compile. Its own gradient has the same shape for any number of tokens.
_KERNELS, _KERNELS_OF_INPUT_GRADIENT, _KERNELS_OF_WEIGHT_GRADIENT = 5, 3, 2
_SAMPLED_TOKENS = [round(2 ** (third / 3)) for third in range(18, 45)]
_STERNNESS = 8  # the power of each sample's slowdown, so that one large loss outweighs several small ones
_USEFUL = 1.03  # a kernel is considered if it comes this near the best for some sample

# Costs are in the time of one multiply-add on one multiprocessor. They were fitted to 80 products on an H200.
_LOAD_COST = 32  # of bringing an element of an operand into a block
_REQUEST_COST, _OFF_SECTOR_COST = 2, 64  # of asking L2 for it, which a cluster does once for all its blocks
_STEP_COST = 120_000
_LEAST_LOAD_COST = 109  # L2 gives a multiprocessor about 85 GB/s, which limits small tiles
_STORE_COST = 192  # of an element of the result
_CLUSTER_COST, _EXCHANGE_COST = 1_000_000, 2_000_000
_LAUNCH_COST = 8_000_000  # of the kernel that adds parts
_PARTIAL_COST = 12  # of each element that it reads


class Problem(NamedTuple):
    batches: int
    rows: int
    cols: int
    depth: int
    is_off_sectors: bool = False  # whether an operand's rows are, which slows TMA


class Schedule(NamedTuple):
    tile: Tiles
    parts: int  # into which the sum is cut, so that a small result fills the GPU


def fallbacks(target: tk.Target, tile: Tiles) -> list[Tiles]:
    """For `ker.choose`: `tile`, and then the smaller ones."""
    thin = _thin_candidates(target)
    candidates = [*thin, _candidates(target)[-1]] if tile in thin else _candidates(target)
    smaller = candidates[candidates.index(tile) + 1 :]
    return [tile, *(each for each in smaller if each.cluster == 1)]


@functools.lru_cache(maxsize=1024)
def schedule_for(target: tk.Target, problem: Problem, tokens: Axis, is_gradient: bool) -> Schedule:
    """`tokens` is the axis whose size differs from call to call. Few rows are too rare in training for a kernel."""
    if not is_gradient and (thin := _for_few_rows(target, problem)) is not None:
        return thin
    of_gradient = _KERNELS_OF_WEIGHT_GRADIENT if tokens == "depth" else _KERNELS_OF_INPUT_GRADIENT
    kernels = _shortlist(target, _with(problem, tokens, 0), tokens, of_gradient if is_gradient else _KERNELS)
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
    """Jobs run in waves, one on each multiprocessor, and a wave that is not full takes as long as the others."""
    tile, parts = schedule
    tall, wide, deep = (tile.cluster if tile.along == axis else 1 for axis in ("rows", "cols", "depth"))
    tiles = problem.batches * ceildiv(problem.rows, tile.rows * tall) * ceildiv(problem.cols, tile.cols * wide)
    waves = ceildiv(tiles * parts, target.clusters(tile.cluster))
    steps = max(ceildiv(problem.depth, tile.depth * parts * deep), 1)

    area = tile.rows * tile.cols
    requests = (_OFF_SECTOR_COST if problem.is_off_sectors else _REQUEST_COST) * (tile.rows // wide + tile.cols // tall)
    step = tile.depth * (area + _LOAD_COST * (tile.rows + tile.cols) + requests) + _STEP_COST
    step = max(step, _LEAST_LOAD_COST * tile.depth * (tile.rows + tile.cols))
    job = steps * step + _STORE_COST * area + _EXCHANGE_COST * (deep > 1)
    adding = _LAUNCH_COST + _PARTIAL_COST * parts * problem.batches * problem.rows * problem.cols if parts > 1 else 0
    return int(waves * job + adding + _CLUSTER_COST * (tile.cluster > 1))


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
    kernels = list(itertools.product(_candidates(target), (False, True) if target.overlaps_products else (False,)))
    samples = [_with(problem, tokens, count) for count in _SAMPLED_TOKENS]
    costs = np.array([[cost(target, x, _best_for(target, x, *kernel)) for x in samples] for kernel in kernels], float)
    times = costs + _LAUNCH_COST
    excess = (times / times.min(axis=0)) ** _STERNNESS
    useful = np.flatnonzero((times < _USEFUL * times.min(axis=0)).any(axis=1))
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
