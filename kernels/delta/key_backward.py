"""The gradients of q, k, beta and g. Given both sweeps' histories, they are parallel over time.

A key acts twice: it reads the state, to find its error, and it writes that error, times beta. Each use has a gradient
through the state at the chunk's edge, and one through the chunk's other tokens:

    as a query    from_start * dO S^T     +  dP (beta K)           dP = between * tril(dO E^T)
    reading       from_start * -dR S^T    +  dA (beta K)           dA = between * below(-dR E^T)
    writing       to_end * E dS^T         +  dP^T Q + dA^T K

dk = reading + beta * writing, and dbeta = k . writing. A gate's gradient is the sum of all terms whose decay spans it.
Here q and k are as given, with their scales held constant; finish.py differentiates those.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from tinygrad.dtype import DType

import tinytk as tk

from ..matrices import below, tril
from . import table
from .arguments import History, Parts, T
from .chunks import Chunk
from .loading import grouped_pipeline
from .products import multiply, transposed, windows_at
from .tiles import KeyGradientTiles


class KeyGrads(NamedTuple, Generic[T]):
    """All four have an entry for each head of the output."""

    q: T
    k: T
    beta: T | None
    g: T | None


class Given(NamedTuple, Generic[T]):
    do: T
    forward: History[T]
    reverse: History[T]


class ValueSums(NamedTuple):
    """The sums over the value dim, for some key dims, before any factor."""

    queries: tk.RegisterTile  # dO S^T
    reading: tk.RegisterTile | None  # dR S^T
    writing: tk.RegisterTile  # E dS^T
    scores: tk.RegisterTile  # dO E^T
    overlaps: tk.RegisterTile | None  # dR E^T
    whole: tk.RegisterTile | None  # S * dS, a row

    def reading_grads(self, scales: tk.Tile) -> tk.RegisterTile:
        """-dR S^T, times a column."""
        return self.queries.like(0.0) if self.reading is None else -self.reading * scales

    def pair_grads(self, factors: table.Table[tk.SharedTile]) -> list[tk.RegisterTile]:
        """dP and, where there is erasing, dA. Neither has its decay yet."""
        score_grads = tril(self.scores * factors.query_scales.T * factors.key_scales)
        if self.overlaps is None:
            return [score_grads]
        return [score_grads, below(-self.overlaps * factors.key_scales.T * factors.key_scales)]


def value_sums(
    ker: tk.Block, chunk: Chunk, given: Given[tk.Global], key_dims: tk.Span, tile: KeyGradientTiles, *, is_gated: bool
) -> ValueSums:
    size = chunk.rows.size
    dtype: DType = given.forward.states.dtype

    def windows_of(value_dims: tk.Span) -> Given[tk.Global]:
        def part_of(history: History[tk.Global]) -> History[tk.Global]:
            here = *chunk.here, value_dims
            tokens = None if history.tokens is None else windows_at(history.tokens, here)
            return History(history.states[*here, key_dims], tokens)

        return Given(chunk.of(given.do)[:, value_dims].cast(dtype), part_of(given.forward), part_of(given.reverse))

    queries, writing = ker.zeros(size, key_dims.size), ker.zeros(size, key_dims.size)
    scores = ker.zeros(size, size)
    reading = overlaps = None
    if given.reverse.tokens is not None:
        reading, overlaps = ker.zeros(size, key_dims.size), ker.zeros(size, size)
    whole = ker.zeros(tile.value_width, key_dims.size, wide=True).sum(0, partial=True)
    steps = tk.blocks(given.do.shape[3], tile.value_width)
    for _, (do, (state, errors), (state_grad, residual_grads)) in grouped_pipeline(ker, steps, windows_of, tile.stages):
        ker.mma(do, state, into=queries)
        multiply(ker, transposed(errors), Parts(state_grad), into=writing)
        multiply(ker, Parts(do), errors, into=scores)
        if residual_grads is not None:
            multiply(ker, transposed(residual_grads), Parts(state), into=reading)
            multiply(ker, transposed(residual_grads), errors, into=overlaps)
        if is_gated:
            whole += (ker.load(state, wide=True) * ker.load(state_grad, wide=True)).sum(0, partial=True)
    return ValueSums(queries, reading, writing, scores, overlaps, whole.sum(0) if is_gated else None)
