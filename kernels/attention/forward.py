"""Attention's forward pass: for each block of queries, one sweep over the keys with a running softmax."""
from __future__ import annotations

import math

import tinytk as tk

from .scores import LOG2_E, Scores, Scoring
from .tiles import forward_tiles, head_span


class OnlineSoftmax:
    """Each row's largest logit so far, and its sum of weights relative to that. A weight is exp2(factor * logit)."""

    def __init__(self, ker: tk.Block, rows: int, cols: int, factor: float):
        self.factor = factor
        self.peak = ker.full(rows, 1, -math.inf)
        self.total = ker.zeros(rows, cols).sum(1, partial=True)

    def step(self, logits: tk.RegisterTile) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """This block's weights, and how much the earlier ones shrink."""
        peak = tk.maximum(self.peak, logits.max(1))
        shift = tk.where(peak == -math.inf, 0, peak)  # a row that has seen no key must not subtract two infinities
        decay = tk.exp2((self.peak - shift) * self.factor)
        # The first form is one instruction shorter; the second does not overflow on a bias near the lowest float.
        weights = tk.exp2((logits - shift) * LOG2_E if self.factor == LOG2_E else logits * self.factor - shift * self.factor)
        self.peak.assign(peak)
        self.total.assign(self.total * decay + weights.sum(1, partial=True))
        return weights, decay


@tk.kernel
def attention_forward(ker: tk.Block, o: tk.Global, lse: tk.Global, lse_residue: tk.Global | None,
                      q: tk.Global, k: tk.Global, v: tk.Global, mask: tk.Global | None, *, scoring: Scoring) -> None:
    """o = softmax(logits) @ v, and lse = log(sum(exp(logits))). `lse_residue` is what rounding takes from lse under a huge bias."""
    (batches, heads, length, _), key_dims, value_dims = q.shape, head_span(k), head_span(v)
    tile = forward_tiles(ker.target, max(key_dims.size, value_dims.size), mask is not None)
    key_dtype, value_dtype = ker.target.operand_dtype(q.dtype, k.dtype), ker.target.operand_dtype(v.dtype)
    ker.launch(tile.warps)

    for batch, head, rows in ker.work(batches, heads, tk.blocks(length, tile.rows), costs="rising" if scoring.causal else None):
        key_head, scores = head // max(heads // k.shape[1], 1), Scores(ker, scoring, q, k, mask, batch, head)
        blocks = scores.key_blocks(rows, tile.cols).reversed()  # the edge comes first
        keys = ker.stream(blocks, k[batch, key_head, :, key_dims].cast(key_dtype), stages=tile.stages)
        values = ker.stream(blocks, v[batch, key_head, :, value_dims].cast(value_dtype), stages=tile.stages)
        out, softmax = ker.zeros(tile.rows, value_dims.size), OnlineSoftmax(ker, tile.rows, tile.cols, scores.factor)

        with ker.fetch(q[batch, head, rows, key_dims].cast(key_dtype), stages=tile.held_stages) as queries:
            products = ker.mma(queries, keys.take().T)
            keys.release()
            weights = softmax.step(scores.logits(products, rows, blocks[0]))[0].cast(value_dtype)

            # The values run one block behind the keys, so that their product overlaps the next block's softmax.
            for cols in ker.range(blocks.skip(1)):
                key_tile = keys.take()
                with ker.turn():
                    products = ker.mma(queries, key_tile.T)
                    ker.mma(weights, values.take(), into=out)
                keys.release()
                next_weights, decay = softmax.step(scores.logits(products, rows, cols))
                values.release()
                weights.assign(next_weights)
                out *= decay

        ker.mma(weights, values.take(), into=out)
        total = softmax.total.sum(1)
        peak = softmax.peak * (scores.factor / LOG2_E)
        lse[batch, head, rows] = logsumexp = peak + tk.log(total)
        if lse_residue is not None:
            lse_residue[batch, head, rows] = tk.where(total == 0, 0, peak - logsumexp + tk.log(total))
        values.release()
        o[batch, head, rows, value_dims] = out * tk.where(total == 0, 0, 1 / total)
