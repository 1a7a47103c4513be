"""Tile sizes, and when to split time: all that the linear attention kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor
from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ..families import is_rdna
from ..segments import Timeline, timeline_for

# Tokens between the states saved for the gate's gradient. Every chunk size divides it, and it divides every segment.
PERIOD = 64
SHORTEST_SEGMENT = 256
SHORTEST_SPLIT = 1024  # below this length, two more launches cost more than they save
_SHORTEST_HALVED = 4096  # the same, where over a third of the multiprocessors have a job already
MOST_STAGES = 2
WIDEST_FUSED = 256  # values; a backward sweep holds whole rows of the state
_ROOMY = 160 * 1024  # bytes of shared memory
_STATE_PER_WARP = 2048  # elements: 64 registers of 32 lanes


class Tiles(NamedTuple):
    chunk: int  # tokens a step
    width: int  # of a job's slice of the state, along the dim that is not summed over
    warps: int
    stages: int = 1
    occupancy: int = 1


class GateTiles(NamedTuple):
    width: int  # of a square block of the state
    stages: int


def padded(dim: int) -> int:
    return 32 if dim <= 32 else round_up(dim, 64)


def sweep_tiles(target: tk.Target, whole_dim: int, sliced_dim: int, reads: int, reduces: bool = False) -> list[Tiles]:
    """From the fastest to the smallest, for `ker.choose`. A kernel that `reduces` tiles also shares partial results."""
    whole, sliced = padded(whole_dim), padded(sliced_dim)
    width = min(sliced, 128 if whole <= 128 and sliced % 128 == 0 else 64)
    if not target.is_gpu:
        return [Tiles(PERIOD, width, 1)]
    is_cramped = reads == 2 and is_rdna(target)  # whose operands take more registers
    small = whole * width <= (1 if is_cramped else 2) * _STATE_PER_WARP
    warps = 4 if small else 8
    occupancy = 2 if small and target.shared_bytes >= _ROOMY else 1

    # The stages are as many as fit beside everything else that is shared.
    state_bytes = 2 * whole * width if reads else 0
    score_bytes = 0 if small else 4 * PERIOD * PERIOD * reads
    store_bytes = 4096 * warps if target.overlaps_products else 0
    other_bytes = 8192 if reduces else 2048
    spare_bytes = target.shared_bytes // occupancy - state_bytes - score_bytes - store_bytes - other_bytes
    reader_dims = {0: 0, 1: whole, 2: whole + width}[reads]
    stage_bytes = 2 * PERIOD * (whole + width + reader_dims)
    fewest_stages = 2 if target.overlaps_products else 1
    stages = min(max(spare_bytes // stage_bytes, fewest_stages), MOST_STAGES)

    full_chunks = [Tiles(PERIOD, width, warps, stages, occupancy), Tiles(PERIOD, width, warps)]
    if reads == 2:  # both dims are summed over, so neither can be sliced
        return [*full_chunks, Tiles(32, width, warps)]
    return [*full_chunks, Tiles(32, min(width, 64), warps), Tiles(32, 32, 4), Tiles(16, 32, 4)]


def gate_tiles(key_dim: int, value_dim: int) -> list[GateTiles]:
    """From the fastest to the smallest, for `ker.choose`."""
    narrow = [GateTiles(32, 2), GateTiles(32, 1), GateTiles(16, 1)]
    return [GateTiles(64, 2), *narrow] if max(key_dim, value_dim) > 32 else narrow


def holds_whole_state(target: tk.Target, key_dim: int, value_dim: int) -> bool:
    """Whether one sweep can give both dk and dv."""
    largest = 128 if target.overlaps_products else 64  # without wgmma, operands take registers too
    return max(key_dim, value_dim) <= largest


def time_parts(
    target: tk.Target, sequences: int, heads: int, length: int, key_dim: int, value_dim: int, packed: bool
) -> int:
    """The most segments into which time is split."""
    tile = sweep_tiles(target, key_dim, value_dim, reads=1)[0]
    jobs_per_sequence = max(heads * ceildiv(value_dim, tile.width), 1)
    room: int = target.multiprocessors * tile.occupancy // jobs_per_sequence  # for this many sequences at once
    # Splitting reads k and v twice, so it must at least double the jobs. Packed sequences may be of very uneven length.
    room_needed = max(sequences if packed else 2 * sequences, 2)
    if length < SHORTEST_SPLIT or sequences == 0 or room < room_needed:
        return 1
    if not packed and length < _SHORTEST_HALVED and room // tile.occupancy < 3 * sequences:
        return 1
    # Each packed sequence may end in a short segment: smaller ones even that out.
    return 2 * room if packed else room // sequences


def timeline_of(k: Tensor, cu_seqlens: Tensor | None, parts: int) -> Timeline[Tensor]:
    return timeline_for(cu_seqlens, k.shape[2], parts, shortest=SHORTEST_SEGMENT, step=PERIOD)
