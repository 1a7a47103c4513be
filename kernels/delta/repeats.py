"""Repeated keys under a gate per channel.

Decayed keys are rounded before their products, each in its own way. Where a chunk's keys are nearly parallel, the solve
magnifies that. Such a chunk takes a second pass for what the rounding lost, which other chunks do not pay for.
"""

from __future__ import annotations

from tinygrad.dtype import DType

import tinytk as tk

from ..matrices import split
from .channel_gates import decay_over, gate_operand, levels, ones_at

_WIDTH = 16  # the channels taken at once; few, so that the rare pass does not set the kernel's registers
_MEAN_SQUARE = 0.25  # of the triangle's entries. It is beta^2 for one repeated key, and beta^2 / K for random ones


def keys_repeat(lower: tk.RegisterTile) -> tk.Scalar:
    """`lower` is the strict lower triangle that is about to be inverted."""
    entries = lower.shape[0] * (lower.shape[0] - 1) // 2
    return (lower * lower).sum(1).sum(0).item() > _MEAN_SQUARE * entries


def lost_overlaps(ker: tk.Block, k: tk.Global, g: tk.Global, dtype: DType) -> tk.RegisterTile:
    """What the decayed K K^T lacks when its operands are only their high parts: low high^T + high low^T."""
    size, key_dim = k.shape
    lost = ker.zeros(size, size)
    for dims in ker.range(tk.blocks(key_dim, _WIDTH)):
        gates = ker.share(gate_operand(ker, g[:, dims]))
        keys = ker.load(k[:, dims])
        for level in levels(ker, size):
            to_middle = decay_over(ker, ones_at(ker, level.intervals), gates)
            high, low = map(ker.share, split(to_middle * keys, dtype))
            terms = ker.mma(low, high.T, into=ker.mma(high, low.T))
            lost.assign(tk.where(level.pairs, terms + lost, lost))
    return lost
