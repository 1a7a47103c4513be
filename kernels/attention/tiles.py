"""Tile sizes: all that the attention kernels know about hardware."""
from __future__ import annotations

from typing import NamedTuple

import tinytk as tk

from ..checks import round_up


class Tiles(NamedTuple):
    rows: int  # queries
    cols: int  # keys
    warps: int
    stages: int
    held_stages: int = 1  # of the tiles that stay for a whole job


def head_span(x: tk.Global) -> tk.Span:
    """The head dim, padded to what products and shared tiles like."""
    return tk.Span(0, round_up(x.shape[-1], 32))


def forward_tiles(target: tk.Target, dim: int, masked: bool) -> Tiles:
    if not target.is_gpu:
        return Tiles(64, 64, 1, 1)
    if dim > 128:
        return Tiles(128, 32 if masked else 64, 8, 2)
    if masked:
        return Tiles(128, 64, 8, 2, 2)
    return Tiles(128, 128, 8, 2, 2)


def backward_tiles(target: tk.Target, dim: int, masked: bool) -> Tiles:
    if not target.is_gpu:
        return Tiles(64, 64, 1, 1)
    if dim > 128 or (masked and dim > 64):
        return Tiles(64, 64, 8, 2)
    return Tiles(128 if dim <= 64 and not masked else 64, 128, 8, 2)
