"""Tile sizes, and when to split time: all that the linear attention kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

import tinytk as tk

from ..checks import round_up

PERIOD = 64  # tokens between the states saved for the gate's gradient. Every chunk size divides it, and it divides every segment
SHORTEST_SEGMENT = 256
SHORTEST_SPLIT = 1024  # below this length, two more launches cost more than they save
MOST_STAGES = 2
_ROOMY = 160 * 1024  # bytes of shared memory
_STATE_PER_WARP = 2048  # elements: 64 registers of 32 lanes


class Tiles(NamedTuple):
    chunk: int  # tokens a step
    width: int  # of a job's slice of the state, along the dim that is not summed over
    warps: int
    stages: int = 1
    occupancy: int = 1


def padded(dim: int) -> int:
    return 32 if dim <= 32 else round_up(dim, 64)


def sweep_tiles(target: tk.Target, whole_dim: int, sliced_dim: int, reads: int, reduces: bool = False) -> list[Tiles]:
    """From the fastest to the smallest, for `ker.choose`. With two reads both dims are summed over, so neither is sliced.

    The stages are as many as fit beside everything else that is shared, which includes partial results if the kernel `reduces` tiles.
    """
    whole, sliced = padded(whole_dim), padded(sliced_dim)
    width = min(sliced, 128 if whole <= 128 and sliced % 128 == 0 else 64)
    if not target.is_gpu:
        return [Tiles(PERIOD, width, 1)]
    small = whole * width <= 2 * _STATE_PER_WARP
    warps, occupancy = (4, 2) if small and target.shared_bytes >= _ROOMY else (4 if small else 8, 1)
    stage_bytes = 2 * PERIOD * (whole + width + (0, whole, whole + width)[reads])
    state_bytes, score_bytes = 2 * whole * width, 0 if small else 4 * PERIOD * PERIOD * reads
    store_bytes = 4096 * warps * target.overlaps_products
    spare = (
        target.shared_bytes // occupancy
        - (state_bytes if reads else 0)
        - score_bytes
        - store_bytes
        - (8192 if reduces else 2048)
    )
    fastest = Tiles(
        PERIOD, width, warps, min(max(spare // stage_bytes, 1 + target.overlaps_products), MOST_STAGES), occupancy
    )
    narrower = [Tiles(32, min(width, 64), warps), Tiles(32, 32, 4), Tiles(16, 32, 4)]
    return [fastest, Tiles(PERIOD, width, warps), *([Tiles(32, width, warps)] if reads == 2 else narrower)]


def holds_whole_state(target: tk.Target, key_dim: int, value_dim: int) -> bool:
    """Whether one sweep can give both dk and dv."""
    return max(key_dim, value_dim) <= (
        128 if target.overlaps_products else 64
    )  # without wgmma, operands take registers too


def segment_size(
    target: tk.Target, sequences: int, heads: int, length: int, key_dim: int, value_dim: int, packed: bool
) -> int | None:
    """How many tokens a job takes, or None for a whole sequence. Splitting reads k and v twice, so it must at least double the jobs."""
    tile = sweep_tiles(target, key_dim, value_dim, 1)[0]
    room = (
        target.multiprocessors * tile.occupancy // max(heads * -(-value_dim // tile.width), 1)
    )  # sequences that run at once
    if length < SHORTEST_SPLIT or sequences == 0 or room < (sequences if packed else 2 * sequences) or room < 2:
        return None
    # Packed lengths are unknown, and each sequence may end in a short segment: smaller ones even that out.
    parts = 2 * room if packed else room // sequences
    return round_up(max(-(-length // parts), SHORTEST_SEGMENT), PERIOD)
