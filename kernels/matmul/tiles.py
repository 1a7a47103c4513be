"""Tile sizes for matmul."""
from __future__ import annotations

from typing import NamedTuple

import tinytk as tk


class Tiles(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int


_HOPPER = [Tiles(128, 256, 64, 8, 4), Tiles(128, 192, 64, 8, 4), Tiles(192, 96, 64, 12, 4), Tiles(128, 128, 64, 8, 6), Tiles(64, 64, 64, 4, 8)]
_LOAD_COST = 32  # of bringing in one row or column of a tile, in elements of the result


def matmul_tiles(target: tk.Target, batches: int, rows: int, cols: int) -> list[Tiles]:
    """From the fastest to the smallest, for `ker.choose`."""
    def cost(tile: Tiles) -> int:
        rounds = -(-batches * -(-rows // tile.rows) * -(-cols // tile.cols) // target.multiprocessors)
        return rounds * (tile.rows * tile.cols + _LOAD_COST * (tile.rows + tile.cols))

    if not target.is_gpu:
        return [Tiles(128, 128, 64, 1, 1)]
    if target.overlaps_products:
        return sorted(_HOPPER, key=cost)
    warps, stages = (4, 3) if target.name.startswith("sm") else (512 // target.lanes // 2, 1)
    return sorted([Tiles(128, 128, 32, warps, stages), Tiles(64, 64, 32, 4, stages)], key=cost)
