"""Tile sizes: all that the attention kernels know about hardware."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad.helpers import round_up

import tinytk as tk


class Tiles(NamedTuple):
    """A block of scores, the warps that compute it, and how many steps' operands shared memory holds."""

    rows: int  # queries
    cols: int  # keys
    warps: int
    stages: int
    held_stages: int = 1  # of the tiles that stay for a whole job
    skewed: bool = False  # whether the values run a block behind the keys, which costs registers


def head_span(x: tk.Global) -> tk.Span:
    """The head dim, padded to what products and shared tiles like."""
    return tk.Span(0, round_up(x.shape[-1], 32))


def widest_head(*tensors: tk.Global) -> int:
    return max(head_span(x).size for x in tensors)


def forward_tiles(target: tk.Target, dim: int, heavy: bool, length: int) -> list[Tiles]:
    """From the fastest to the smallest, for `ker.choose`."""
    if not target.is_gpu:
        return [Tiles(64, 64, 1, 1)]
    small = [Tiles(64, 64 if dim <= 128 and not heavy else 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(32, 16, 2, 1)]
    if target.overlaps_products:
        cols = (128 if dim <= 128 else 64) // (1 + heavy)
        rows = (
            192 if dim <= 64 and not heavy and length >= 4096 else 128
        )  # narrow heads wait on the softmax, which a third warpgroup hides
        return [Tiles(rows, cols, rows // 16, 2, held_stages, skewed=True) for held_stages in (2, 1)] + small
    if target.name.startswith("sm") and dim <= 128 and not heavy:
        return [Tiles(128, 128 if dim <= 64 else 64, 4, 1), Tiles(128, 64, 4, 1), *small]
    return small


def backward_tiles(target: tk.Target, dim: int, heavy: bool) -> list[Tiles]:
    if not target.is_gpu:
        return [Tiles(64, 64, 1, 1)]
    small = [Tiles(64, 64, 8, 1), Tiles(32, 64, 8, 1), Tiles(32, 32, 8 if dim > 128 else 4, 1), Tiles(16, 16, 4, 1)]
    if dim > 128 or (heavy and dim > 64):
        return [Tiles(64, 64, 8, 2), *small]
    if target.name.startswith("sm") and not target.overlaps_products and dim <= 64 and not heavy:
        return [Tiles(32, 128, 4, 2), Tiles(32, 128, 4, 1), *small]
    if target.name.startswith("sm_10"):  # 64 rows fit its shared memory, but spill with grouped heads
        return [Tiles(32, 128, 8, 2), Tiles(32, 128, 8, 1), *small]
    return [
        Tiles(128 if dim <= 64 and not heavy and target.overlaps_products else 64, 128, 8, 2),
        Tiles(32, 128, 8, 1),
        *small,
    ]


def dq_sum_order(target: tk.Target) -> tuple[int, ...]:
    """Where atomics add one float a lane, a fragment's adjacent lanes hold adjacent rows, so those should be adjacent in memory."""
    return (0, 1, 3, 2) if target.name.startswith("sm") and not target.overlaps_products else (0, 1, 2, 3)


def query_backward_tiles(target: tk.Target, dim: int) -> list[Tiles]:
    small = [Tiles(64, 32, 4 if dim <= 128 else 8, 1), Tiles(32, 16, 4, 1), Tiles(16, 16, 4, 1)]
    return [Tiles(128, 64 if dim <= 128 else 32, 8, 2), *small] if target.overlaps_products else small


def decode_tiles(target: tk.Target, dim: int, heavy: bool) -> list[Tiles]:
    if target.overlaps_products:
        return [Tiles(64, 128 if dim <= 128 and not heavy else 64, 4, stages) for stages in (3, 2)]
    return [Tiles(16, 64, 4, stages) for stages in ((2, 1) if target.name.startswith("sm") else (1,))] + [
        Tiles(16, 32, 2, 1)
    ]


def decode_splits(target: tk.Target, jobs: int, keys: int) -> int:
    """The number of parts that leaves the fewest blocks idle, counting each part's start-up as a few hundred keys."""
    blocks = target.multiprocessors * (4 if target.is_gpu and not target.overlaps_products else 1)
    return min(range(1, 65), key=lambda splits: -(-jobs * splits // blocks) * (-(-keys // (128 * splits)) + 3))
