"""Tile sizes: all that the attention kernels know about hardware. Lists run from the fastest to the smallest."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor
from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ..families import is_cdna, is_rdna
from ..sizes import Size, largest, power_of_two_from

COPIED_ROWS = 32  # of a tile, in the kernels that only move memory
WIDEST_USUAL_HEAD = 256  # a wider one has tiles and backward kernels of its own


class Tiles(NamedTuple):
    """A block of scores, the warps that compute it, and how many steps' operands shared memory holds."""

    rows: int  # queries
    cols: int  # keys
    warps: int
    stages: int
    held_stages: int = 1  # of the tiles that stay for a whole job
    skewed: bool = False  # whether the values, or in backward dq, run a step behind, which costs registers or memory
    lean: bool = False  # whether backward has one stage of `do`, which loads again during the last two products
    occupancy: int = 1


# Narrow heads wait on the softmax, which more warpgroups hide. Their taller tiles fill the GPU less evenly.
PAIRED = Tiles(64, 128, 4, 2, held_stages=2, skewed=True, occupancy=2)
_THREE_GROUPS = Tiles(192, 128, 12, 2, held_stages=2, skewed=True)
_FOUR_GROUPS = Tiles(256, 64, 16, 3, held_stages=2, skewed=True)
_STEP_COSTS = {PAIRED: 1.13, _THREE_GROUPS: 1.44, _FOUR_GROUPS: 1.07}  # microseconds on an H200
_JOB_COST = 1.15
# Where keeping the cache repays summing the parts, each of which takes a float32 dk and dv.
_FEW_HEADS, _JOBS_FOR_A_HEAD, _LEAST_DRIFTING_BLOCKS, _MOST_SPLITS = 5, 4, 8, 8
_SHORT_SWEEP = 512  # queries
_LONG_TRIANGLE = 2048  # queries. With fewer, a tall tile's steps on the diagonal cost more than it gains


def head_span(x: tk.Global | Tensor) -> tk.Span:
    """The head dim, padded to what products and shared tiles like."""
    return tk.Span(0, round_up(int(x.shape[-1]), 32))


def padded(window: tk.Global, dtype: DType) -> tk.Global:
    """A [tokens, dim] window, as the operand of a product."""
    return window[:, head_span(window)].cast(dtype)


def widest_head(*tensors: tk.Global | Tensor) -> int:
    return max(head_span(x).size for x in tensors)


def narrow_tiles(target: tk.Target, heads: int, queries: Size, keys: Size, *, is_triangular: bool) -> Tiles:
    """Forward's best for heads of up to 64 dims on Hopper. `heads` is the total."""
    if not isinstance(queries, int) or not isinstance(keys, int) or (is_triangular and queries < _LONG_TRIANGLE):
        return PAIRED
    if is_triangular:
        return _THREE_GROUPS

    def duration(tile: Tiles) -> float:
        waves: int = ceildiv(heads * ceildiv(queries, tile.rows), target.multiprocessors * tile.occupancy)
        return waves * (ceildiv(keys, tile.cols) * _STEP_COSTS[tile] + _JOB_COST)

    return min(_STEP_COSTS, key=duration)


