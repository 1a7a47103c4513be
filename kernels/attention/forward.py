"""Attention's forward pass: for each block of queries, one sweep over the keys with a running softmax."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tinygrad import Tensor
from tinygrad.dtype import DType

import tinytk as tk

from ..repack import repacked_tokens
from .jobs import Jobs
from .scores import Scores, Scoring
from .sweeps import LOG2_E, OnlineSoftmax, Operands, sweep_keys
from .tiles import Tiles, forward_tiles, head_span, widest_head


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_forward(
    ker: tk.Block,
    o: tk.Global,
    lse: tk.Global,
    lse_residue: tk.Global | None,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    mask: tk.Global | None,
    sinks: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
    seeds: tk.Global | None,
    *copies: tk.Global | None,
    scoring: Scoring,
) -> None:
    """o = softmax(logits) @ v, and lse = log(sum(exp(logits))). `lse_residue` is what rounding takes from lse under a huge bias.

    `copies` are read in place of q, k and v, to which the gradients go.
    """
    q, k, v = (x if copy is None else copy for x, copy in zip((q, k, v), copies, strict=True))
    tile = ker.choose(*forward_tiles(ker.target, widest_head(k, v), scoring.is_heavy(mask), q.shape[2]))
    ker.launch(tile.warps)
    jobs = Jobs(ker, scoring, q, k, mask, q_offset, cu_seqlens, seeds)
    for number, head, rows in jobs.by_queries(tile.rows):
        scores = jobs.scores(number, head)
        out, peak, total = attend(ker, tile, scores, rows, q, k, v)
        results = [None if x is None else scores.of_queries(x)[rows] for x in (o, lse, lse_residue)]
        normalise(results, out, peak, total, None if sinks is None else sinks[0, head])


def operand_dtypes(
    target: tk.Target, scoring: Scoring, q: tk.Global | Tensor, k: tk.Global | Tensor, v: tk.Global | Tensor
) -> tuple[DType, DType]:
    """Of the product with the keys, and of that with the values."""
    return scoring.key_dtype or target.operand_dtype(q.dtype, k.dtype), target.operand_dtype(v.dtype)


def operand_copies(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor | None, ...]:
    key_dtype, value_dtype = operand_dtypes(tk.target_for(q.device), scoring, q, k, v)
    return repacked_tokens(q, key_dtype, k), repacked_tokens(k, key_dtype, q), repacked_tokens(v, value_dtype, q)


def attend(
    ker: tk.Block, tile: Tiles, scores: Scores, rows: tk.Span, q: tk.Global, k: tk.Global, v: tk.Global
) -> tuple[Any, Any, Any]:
    """The weighted values, a logit near the largest, and the sum of the weights, with weights relative to that logit."""
    key_dtype, value_dtype = operand_dtypes(ker.target, scores.scoring, q, k, v)
    slack = 0 if scores.scoring.dropout else 4  # dropout enlarges the weights too, and they must fit in float16
    out, softmax = ker.zeros(tile.rows, head_span(v).size), OnlineSoftmax(ker, tile, scores.factor, slack=slack)
    sweep_keys(
        ker,
        tile,
        out,
        softmax,
        Operands(
            scores.of_queries(q)[rows, head_span(k)].cast(key_dtype),
            scores.of_seen_keys(k)[:, head_span(k)].cast(key_dtype),
            scores.of_seen_keys(v)[:, head_span(v)].cast(value_dtype),
        ),
        scores.key_blocks(rows, tile.cols).reversed(),
        partial(scores.logits, rows=rows),
        partial(scores.dropped, rows=rows),
    )
    return out, softmax.peak * (scores.factor / LOG2_E), softmax.total.sum(1)


def normalise(results: list[Any], out: Any, peak: Any, total: Any, sink: tk.Global | None) -> None:
    """A sink is one more logit, of a key with no value. A row with nothing to weigh gives zeros."""
    o, lse, lse_residue = results
    shrink: Any = 1
    if sink is not None:
        before, peak = peak, tk.maximum(peak, sink.item())
        shift = tk.where(peak == -math.inf, 0, peak)
        shrink = tk.exp(before - shift)
        total = total * shrink + tk.exp(sink.item() - shift)
    lse.store(logsumexp := peak + tk.log(total))
    if lse_residue is not None:
        lse_residue.store(tk.where(total == 0, 0, peak - logsumexp + tk.log(total)))
    o[:, : out.shape[1]] = out * tk.where(total == 0, 0, shrink / total)
