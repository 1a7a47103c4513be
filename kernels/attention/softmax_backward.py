"""Backward stores no weights. It computes them again, from the logits and a few statistics of each query."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad import Tensor, dtypes
from tinygrad.helpers import round_up

import tinytk as tk

from .jobs import Jobs
from .scores import Patch, Scores, Scoring
from .sweeps import LOG2_E
from .tensors import Inputs, Outputs
from .tiles import COPIED_ROWS, head_span

_DELTA, _LSE, _RESIDUE = range(3)  # the rows of `stats`, which is [batch, heads, rows, queries]
_ALIGNMENT = 4  # each sequence's statistics start at a multiple of 16 bytes, so that they can be streamed


def empty_stats(forward: Outputs[Tensor], cu_seqlens: Tensor | None) -> tk.Output:
    room = round_up(forward.o.max_shape[2], _ALIGNMENT)
    if cu_seqlens is not None:
        room += _ALIGNMENT * cu_seqlens.max_shape[0]
    rows = 2 if forward.lse_residue is None else 3
    return tk.Output((*forward.o.shape[:2], rows, room), dtypes.float32)


def _own_stats(stats: tk.Global, scores: Scores) -> tk.Global:
    """[rows, queries], of one head of one sequence."""
    if not scores.packed:
        return stats[scores.batch, scores.head]
    start = (scores.queries.tokens.start // _ALIGNMENT + scores.queries.number) * _ALIGNMENT
    return stats[scores.batch, scores.head, :, start : start + scores.query_count]


@tk.kernel(independent=2, whole=["cu_seqlens"])
def attention_prepare(
    ker: tk.Block,
    stats: tk.Global,
    sink_terms: tk.Global | None,
    forward: Outputs[tk.Global],
    do: tk.Global,
    lse_grad: tk.Global | None,
    sinks: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
) -> None:
    """delta = sum(o * do) - lse_grad,  and each query's term of its sink's gradient,  -delta * the sink's weight.

    A job is a few queries. It puts their statistics side by side in `stats`.
    """
    o = forward.o
    queries_alone = Inputs(o, o, o, q_offset=q_offset)
    for scores, rows in Jobs(ker, Scoring(1.0), queries_alone, cu_seqlens).by_queries(COPIED_ROWS, persistent=False):
        own = _own_stats(stats, scores)
        out = ker.load(scores.of_queries(o)[rows, head_span(o)], wide=True)
        delta = (out * scores.of_queries(do)[rows, head_span(o)]).sum(1)
        lse = delta.like(scores.of_queries(forward.lse)[rows])
        blind = lse == -math.inf
        if lse_grad is not None:
            delta -= scores.of_queries(lse_grad)[rows]
        delta = tk.where(blind, 0, delta)
        lse = tk.where(blind, math.inf, lse)  # so that a query that saw no key gets no weights
        own[_DELTA, rows] = delta
        if forward.lse_residue is None:
            own[_LSE, rows] = lse * LOG2_E
        else:
            own[_LSE, rows] = lse
            own[_RESIDUE, rows] = scores.of_queries(forward.lse_residue)[rows] * LOG2_E
        if sink_terms is not None and sinks is not None:
            scores.of_queries(sink_terms)[rows] = -delta * tk.exp(sinks[0, scores.head].item() - lse)


class SoftmaxGradient:
    """For one head of one sequence:  p = exp(logits - lse),  ds = p * (dp - delta).

    A kernel loads a patch's part of each vector in `stats`, and passes those tiles back.
    """

    def __init__(self, scores: Scores, stats: tk.Global):
        self._scores = scores
        own = _own_stats(stats, scores)
        self.stats = [own[row] for row in range(own.shape[0])]

    def of_logits(
        self, products: tk.RegisterTile, weight_grads: tk.RegisterTile, patch: Patch, stats: Sequence[tk.Tile]
    ) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """The weights that forward applied, and the logits' gradient. It overwrites `products`."""
        scores = self._scores
        logits = scores.logits(products, patch)
        if len(stats) > _RESIDUE:
            weights = tk.exp2((logits - stats[_LSE]) * scores.factor - stats[_RESIDUE])
        else:
            weights = tk.exp2(logits * scores.factor - stats[_LSE])
        logit_grads = weights * (scores.dropped(weight_grads, patch) - stats[_DELTA])
        return scores.dropped(weights, patch), logit_grads

    def of_scaled_products(
        self, products: tk.RegisterTile, weight_grads: tk.RegisterTile, patch: Patch, stats: Sequence[tk.Tile]
    ) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """The same, with the gradient taken back through the cap."""
        if self._scores.scoring.softcap is None:
            return self.of_logits(products, weight_grads, patch, stats)
        squashed = self._scores.squashed(products)
        weights, logit_grads = self.of_logits(products, weight_grads, patch, stats)
        return weights, logit_grads * (1 - squashed * squashed)
