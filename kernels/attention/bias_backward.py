"""The gradients of what is added to the logits: the bias and the sinks. Each is a kernel of its own, which runs only if it is used."""

from __future__ import annotations

from typing import Any

import tinytk as tk

from .backward import operand_dtype, padded, stats_of
from .jobs import Jobs
from .scores import Scoring

_SINK_TERMS = 1024  # summed at a time


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_bias_backward(
    ker: tk.Block,
    bias_grad: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    bias: tk.Global,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
    seeds: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """The logits' gradient, summed over the axes along which the bias is broadcast. A job owns a tile of it, and loops over those axes."""
    size, dtype = ker.choose(64, 32, 16), operand_dtype(ker.target, q, k, v, do)
    jobs = Jobs(ker, scoring, q, k, bias, q_offset, cu_seqlens, seeds)
    axes: tuple[Any, ...] = jobs.of_queries.count, q.shape[1], tk.blocks(q.shape[2], size), tk.blocks(k.shape[2], size)
    summed = [extent == 1 for extent in bias.shape]

    for job in ker.work(*(1 if over else axis for axis, over in zip(axes, summed, strict=True))):

        def along(axis: int) -> Any:
            return ker.range(axes[axis]) if summed[axis] else [job[axis]]

        total = ker.zeros(size, size)
        for number, head, *place in (
            (n, h, r, c) for n in along(0) for h in along(1) for r in along(2) for c in along(3)
        ):
            scores = jobs.scores(number, head)
            rows, cols = (
                tk.Span(span.start - tokens.start, size)
                for span, tokens in zip(place, (scores.queries, scores.keys), strict=True)
            )
            with ker.when(
                (rows.stop > 0)
                & (rows.start < scores.query_count)
                & (cols.stop > scores.seen.start)
                & (cols.start < scores.seen.stop)
            ):
                products = []
                for left, right in ((q, k), (do, v)):
                    with ker.fetch(
                        padded(scores.of_queries(left), dtype)[rows], padded(scores.of_seen_keys(right), dtype)[cols]
                    ) as tiles:
                        products.append(ker.mma(tiles[0], tiles[1].T))
                row_stats = (row[rows] for row in stats_of(stats, jobs, scores, number))
                total += scores.backward(products[0], products[1], rows, *row_stats, cols=cols, of_logits=True)[1]
        total = total.sum(0) if summed[2] else total
        total = total.sum(1) if summed[3] else total
        bias_grad[job[0], job[1], *(slice(1) if summed[axis] else job[axis] for axis in (2, 3))] = total


@tk.kernel(independent=2)
def attention_sink_backward(ker: tk.Block, sink_grad: tk.Global, terms: tk.Global) -> None:
    for head in ker.work(terms.shape[1], persistent=False):
        total = ker.zeros(1, _SINK_TERMS, wide=True)
        for batch in ker.range(terms.shape[0]):
            for rows in ker.range(tk.blocks(terms.shape[2], _SINK_TERMS)):
                total += terms[batch, head, None, rows]
        sink_grad[0, head] = total.sum(1)
