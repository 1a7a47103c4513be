"""Tile sizes: all that the convolution's kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.helpers import ceildiv

import tinytk as tk

from ..sizes import Size, is_one, power_of_two_from

FORWARD_STEPS = 64  # tokens in a job
BACKWARD_STEPS = 128  # more, since each job leaves its own sums for the weight's gradient
_MOST_WARPS = 4


class Tiles(NamedTuple):
    run: int  # adjacent channels for each thread
    warps: int
    cols: int  # channels in a job
    rows: int  # tokens whose loads are in flight together
    occupancy: int = 1
    stages: int = 0  # of a pipeline; with none, tokens load straight into registers


def forward_tiles(target: tk.Target, length: Size | tk.Int, width: int, taps: int) -> Tiles:
    """A thread holds two numbers for each tap of each of its channels."""
    return _direct(target, length, width, resident_warps=24 if taps <= 4 else 16)


def backward_tiles(target: tk.Target, length: Size | tk.Int, width: int, taps: int) -> list[Tiles]:
    """A thread holds four, and has too much arithmetic to keep enough loads in flight itself."""
    direct = _direct(target, length, width, resident_warps=12, run=4 if taps <= 4 else 2)
    if not target.overlaps_products or is_one(length) or direct.warps < _MOST_WARPS:
        return [direct]
    return [direct._replace(occupancy=2, stages=stages) for stages in (4, 2)] + [direct]


def _direct(target: tk.Target, length: Size | tk.Int, width: int, resident_warps: int, run: int = 4) -> Tiles:
    """`resident_warps` are on a multiprocessor at once, so that some load while the others compute."""
    if not target.is_gpu:
        return Tiles(run, 1, min(power_of_two_from(width), 256), 1)
    warps = min(power_of_two_from(ceildiv(width, run * target.lanes)), _MOST_WARPS)
    return Tiles(run, warps, warps * target.lanes * run, 1 if is_one(length) else 8, resident_warps // warps)
