"""Chooses matmul's tile sizes and its split-K, from a model of their cost."""

from __future__ import annotations

import functools
from typing import NamedTuple

from tinygrad.helpers import ceildiv, round_up

import tinytk as tk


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
_MOST_PARTS = 16

# Costs are in the time of one multiply-add on one multiprocessor.
_LOAD_COST = 32  # of bringing in one element of an operand
_LAUNCH_COST = 12_000_000  # of the kernel that adds parts
_PARTIAL_COST = 8  # of each element that it reads


def matmul_tiles(target: tk.Target, batches: int, rows: int, cols: int) -> list[Tiles]:
    """The fastest first, for `ker.choose`."""
    return sorted(_candidates(target), key=lambda tile: _cost_per_depth(target, tile, batches, rows, cols))


@functools.lru_cache(maxsize=1024)
def depth_parts(target: tk.Target, batches: int, rows: int, cols: int, depth: int) -> int:
    """Into how many parts to cut the sum, so that a small result fills the GPU."""

    def cost(parts: int) -> int:
        tile = matmul_tiles(target, batches * parts, rows, cols)[0]
        share = round_up(ceildiv(depth, parts), tile.depth)
        multiplying = share * _cost_per_depth(target, tile, batches * parts, rows, cols)
        adding = _LAUNCH_COST + _PARTIAL_COST * parts * batches * rows * cols if parts > 1 else 0
        return multiplying + adding

    return min(range(1, _MOST_PARTS + 1), key=cost) if target.overlaps_products else 1


def _candidates(target: tk.Target) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(128, 128, 64, 1, 1)]
    if target.overlaps_products:
        return _FOR_WARPGROUPS
    if target.loads_ahead:
        return [Tiles(128, 128, 32, 4, 3), Tiles(64, 64, 32, 4, 3)]
    return [Tiles(128, 128, 32, 256 // target.lanes, 1), Tiles(64, 64, 32, 4, 1)]


def _cost_per_depth(target: tk.Target, tile: Tiles, batches: int, rows: int, cols: int) -> int:
    """Jobs run in waves, one on each multiprocessor, and a wave that is not full takes as long as the others."""
    jobs = batches * ceildiv(rows, tile.rows) * ceildiv(cols, tile.cols)
    waves: int = ceildiv(jobs, target.multiprocessors)
    return waves * (tile.rows * tile.cols + _LOAD_COST * (tile.rows + tile.cols))
