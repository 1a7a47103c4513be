"""Decay with a gate per channel, inside a chunk.

A pair of tokens j < i meets through exp(g[j + 1] + ... + g[i]), which now lies inside the sum over channels. Writing it
as exp(G[i]) exp(-G[j]) would overflow. So the triangle of pairs is cut into levels: at each, blocks of tokens are
halved, and the later half of a block reads what the earlier half wrote. Both factors then run to the block's middle,
and are at most 1. Every pair belongs to exactly one level.

Each factor is exp(I g), where the 0/1 matrix I picks an interval of gates for each token. So the tensor cores do the
sums, which never cancel, and the gates' gradient is I^T times that of the exponents.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tinygrad import dtypes

import tinytk as tk

from ..decay import in_base_two
from ..matrices import split, square_indices
from .arguments import Recurrence
from .products import unit_of
from .tiles import bounded_dtype


class Level(NamedTuple):
    size: int  # of the chunk
    half: tk.Scalar  # of a block

    @property
    def reads(self) -> tk.Tile:
        """A column: whether each token is in the later half of its block."""
        return (tk.Span(0, self.size).indices & self.half) != 0

    @property
    def intervals(self) -> tk.Tile:
        """The gates between each token and the middle of its block."""
        token, gate = square_indices(self.size)
        own_start = token & -self.half
        first = tk.where(self.reads, own_start, token + 1)
        stop = tk.where(self.reads, token + 1, own_start + self.half)
        return (gate >= first) & (gate < stop)

    @property
    def pairs(self) -> tk.Tile:
        """Symmetric; the caller masks the upper triangle."""
        row, col = square_indices(self.size)
        return (col & -self.half) == ((row & -self.half) ^ self.half)


def levels(ker: tk.Block, size: int) -> Iterator[Level]:
    for turn in ker.range(size.bit_length() - 1):
        yield Level(size, ker.let(1 << turn))


class LevelUnits(NamedTuple):
    """A level rounds both of its operands, so they are float16. These bring bfloat16 inputs into its range."""

    queries: tk.RegisterTile | None = None
    keys: tk.RegisterTile | None = None


def level_units(ker: tk.Block, queries: tk.SharedTile, keys: tk.SharedTile, recurrence: Recurrence) -> LevelUnits:
    dtype = bounded_dtype(ker.target)
    if recurrence.dtype == dtype:
        return LevelUnits()
    return LevelUnits(unit_of([ker.load(queries)], dtype), unit_of([ker.load(keys)], dtype))


def from_start_intervals(size: int) -> tk.Tile:
    token, gate = square_indices(size)
    return gate <= token


def to_end_intervals(size: int) -> tk.Tile:
    token, gate = square_indices(size)
    return gate > token


def gate_operand(ker: tk.Block, gates: tk.Global) -> tk.RegisterTile:
    """Some channels of a chunk's gates. They do not pass through a stream, whose room they would double."""
    return in_base_two(ker.load(gates, wide=True)).cast(bounded_dtype(ker.target))


def ones_at(ker: tk.Block, intervals: tk.Tile) -> tk.RegisterTile:
    """The matrix I."""
    return ker.load(tk.where(intervals, 1.0, 0.0))


def decay_over(ker: tk.Block, ones: tk.RegisterTile, gates: tk.SharedTile) -> tk.RegisterTile:
    decay: tk.RegisterTile = tk.exp2(ker.mma(ones.cast(gates.dtype), gates))
    return decay


class GateGradient:
    """Of some channels of a chunk's gates. Its operands are bfloat16, in `two_parts` to match float16's precision."""

    def __init__(self, ker: tk.Block, size: int, channels: int, *, two_parts: bool) -> None:
        self._ker, self._two_parts = ker, two_parts
        self._dtype = ker.target.operand_dtype(dtypes.bfloat16)
        self.total = ker.zeros(size, channels)

    def shared(self, ones: tk.RegisterTile) -> tk.SharedTile:
        return self._ker.share(ones.cast(self._dtype))

    def add(self, ones: tk.SharedTile, exponent_grads: tk.RegisterTile) -> None:
        for part in split(exponent_grads, self._dtype) if self._two_parts else [exponent_grads.cast(self._dtype)]:
            self._ker.mma(ones.T, part, into=self.total)