def forward_tiles(target: tk.Target, dim: int, heavy: bool) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(64, 64, 1, 1)]
    if dim > WIDEST_USUAL_HEAD:
        return _latent_tiles(target, many_rows=True)
    light = dim <= 128 and not heavy
    small = [Tiles(64, 64 if light else 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 16, 2, 1)]
    if target.overlaps_products:
        cols = 128 if dim <= 128 else 64
        if heavy:
            cols //= 2
        large = Tiles(128, cols, warps=8, stages=2, skewed=True)
        return [large._replace(held_stages=2), large, *small]
    if target.loads_ahead and light:
        return [Tiles(128, 128 if dim <= 64 else 64, 4, 1), Tiles(128, 64, 4, 1), *small]
    if light:
        return [Tiles(128, 64, 256 // target.lanes, 1), *small]
    if dim > 128 and is_rdna(target):  # the result takes up to half of the registers
        return [Tiles(64, 16, 4, 1), small[-1]]
    return small


def has_short_sweeps(target: tk.Target, dim: int, queries: Size, *, is_triangular: bool) -> bool:
    """Whether backward's shared memory is better spent on loading the next job's keys than on ping-pong."""
    seen = largest(queries) // 2 if is_triangular else largest(queries)
    return target.overlaps_products and dim <= 64 and seen <= _SHORT_SWEEP


def backward_tiles(
    target: tk.Target, dim: int, heavy: bool, hooked: bool, *, short: bool, crowded: bool
) -> list[Tiles]:
    """In a `crowded` kernel, the scalars that place a job take the registers that ping-pong would need."""
    if not target.is_gpu:
        return [Tiles(64, 64, 1, 1)]
    small = [Tiles(64, 64, 8, 1), Tiles(32, 64, 8, 1), Tiles(32, 32, 8 if dim > 128 else 4, 1), Tiles(16, 16, 4, 1)]
    if dim > 128 or (heavy and dim > 64):
        lean = target.overlaps_products and dim > 192  # which leaves room to add dq in the background
        return [Tiles(64, 64, 8, 2, lean=lean), *small] if target.loads_ahead else small[2 if dim > 128 else 1 :]
    narrow = dim <= 64 and not heavy and not hooked
    if target.overlaps_products:
        large = Tiles(128 if narrow else 64, 128, 8, 2)
        best = large._replace(held_stages=2) if short else large._replace(skewed=not crowded)
        return [best, large, Tiles(32, 128, 8, 1), *small]
    if is_cdna(target):  # a wave has twice the registers
        roomy = [Tiles(32, 128, 8, 2)] if target.shared_bytes > 64 * 1024 else []
        return [*roomy, Tiles(32, 128 if narrow else 64, 4, 1), *small]
    if is_rdna(target):
        return [Tiles(32, 64, 4 if narrow else 8, 1), *small[2:]]
    if target.loads_ahead and narrow:
        return [Tiles(32, 128, 4, 2), Tiles(32, 128, 4, 1), *small]
    if target.shared_bytes > 200 * 1024:  # 64 rows fit in that, but spill with grouped heads
        return [Tiles(32, 128, 8, 2), Tiles(32, 128, 8, 1), *small]
    return [Tiles(64, 128, 8, 2), Tiles(32, 128, 8, 2, lean=True), Tiles(32, 128, 8, 1), *small]


def group_splits(target: tk.Target, key_heads: int, keys: int, dim: int, group: int, *, is_triangular: bool) -> int:
    """Among how many jobs backward divides the heads that share keys. `key_heads` is the total.

    The jobs must fill the GPU. Those of a triangle differ in length, so they drift to different heads, and with too
    many heads for their number, each finds its queries and dq gone from L2.
    """
    blocks = ceildiv(keys, 128)
    wanted = target.multiprocessors * (1.8 if is_triangular else 0.9) if target.is_gpu else 0
    filling = [splits for splits in range(1, group) if group % splits == 0 and key_heads * blocks * splits >= wanted]
    filling.append(max(group, 1))
    drifts = target.overlaps_products and is_triangular and dim > 64 and blocks >= _LEAST_DRIFTING_BLOCKS

    def keeps_cache(heads: int) -> bool:
        return not drifts or heads <= _FEW_HEADS or blocks > _JOBS_FOR_A_HEAD * heads

    return next((splits for splits in filling if splits <= _MOST_SPLITS and keeps_cache(group // splits)), filling[0])


class WideTiles(NamedTuple):
    held: int  # tokens whose gradient a job finds
    swept: int  # tokens of the other kind, in each step
    width: int  # of a slice of the head dim
    warps: int


def wide_tiles(target: tk.Target) -> list[WideTiles]:
    if not target.is_gpu:
        return [WideTiles(64, 64, 256, 1)]
    small = [WideTiles(64, 32, 128, 8), WideTiles(32, 16, 64, 4)]
    return [WideTiles(128, 64, 128, 8), *small] if target.overlaps_products else small


def dq_sum_order(target: tk.Target) -> tuple[int, ...]:
    """The order in memory of [batch, heads, queries, dim] that makes atomics fastest."""
    return (0, 1, 3, 2) if target.atomic_axis == 0 else (0, 1, 2, 3)


def query_backward_tiles(target: tk.Target, dim: int) -> list[Tiles]:
    small = [Tiles(64, 32, 4 if dim <= 128 else 8, 1), Tiles(32, 16, 4, 1), Tiles(16, 16, 4, 1)]
    if target.overlaps_products:
        return [Tiles(128, 64 if dim <= 128 else 32, 8, 2), *small]
    return small


def decode_tiles(target: tk.Target, dim: int, heavy: bool, rows: int) -> list[Tiles]:
    if dim > WIDEST_USUAL_HEAD:
        return _latent_tiles(target, many_rows=target.overlaps_products)
    small = [Tiles(16, 64, 4, 1), Tiles(16, 32, 2, 1), Tiles(16, 16, 1, 1)]
    if target.overlaps_products:
        cols = 128 if dim <= 128 and not heavy else 64
        height = 16 if rows <= 16 and dim <= 128 else 64
        return [Tiles(height, cols, 4, 3, held_stages=2), Tiles(height, cols, 4, 2), Tiles(16, 64, 4, 2), *small]
    if target.loads_ahead:
        return [Tiles(16, 64, 4, 2), *small]
    if not target.is_gpu:
        return small
    cols = target.lanes * (2 if dim <= 128 else 1)  # the loads of a step then take 32 registers
    return [Tiles(16, cols, 4, 1), *small[1:]]


def _latent_tiles(target: tk.Target, many_rows: bool) -> list[Tiles]:
    """One warp cannot hold 16 rows of such a result, so warps divide its columns too."""
    large = [Tiles(64, 64, 8, 2), Tiles(64, 32, 8, 2), Tiles(64, 32, 8, 1), Tiles(32, 32, 8, 1)]
    small = [Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 1), Tiles(16, 16, 4, 1)]
    return [tile for tile in (large + small if many_rows else small) if tile.stages == 1 or target.loads_ahead]


def least_shared_bytes(*held: Tensor) -> int:
    """Of the smallest latent tiles on a GPU: 16 rows of each in 16 bits, and some room for the softmax."""
    return 16 * 2 * sum(head_span(x).size for x in held) + 1024


def merge_tile(values: tk.Global) -> tuple[tk.Span, int]:
    """The columns and warps that hold every split of a query. Threads divide a size only by its factors of two."""
    dims = head_span(values)
    return (dims, 4) if dims.size <= WIDEST_USUAL_HEAD else (tk.Span(0, power_of_two_from(dims.size)), 8)


def decode_splits(target: tk.Target, jobs: int, keys: int) -> int:
    """The number of parts that leaves the fewest blocks idle."""
    blocks = target.multiprocessors * (4 if target.is_gpu and not target.overlaps_products else 1)

    def duration(splits: int) -> int:
        waves = ceildiv(jobs * splits, blocks)
        steps = ceildiv(keys, 128 * splits)
        return waves * (steps + 3)  # a part's start-up costs about three steps

    return min(range(1, 65), key=duration)
