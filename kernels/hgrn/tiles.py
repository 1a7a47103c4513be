"""Tile sizes, and when to split time: all that HGRN's kernels know about hardware."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tinygrad.helpers import ceildiv

import tinytk as tk

from ..sizes import Size, largest, power_of_two_from, size_class

# Adjacent columns for each thread. Few, so that a thread holds many steps and little of the scan crosses threads.
RUN = 2
_TILE_ELEMENTS = 8192  # more would spill in backward
_FILLED = 0.6  # the share of the multiprocessors that can use all of the memory's bandwidth
_SHORTEST_SHARED = 4096  # steps; with fewer, a cluster has too few chunks to repay its exchanges


class Tiles(NamedTuple):
    steps: int
    cols: int
    warps: int = 8
    stages: int = 4
    cluster: int = 1


def hgrn_schedule(
    target: tk.Target, batch: int, length: Size, width: int, *, is_packed: bool = False
) -> tuple[Tiles, int]:
    """The tiles, and the most segments into which time is split."""

    def jobs(cols: int) -> int:
        return max(batch * ceildiv(width, cols), 1)

    is_long = not is_packed and isinstance(length, int) and length >= _SHORTEST_SHARED
    if is_long and (shared := _for_clusters(target, width, jobs)):
        return shared, 1

    cols = min(max(power_of_two_from(width), 16), 64)
    if target.overlaps_products:
        blocks = target.multiprocessors
        # Splitting time reads the inputs twice, so narrower columns come first.
        filling = [size for size in (128, 64, 32, 16) if size < 2 * width and jobs(size) >= _FILLED * blocks]
        cols = max(filling, default=min(cols, 32))
        most_steps = min(_TILE_ELEMENTS // cols, 256)
        warps, stages = (4, 4) if cols == 16 else (8, 2)
    else:
        blocks = 4 * target.multiprocessors if target.is_gpu else 1
        most_steps = 64
        warps, stages = 8, 4
    if not isinstance(length, int):  # it may turn out short, and a tile takes as long however little it holds
        most_steps = min(most_steps, 128)
    steps = size_class(largest(length), (16, 64, most_steps))
    return Tiles(steps, cols, warps, stages), max(blocks // jobs(cols), 1) if largest(length) > steps else 1


def backward_tiles(tile: Tiles) -> Tiles:
    return tile._replace(steps=min(tile.steps, _TILE_ELEMENTS // tile.cols))


def _for_clusters(target: tk.Target, width: int, jobs: Callable[[int], int]) -> Tiles | None:
    """The widest columns that fill the GPU with a cluster for each, all running at once; None if those need none."""

    def largest_cluster(cols: int) -> int:
        sizes = range(2, target.cluster_blocks + 1)
        return max((size for size in sizes if jobs(cols) <= target.clusters(size)), default=1)

    least = _FILLED * target.multiprocessors
    cols = next((cols for cols in (64, 32) if cols <= width and jobs(cols) * largest_cluster(cols) >= least), None)
    if cols is None or (cluster := largest_cluster(cols)) == 1:
        return None
    # A chunk's scan and exchange take as long whatever its size, which counts most where few blocks run.
    steps = 192 if cols == 64 and cluster >= 4 else _TILE_ELEMENTS // cols
    return Tiles(steps, cols, stages=3, cluster=cluster)
