"""Tile sizes, and when to split time: all that HGRN's kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.helpers import ceildiv

import tinytk as tk

from ..sizes import Size, largest, power_of_two_from, size_class

# Adjacent columns for each thread. Few, so that a thread holds many steps and little of the scan crosses threads.
RUN = 2


class Tiles(NamedTuple):
    steps: int
    cols: int
    warps: int = 8
    stages: int = 4


def hgrn_schedule(target: tk.Target, batch: int, length: Size, width: int) -> tuple[Tiles, int]:
    """The tiles, and the most segments into which time is split."""

    def jobs(cols: int) -> int:
        return max(batch * ceildiv(width, cols), 1)

    cols = min(max(power_of_two_from(width), 16), 64)
    if target.overlaps_products:
        blocks = target.multiprocessors
        # Splitting time reads the inputs twice, so narrower columns come first.
        filling = [size for size in (128, 64, 32, 16) if size < 2 * width and jobs(size) >= 0.6 * blocks]
        cols = max(filling, default=min(cols, 32))
        most_steps = min(8192 // cols, 256)
        warps, stages = (4, 4) if cols == 16 else (8, 2)
    else:
        blocks = 4 * target.multiprocessors if target.is_gpu else 1
        most_steps = 64
        warps, stages = 8, 4
    if not isinstance(length, int):  # it may turn out short, and a tile takes as long however little it holds
        most_steps = min(most_steps, 128)
    steps = size_class(largest(length), (16, 64, most_steps))
    return Tiles(steps, cols, warps, stages), max(blocks // jobs(cols), 1) if largest(length) > steps else 1
