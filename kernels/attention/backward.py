"""Attention's backward pass: for each block of keys, one sweep over the queries, with five products a step.

With p the softmax weights:  dv = p.T @ do,  dp = do @ v.T,  ds = p * (dp - sum(o * do)),  dq = scale * ds @ k,  dk = scale * ds.T @ q.
"""

from __future__ import annotations

import math
from typing import Any

from tinygrad import Tensor
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype
from .jobs import Jobs
from .scores import Scores, Scoring
from .sweeps import LOG2_E, KeyBlock, Queries, sweep_queries
from .tiles import backward_tiles, head_span, query_backward_tiles, widest_head

DELTA, LSE, RESIDUE = range(3)  # the rows of `stats`, which holds what backward needs to know about each query
STATS_ALIGNMENT = 4  # 16 bytes
_ROWS = 32  # of a tile, in the kernels that only move memory


def stats_of(stats: tk.Global, jobs: Jobs, scores: Scores, number: Any) -> list[tk.Global]:
    """Each packed sequence's statistics start at an aligned place."""
    start = (scores.queries.start // STATS_ALIGNMENT + number) * STATS_ALIGNMENT
    tokens = slice(start, start + scores.query_count) if jobs.packed else slice(None)
    return [stats[scores.batch, scores.head, row, tokens] for row in range(stats.shape[2])]


def operand_dtype(target: tk.Target, *tensors: tk.Global | Tensor) -> DType:
    return gradient_dtype(target, *(x.dtype for x in tensors))


def padded(window: tk.Global, dtype: DType) -> tk.Global:
    return window[:, head_span(window)].cast(dtype)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_prepare(
    ker: tk.Block,
    stats: tk.Global,
    sink_terms: tk.Global | None,
    o: tk.Global,
    do: tk.Global,
    lse: tk.Global,
    lse_grad: tk.Global | None,
    lse_residue: tk.Global | None,
    sinks: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
) -> None:
    jobs = Jobs(ker, Scoring(1.0), o, o, None, q_offset, cu_seqlens, None)
    for number, head, rows in jobs.by_queries(_ROWS, persistent=False):
        scores = jobs.scores(number, head)
        found = stats_of(stats, jobs, scores, number)
        delta = (
            ker.load(scores.of_queries(o)[rows, head_span(o)], wide=True) * scores.of_queries(do)[rows, head_span(o)]
        ).sum(1)
        logsumexp = delta.like(scores.of_queries(lse)[rows])
        blind = logsumexp == -math.inf
        delta = tk.where(blind, 0, delta if lse_grad is None else delta - scores.of_queries(lse_grad)[rows])
        logsumexp = tk.where(blind, math.inf, logsumexp)  # so that a query that saw no key gets no weights
        found[DELTA][rows], found[LSE][rows] = delta, logsumexp * LOG2_E if lse_residue is None else logsumexp
        if lse_residue is not None:
            found[RESIDUE][rows] = scores.of_queries(lse_residue)[rows] * LOG2_E
        if sink_terms is not None and sinks is not None:
            scores.of_queries(sink_terms)[rows] = -delta * tk.exp(sinks[0, head].item() - logsumexp)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_backward(
    ker: tk.Block,
    dk: tk.Global,
    dv: tk.Global,
    dq_sum: tk.Global | None,
    do: tk.Global,
    stats: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    mask: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
    seeds: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """Scores are held transposed, keys by queries, so that they are the left operand of dk's and dv's products."""
    tile, dtype = (
        ker.choose(*backward_tiles(ker.target, widest_head(k, v), scoring.is_heavy(mask))),
        operand_dtype(ker.target, q, k, v, do),
    )
    ker.launch(tile.warps)
    jobs = Jobs(ker, scoring, q, k, mask, q_offset, cu_seqlens, seeds)
    for number, key_head, cols in jobs.by_keys(tile.cols):
        first = jobs.scores(number, key_head * jobs.group)
        key_grads, value_grads = (ker.zeros(tile.cols, head_span(x).size) for x in (k, v))
        with ker.fetch(*(padded(first.of_seen_keys(x), dtype)[cols] for x in (k, v)), stages=tile.held_stages) as (
            keys,
            values,
        ):
            for member in ker.range(q.shape[1] // k.shape[1]):
                scores = jobs.for_head(first, key_head * jobs.group + member)
                sweep_queries(
                    ker,
                    tile,
                    KeyBlock(keys, values, key_grads, value_grads),
                    Queries(
                        padded(scores.of_queries(q), dtype),
                        padded(scores.of_queries(do), dtype),
                        stats_of(stats, jobs, scores, number),
                        None if dq_sum is None else scores.of_queries(dq_sum)[:, head_span(q)],
                    ),
                    scores.query_blocks(cols, tile.rows),
                    lambda products, grads, rows, found: scores.backward(
                        products, grads, rows, *found, cols=cols, transposed=True
                    ),
                )
        first.of_keys(dv)[cols, head_span(v)] = value_grads
        first.of_keys(dk)[cols, head_span(k)] = key_grads * scoring.scale


@tk.kernel(independent=2)
def attention_finish(ker: tk.Block, dq: tk.Global, dq_sum: tk.Global, *, scale: float) -> None:
    for batch, head, rows in ker.work(*dq.shape[:2], tk.blocks(dq.shape[2], _ROWS), persistent=False):
        here = batch, head, rows, head_span(dq)
        dq[here] = ker.load(dq_sum[here], wide=True) * scale


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_query_backward(
    ker: tk.Block,
    dq: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    mask: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
    seeds: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """dq summed in a fixed order, at the price of computing the scores once more."""
    tile, dtype = (
        ker.choose(*query_backward_tiles(ker.target, widest_head(k, v))),
        operand_dtype(ker.target, q, k, v, do),
    )
    ker.launch(tile.warps)
    jobs = Jobs(ker, scoring, q, k, mask, q_offset, cu_seqlens, seeds)
    for number, head, rows in jobs.by_queries(tile.rows):
        scores, total = jobs.scores(number, head), ker.zeros(tile.rows, head_span(q).size)
        row_stats = [ker.load(row[rows]) for row in stats_of(stats, jobs, scores, number)]
        with ker.fetch(*(padded(scores.of_queries(x), dtype)[rows] for x in (q, do))) as (queries, out_grads):
            sources = (padded(scores.of_seen_keys(x), dtype) for x in (k, v))
            for cols, (keys, values) in ker.pipeline(scores.key_blocks(rows, tile.cols), *sources, stages=tile.stages):
                _, score_grads = scores.backward(
                    ker.mma(queries, keys.T), ker.mma(out_grads, values.T), rows, *row_stats, cols=cols
                )
                ker.mma(score_grads.cast(dtype), keys, into=total)
        scores.of_queries(dq)[rows, head_span(q)] = total * scoring.scale
