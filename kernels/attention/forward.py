"""Attention's forward pass: for each block of queries, one sweep over the keys with a running softmax."""
from __future__ import annotations

import functools

import tinytk as tk

from .scores import Scores, Scoring
from .sweeps import LOG2_E, OnlineSoftmax, sweep_keys
from .tiles import forward_tiles, head_span


@tk.kernel
def attention_forward(ker: tk.Block, o: tk.Global, lse: tk.Global, lse_residue: tk.Global | None,
                      q: tk.Global, k: tk.Global, v: tk.Global, mask: tk.Global | None, *, scoring: Scoring) -> None:
    """o = softmax(logits) @ v, and lse = log(sum(exp(logits))). `lse_residue` is what rounding takes from lse under a huge bias."""
    (batches, heads, length, _), key_dims, value_dims = q.shape, head_span(k), head_span(v)
    tile = ker.choose(*forward_tiles(ker.target, max(key_dims.size, value_dims.size), mask is not None))
    key_dtype, value_dtype = ker.target.operand_dtype(q.dtype, k.dtype), ker.target.operand_dtype(v.dtype)
    ker.launch(tile.warps)

    for batch, head, rows in ker.work(batches, heads, tk.blocks(length, tile.rows), costs="rising" if scoring.causal else None):
        key_head, scores = head // max(heads // k.shape[1], 1), Scores(ker, scoring, q, k, mask, batch, head)
        out, softmax = ker.zeros(tile.rows, value_dims.size), OnlineSoftmax(ker, tile, scores.factor)
        sweep_keys(ker, tile, out, softmax, q[batch, head, rows, key_dims].cast(key_dtype), k[batch, key_head, :, key_dims].cast(key_dtype),
                   v[batch, key_head, :, value_dims].cast(value_dtype), scores.key_blocks(rows, tile.cols).reversed(),
                   functools.partial(scores.logits, rows=rows))
        total = softmax.total.sum(1)
        peak = softmax.peak * (scores.factor / LOG2_E)
        lse[batch, head, rows] = logsumexp = peak + tk.log(total)
        if lse_residue is not None:
            lse_residue[batch, head, rows] = tk.where(total == 0, 0, peak - logsumexp + tk.log(total))
        o[batch, head, rows, value_dims] = out * tk.where(total == 0, 0, 1 / total)
