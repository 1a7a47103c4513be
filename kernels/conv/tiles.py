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


def conv_tiles(target: tk.Target, length: Size | tk.Int, width: int, taps: int, *, backward: bool) -> Tiles:
    """A thread holds two numbers for each tap of each of its channels, and in backward four."""
    run = 8 if taps <= 4 else 4
    rows = 1 if is_one(length) else 8
    if backward:
        run //= 2
    if not target.is_gpu:
        return Tiles(run, 1, min(power_of_two_from(width), 256), 1)
    warps = min(power_of_two_from(ceildiv(width, run * target.lanes)), _MOST_WARPS)
    resident_warps = 12 if backward else 16  # of a multiprocessor, so that some load while the others compute
    return Tiles(run, warps, warps * target.lanes * run, rows, resident_warps // warps)
