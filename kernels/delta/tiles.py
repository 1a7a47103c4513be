"""Tile sizes, dtypes and when to split time: all that the delta rule's kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ..segments import UNIT, Timeline, timeline_for
from ..sizes import power_of_two_from

_SHORTEST_SEGMENT = 256
_SHORTEST_SPLIT = 2048  # below this length, two more launches cost more than they save
_FEWEST_PARTS = 4  # a segment's summary costs more than its sweep, so fewer gain nothing


class Tiles(NamedTuple):
    width: int  # of the slice of the key or value dim that is taken at once
    warps: int
    stages: int = 1
    occupancy: int = 1


class KeyGradientTiles(NamedTuple):
    key_width: int
    value_width: int
    warps: int
    stages: int = 1


class Schedule(NamedTuple):
    parts: int  # the most segments into which time is split
    widest: int  # of a sweep's slice of the value dim


def padded(dim: int) -> int:
    return 32 if dim <= 32 else round_up(dim, 64)


def bounded_dtype(target: tk.Target) -> DType:
    """For operands that need precision more than range."""
    return target.operand_dtype(dtypes.float16)


def chunk_size(target: tk.Target, key_dim: int) -> int:
    """A sweep holds up to three tiles of keys, four square ones, and slices of the values and the output."""
    return next((size for size in (64, 32) if size * (6 * padded(key_dim) + 8 * size + 640) <= target.shared_bytes), 16)


def schedule_for(target: tk.Target, sequences: int, heads: int, length: int, value_dim: int, packed: bool) -> Schedule:
    widest = 128 if target.overlaps_products else 64
    room: int = target.multiprocessors // max(heads * ceildiv(value_dim, widest), 1)  # for this many sequences at once
    # Packed sequences may be of very uneven length, so one of them may be nearly all the work.
    room_needed = max(2 * sequences, _FEWEST_PARTS) if packed else _FEWEST_PARTS * sequences
    if length >= _SHORTEST_SPLIT and 0 < room_needed <= room and sequences:
        return Schedule(room if packed else room // sequences, widest)
    return Schedule(1, 64 if room >= 2 * sequences else widest)


def timeline_of(k: Tensor, cu_seqlens: Tensor | None, schedule: Schedule) -> Timeline[Tensor]:
    return timeline_for(cu_seqlens, k.shape[2], schedule.parts, shortest=_SHORTEST_SEGMENT, step=UNIT)


# The rest list their candidates from the fastest to the smallest, for `ker.choose`.


def prepare_tiles(target: tk.Target, chunk: int, key_dim: int, per_channel: bool) -> list[Tiles]:
    """It is a chain of small products, so its speed comes from several blocks on a multiprocessor."""
    widths = _widths(key_dim, 128 if target.overlaps_products else 64)
    most_blocks = 3 if target.overlaps_products and not per_channel else 2
    return [Tiles(width, chunk // 16, 1, blocks) for blocks in range(most_blocks, 0, -1) for width in widths[:2]]


def sweep_tiles(target: tk.Target, key_dim: int, value_dim: int, widest: int) -> list[Tiles]:
    """Each warp has 16 value dims of the state."""
    if padded(key_dim) > 128:  # a lone warpgroup may use more registers
        widest = 64
    depths = (2, 1) if target.loads_ahead else (1,)
    return [Tiles(width, width // 16, stages) for width in _widths(value_dim, widest) for stages in depths]


def carry_tiles(key_dim: int) -> list[Tiles]:
    size = padded(key_dim)
    depths = [depth for depth in (128, 64, 32, 16) if size % depth == 0 and depth * size <= 128 * 128]
    return [Tiles(depth, 8 if size >= 128 else 2) for depth in depths]


def key_gradient_tiles(target: tk.Target, chunk: int, key_dim: int) -> list[KeyGradientTiles]:
    widest = 128 if target.overlaps_products else 64
    depths = (3, 2, 1) if target.loads_ahead else (1,)
    return [
        KeyGradientTiles(key_width, value_width, chunk // 8, stages)
        for key_width in _widths(key_dim, widest)
        for value_width in (32, 16)
        for stages in depths
    ]


def _widths(dim: int, widest: int) -> list[int]:
    return [width for width in (128, 64, 32, 16) if width <= min(widest, power_of_two_from(padded(dim)))]
