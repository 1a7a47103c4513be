"""Sizes and dtypes: all that the PaTH kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import round_up

import tinytk as tk

from ..attention.tiles import PAIRED, Tiles
from ..sizes import power_of_two_from

_SHORTEST_SPLIT = 256  # of the cache, in keys


class Launch(NamedTuple):
    """A block's warps, the blocks that share a multiprocessor, and the steps whose operands shared memory holds."""

    warps: int
    occupancy: int = 1
    stages: int = 1


def padded_dim(dim: int) -> int:
    """The key dim of every intermediate."""
    return max(power_of_two_from(dim), 32)


def padded_value_dim(dim: int) -> int:
    """The value dim of every intermediate."""
    return round_up(dim, 32)


def block_size(target: tk.Target, dim: int) -> int:
    """The tokens of one triangular solve. Its gradient holds about ten tiles of that many rows in shared memory."""
    return next((size for size in (64, 32) if 12 * size * (dim + size) <= target.shared_bytes), 16)


def reflection_dtype(target: tk.Target) -> DType:
    """Reflections keep a vector's length, so they need precision more than range."""
    return target.operand_dtype(dtypes.float16)


def _sharing(target: tk.Target, warps: int, *, occupancy: int, stages: int = 1) -> list[Launch]:
    """These kernels are chains of small products, so their speed comes from several blocks on a multiprocessor."""
    most = occupancy if target.overlaps_products else min(occupancy, 2)
    return [Launch(warps, blocks, depth) for blocks in range(most, 0, -1) for depth in range(stages, 0, -1)]


def solve_launches(target: tk.Target, block: int, dim: int) -> list[Launch]:
    return _sharing(target, block // 16, occupancy=3 if dim <= 64 else 2)


def solve_backward_launches(target: tk.Target, block: int, dim: int) -> list[Launch]:
    widest = 64 if target.overlaps_products else 32  # without wgmma, operands take registers too
    if dim > widest:
        return [Launch(block // 8), Launch(block // 16)]
    return _sharing(target, block // 16, occupancy=2)


def row_launches(target: tk.Target, block: int, dim: int) -> list[Launch]:
    """For kernels that hold a block's rows."""
    return _sharing(target, block // 16, occupancy=3 if dim <= 64 else 2, stages=2)


def near_backward_launches(target: tk.Target, block: int, dim: int) -> list[Launch]:
    if dim > 64:
        return _sharing(target, block // 8, occupancy=1, stages=2)
    return _sharing(target, block // 16, occupancy=2, stages=2)


def square_launches(target: tk.Target, dim: int, stages: int = 3) -> list[Launch]:
    """For kernels that hold a dim x dim matrix."""
    return _sharing(target, dim // 16, occupancy=3 if dim <= 64 else 1, stages=stages)


def descend_launches(target: tk.Target, dim: int) -> list[tuple[Launch, int]]:
    """Each with how many rows of a node's product are loaded at a time."""
    return [(launch, depth) for launch in square_launches(target, dim, stages=1) for depth in (dim, 32, 16)]


def far_tiles(target: tk.Target, block: int, dim: int) -> list[Tiles]:
    """From the fastest to the smallest. Rows and columns divide two blocks."""
    if not target.is_gpu:
        return [Tiles(block, block, 1, 1)]
    fast = [Tiles(128, 128, 8, 2, held, skewed=True) for held in (2, 1)] if target.overlaps_products else []
    if target.overlaps_products and dim <= 64:
        fast.insert(0, PAIRED)
    return _within(block, [*fast, Tiles(64, 64, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 32, 2, 1), Tiles(32, 16, 2, 1)])


def far_key_tiles(target: tk.Target, block: int, dim: int, *, gated: bool) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(block, block, 1, 1)]
    rows = 128 if dim <= 64 and target.overlaps_products and not gated else 64
    small = [Tiles(32, 128, 8, 1), Tiles(32, 64, 8, 1), Tiles(32, 32, 4, 1), Tiles(16, 16, 4, 1)]
    return _within(block, [Tiles(rows, 128, 8, 2, skewed=target.overlaps_products and dim <= 64), *small])


def far_query_tiles(target: tk.Target, block: int) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(block, block, 1, 1)]
    return _within(block, [Tiles(128, 64, 8, 2), Tiles(64, 32, 4, 1), Tiles(32, 32, 2, 1), Tiles(32, 16, 2, 1)])


def cache_splits(target: tk.Target, jobs: int, capacity: int) -> int:
    """Into how many parts the cached keys are split, so that few queries still fill the chip."""
    wanted = 2 * target.multiprocessors // max(jobs, 1)
    return max(min(wanted, capacity // _SHORTEST_SPLIT), 1)


def _within(block: int, candidates: list[Tiles]) -> list[Tiles]:
    return [tile for tile in candidates if max(tile.rows, tile.cols) <= 2 * block]
