"""Backward stores no weights. It computes them again, from the logits and a few statistics of each query."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..families import is_amd
from ..sizes import ceildiv
from .jobs import Jobs
from .scores import Patch, Scores, Unhooked
from .scoring import SCORE, Scoring
from .tensors import Inputs, Outputs
from .tiles import COPIED_ROWS, head_span

# The rows of `stats`, which is [batch, heads, rows, queries]. The last has one entry for each sequence, at its start.
_ROWS = 4
_DELTA, _LOG_TOTAL, _OFFSET, _ANY_OFFSET = range(_ROWS)
_ALIGNMENT = 4  # each sequence's statistics start at a multiple of 16 bytes, so that they can be streamed
_SCANNED = 2048  # offsets at a time


def empty_stats(forward: Outputs[Tensor], cu_seqlens: Tensor | None) -> tk.Output:
    room = ceildiv(forward.o.shape[2], _ALIGNMENT) * _ALIGNMENT
    if cu_seqlens is not None:
        room += _ALIGNMENT * cu_seqlens.max_shape[0]
    return tk.Output((*forward.o.shape[:2], _ROWS, room), dtypes.float32)


def _own_stats(stats: tk.Global, scores: Scores) -> tk.Global:
    """[rows, queries], of one head of one sequence."""
    if not scores.queries.is_packed:
        return stats[scores.batch, scores.head]
    start = scores.queries.first_slot(_ALIGNMENT) * _ALIGNMENT
    return stats[scores.batch, scores.head, :, start : start + scores.query_count]


@tk.kernel(independent=2, whole=["cu_seqlens"], runtime={"*": (0, 2), "stats": (0, 3)})
def attention_prepare(
    ker: tk.Block,
    stats: tk.Global,
    sink_terms: tk.Global | None,
    forward: Outputs[tk.Global],
    do: tk.Global,
    lse_grad: tk.Global | None,
    q_offset: tk.Global | None,
    cu_seqlens: tk.Global | None,
) -> None:
    """delta = sum(o * do) - lse_grad,  and each query's term of its sink's gradient,  -delta * the sink's weight.

    A job is a few queries. It puts their statistics side by side in `stats`. The first job of each sequence also
    notes whether any query has an offset, so that the note needs neither atomics nor zeroing.
    """
    o = forward.o
    queries_alone = Inputs(o, o, o, q_offset=q_offset)
    for scores, rows in Jobs(ker, Scoring(1.0), queries_alone, cu_seqlens).by_queries(COPIED_ROWS, persistent=False):
        own = _own_stats(stats, scores)
        out = ker.load(scores.of_queries(o)[rows, head_span(o)], wide=True)
        delta = (out * scores.of_queries(do)[rows, head_span(o)]).sum(1)
        if lse_grad is not None:
            delta -= scores.of_queries(lse_grad)[rows]
        log_total = delta.like(scores.of_queries(forward.log_total)[rows])
        blind = log_total == -math.inf
        delta = tk.where(blind, 0, delta)
        offsets = scores.of_queries(forward.offset)
        own[_DELTA, rows] = delta
        own[_LOG_TOTAL, rows] = tk.where(blind, math.inf, log_total)  # so that a query that saw no key gets no weights
        own[_OFFSET, rows] = delta.like(offsets[rows])
        if sink_terms is not None and forward.sink_weight is not None:
            scores.of_queries(sink_terms)[rows] = -delta * scores.of_queries(forward.sink_weight)[rows]
        with ker.when(rows.start == 0):
            own[_ANY_OFFSET, tk.Span(0, 1)] = _largest_magnitude(ker, offsets, scores.query_count)


def _largest_magnitude(ker: tk.Block, vector: tk.Global, length: tk.Int) -> tk.RegisterTile:
    largest = ker.zeros(1, _SCANNED, wide=1)
    for span in ker.range(tk.blocks(length, _SCANNED)):
        part = ker.load(vector[None, span], wide=1)
        largest.assign(tk.maximum(largest, tk.maximum(part, -part)))
    return largest.max(1)


class SoftmaxGradient:
    """For one head of one sequence:  p = exp2(factor * (logits - offset) - log_total),  ds = p * (dp - delta).

    A kernel loads a patch's part of each vector in `stats`, and passes those tiles back. Offsets are nearly always 0,
    so they are read only in a branch, which a head without any never takes. Where a wait for them would also be one
    for the stream's loads, they are among the `stats`.
    """

    def __init__(self, scores: Scores, stats: tk.Global):
        own = _own_stats(stats, scores)
        self.stats = [own[_DELTA], own[_LOG_TOTAL]]
        if is_amd(scores.ker.target):
            self.stats.append(own[_OFFSET])
        self._scores = scores
        self._offsets = own[_OFFSET]
        self._any_offset = own[_ANY_OFFSET, tk.Span(0, 1)].item() != 0

    def of_logits(
        self, products: tk.RegisterTile, weight_grads: tk.RegisterTile, patch: Patch, stats: Sequence[tk.Tile]
    ) -> tuple[tk.RegisterTile, tk.RegisterTile, Unhooked]:
        """The weights that forward applied, the logits' gradient, and the hooks' inputs. It overwrites `products`."""
        scores = self._scores
        delta, log_total, *loaded = stats
        unhooked = scores.logits(products, patch)
        with scores.ker.when(self._any_offset):
            products -= loaded[0] if loaded else patch.oriented(self._offsets[patch.rows])
        weights = tk.exp2(products * scores.factor - log_total)
        logit_grads = weights * (scores.dropped(weight_grads, patch) - delta)
        return scores.dropped(weights, patch), logit_grads, unhooked

    def of_scaled_products(
        self, products: tk.RegisterTile, weight_grads: tk.RegisterTile, patch: Patch, stats: Sequence[tk.Tile]
    ) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        """The weights, and the gradient taken back through both hooks."""
        weights, grads, unhooked = self.of_logits(products, weight_grads, patch, stats)
        grads = self.through(self._scores.scoring.score_mod, grads, unhooked.score_mod, patch)
        return weights, self.through(self._scores.scoring.softcap, grads, unhooked.softcap, patch)

    def through(
        self, hook: tk.Inlined | None, grads: tk.RegisterTile, given: tk.RegisterTile | None, patch: Patch
    ) -> tk.RegisterTile:
        """From the gradient of a hook's result to that of the scores that it was `given`."""
        return grads if hook is None else self.times(hook.derivative(SCORE), grads, given, patch)

    def times(
        self, derivative: tk.Inlined, grads: tk.RegisterTile, given: tk.RegisterTile | None, patch: Patch
    ) -> tk.RegisterTile:
        if (constant := derivative.constant) is not None:
            return grads if constant == 1 else grads * constant
        slopes = derivative(self._scores.hook_arguments(patch, given), self._scores.closed.score)
        found: tk.RegisterTile = tk.where(grads == 0, 0.0, grads * slopes)  # a hidden score's slope may be NaN
        return found
