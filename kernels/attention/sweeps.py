"""The inner loops of attention, forward and backward. They know nothing of masks or of where tiles come from, so other ops share them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tinytk as tk

from .tiles import Tiles

LOG2_E = math.log2(math.e)


class OnlineSoftmax:
    """Each row's largest logit so far, and its sum of weights relative to that. A weight is exp2(factor * logit).

    The peak lags until a weight would pass 2 ** `slack`, so that most steps shrink nothing.
    """

    def __init__(self, ker: tk.Block, tile: Tiles, factor: float, slack: int = 0):
        self.factor, self._slack = factor, slack
        self.peak = ker.full(tile.rows, 1, -math.inf)
        self.total = ker.zeros(tile.rows, tile.cols).sum(1, partial=True)

    def step(self, logits: tk.RegisterTile) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """This block's weights, and how much the earlier ones shrink."""
        highest = logits.max(1)
        peak = (
            tk.where((highest - self.peak) * self.factor > self._slack, highest, self.peak)
            if self._slack
            else tk.maximum(self.peak, highest)
        )
        shift = tk.where(peak == -math.inf, 0, peak)  # a row that has seen no key must not subtract two infinities
        decay = tk.exp2((self.peak - shift) * self.factor)
        # The second form is one instruction shorter; the first does not overflow on a bias near the lowest float.
        weights = tk.exp2(
            (logits - shift) * LOG2_E if self.factor == LOG2_E else logits * self.factor - shift * self.factor
        )
        self.peak.assign(peak)
        self.total.assign(self.total * decay + weights.sum(1, partial=True))
        return weights, decay


def sweep_keys(
    ker: tk.Block,
    tile: Tiles,
    out: tk.RegisterTile,
    softmax: OnlineSoftmax,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    blocks: tk.Blocks,
    logits: Callable[[tk.RegisterTile, tk.Span], tk.RegisterTile],
    dropped: Callable[[tk.RegisterTile, tk.Span], tk.RegisterTile] = lambda weights, _: weights,
) -> None:
    """Adds the weighted values of `blocks`, of which there must be at least one, to `out`. `logits` gets q @ k[cols].T and cols."""
    keys, values = ker.stream(blocks, k, stages=tile.stages), ker.stream(blocks, v, stages=tile.stages)

    def weigh(products: tk.RegisterTile, cols: tk.Span) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        keys.release()
        weights, decay = softmax.step(logits(products, cols))
        return dropped(weights, cols), decay

    with ker.fetch(q, stages=tile.held_stages) as queries:
        if not tile.skewed:
            for cols in ker.range(blocks):
                weights, decay = weigh(ker.mma(queries, keys.take().T), cols)
                out.rescale(decay)
                ker.mma(weights.cast(v.dtype), values.take(), into=out)
                values.release()
            return
        # The values run one block behind the keys, so that their product overlaps the next block's softmax.
        first, decay = weigh(ker.mma(queries, keys.take().T), blocks[0])
        waiting = first.cast(v.dtype)
        out.rescale(decay)
        for cols in ker.range(blocks.skip(1)):
            key_tile = keys.take()
            with ker.turn():
                products = ker.mma(queries, key_tile.T)
                ker.mma(waiting, values.take(), into=out)
            weights, decay = weigh(products, cols)
            values.release()
            waiting.assign(weights)
            out.rescale(decay)
    ker.mma(waiting, values.take(), into=out)
    values.release()


def sweep_queries(
    ker: tk.Block,
    tile: Tiles,
    key_grads: tk.RegisterTile,
    value_grads: tk.RegisterTile,
    keys: tk.SharedTile,
    values: tk.SharedTile,
    q: tk.Global,
    do: tk.Global,
    stats: list[tk.Global],
    blocks: tk.Blocks,
    softmax_backward: Callable[..., tuple[Any, Any]],
    dq_sum: tk.Global | None,
) -> None:
    """Adds p.T @ do to `value_grads`, ds.T @ q to `key_grads` and ds @ k to `dq_sum`, for the queries in `blocks`.

    `softmax_backward(k @ q.T, v @ do.T, rows, *stats)` gives p.T and ds.T. All four are keys by queries, so each of `stats` is a row.
    """
    for rows, (queries, out_grads, *row_stats) in ker.pipeline(blocks, q, do, *stats, stages=tile.stages):
        weights, score_grads = softmax_backward(
            ker.mma(keys, queries.T), ker.mma(values, out_grads.T), rows, *(x.T for x in row_stats)
        )
        score_grads = score_grads.cast(q.dtype)
        ker.mma(weights.cast(do.dtype), out_grads, into=value_grads)
        query_grads = None if dq_sum is None else ker.mma(ker.share(score_grads).T, keys)
        ker.mma(score_grads, queries, into=key_grads)
        if dq_sum is not None:
            dq_sum[rows].atomic_add(query_grads)
