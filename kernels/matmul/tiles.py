"""Tile sizes for matmul."""

from __future__ import annotations

import functools
from typing import NamedTuple

import tinytk as tk


class Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


_HOPPER = [
    Tiles(128, 256, 64, 8, 4),
    Tiles(192, 192, 64, 12, 3),
    Tiles(128, 192, 64, 8, 4),
    Tiles(192, 96, 64, 12, 4),
    Tiles(128, 128, 64, 8, 6),
    Tiles(64, 64, 64, 4, 8),
]
# Costs are in the time of one multiply-add on one multiprocessor.
_LOAD_COST = 32  # of bringing in one element of an operand
_LAUNCH_COST, _PARTIAL_COST = 12_000_000, 8  # of the kernel that adds parts, and of each element that it reads
_MOST_PARTS = 16


def _step_cost(target: tk.Target, tile: Tiles, batches: int, rows: int, cols: int) -> int:
    rounds = -(-batches * -(-rows // tile.rows) * -(-cols // tile.cols) // target.multiprocessors)
    return rounds * (tile.rows * tile.cols + _LOAD_COST * (tile.rows + tile.cols))


@functools.lru_cache(maxsize=1024)
def depth_parts(target: tk.Target, batches: int, rows: int, cols: int, depth: int) -> int:
    """Into how many parts to cut the sum, so that a small result fills the GPU."""

    def cost(parts: int) -> int:
        tile = matmul_tiles(target, batches * parts, rows, cols)[0]
        adding = _LAUNCH_COST + _PARTIAL_COST * parts * batches * rows * cols if parts > 1 else 0
        return (
            _step_cost(target, tile, batches * parts, rows, cols) * -(-depth // (parts * tile.depth)) * tile.depth
            + adding
        )

    return min(range(1, _MOST_PARTS + 1), key=cost) if target.overlaps_products else 1


def matmul_tiles(target: tk.Target, batches: int, rows: int, cols: int) -> list[Tiles]:
    """From the fastest to the smallest, for `ker.choose`."""

    def cost(tile: Tiles) -> int:
        return _step_cost(target, tile, batches, rows, cols)

    if not target.is_gpu:
        return [Tiles(128, 128, 64, 1, 1)]
    if target.overlaps_products:
        return sorted(_HOPPER, key=cost)
    warps, stages = (4, 3) if target.name.startswith("sm") else (512 // target.lanes // 2, 1)
    return sorted([Tiles(128, 128, 32, warps, stages), Tiles(64, 64, 32, 4, stages)], key=cost)
