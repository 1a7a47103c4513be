"""The gradients of q, k and v. With p the softmax weights, dp = do @ v.T and ds = p * (dp - delta)."""

from __future__ import annotations

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype
from ..sizes import at_least, is_one
from . import work
from .backward_sweeps import KeyBlock, Queries, sweep_queries
from .jobs import Jobs
from .scores import Patch
from .scoring import Scoring
from .softmax_backward import SoftmaxGradient
from .sweeps import pipeline
from .tensors import WHOLE, Inputs, KeyGrads, runtime_axes
from .tiles import COPIED_ROWS, backward_tiles, head_span, padded, query_backward_tiles, widest_head

_SUMMED_ROWS = 16


def operand_dtype(
    target: tk.Target, scoring: Scoring, inputs: Inputs[Tensor] | Inputs[tk.Global], do: Tensor | tk.Global
) -> DType:
    """Of all of backward's products."""
    if scoring.tf32:
        return dtypes.float32
    return gradient_dtype(target, inputs.q.dtype, inputs.k.dtype, inputs.v.dtype, do.dtype)


def _operations(*arguments: object, scoring: Scoring, **_: object) -> int:
    count = work.products(2, 2) if scoring.deterministic else work.BACKWARD  # without dq, or with it
    return count(*arguments, scoring=scoring)


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(stats=(0, 3), parts=(0, 2, 3)), operations=_operations)
def attention_backward(
    ker: tk.Block,
    grads: KeyGrads[tk.Global] | None,
    parts: KeyGrads[tk.Global] | None,
    dq_sum: tk.Global | None,
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
    short: bool,
) -> None:
    """dv = p.T @ do,  dk = scale * ds.T @ q,  dq_sum += ds @ k.

    A job holds a block of keys, and sweeps the queries of each head that reads them, with five products a step.
    Jobs add into `dq_sum` atomically. With `parts` in place of `grads`, jobs divide those heads too.
    """
    q, k, v = inputs.q, inputs.k, inputs.v
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    heavy, is_split = scoring.is_heavy(inputs.mask), parts is not None
    is_shifted = cu_seqlens is not None or inputs.q_offset is not None
    is_batched = not is_one(q.shape[0])  # a batch of 1 is compiled in
    dim = widest_head(k, v)
    crowded = is_shifted or (is_split and is_batched and dim > 64)
    candidates = backward_tiles(ker.target, dim, heavy, scoring.has_hooks, short=short, crowded=crowded)
    tile = ker.choose(*candidates)
    ker.launch(tile.warps)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens)
    out = grads or parts
    assert out is not None
    splits = at_least(out.k.shape[3], 1) if is_split else 1
    for first, cols, split in jobs.by_keys_and_splits(tile.cols, splits):
        key_grads = ker.zeros(tile.cols, head_span(k).size)
        value_grads = ker.zeros(tile.cols, head_span(v).size)
        own_keys = padded(first.of_seen_keys(k), dtype)[cols]
        own_values = padded(first.of_seen_keys(v), dtype)[cols]
        with ker.fetch(own_keys, own_values, stages=tile.held_stages) as (keys, values):
            for scores in jobs.heads_of_group(first, split if is_split else 0, splits):
                softmax = SoftmaxGradient(scores, stats)
                queries = Queries(
                    q=padded(scores.of_queries(q), dtype),
                    do=padded(scores.of_queries(do), dtype),
                    stats=softmax.stats,
                    dq_sum=None if dq_sum is None else scores.of_queries(dq_sum)[:, head_span(q)],
                )
                sweep_queries(
                    ker,
                    tile,
                    KeyBlock(keys, values, key_grads, value_grads),
                    queries,
                    scores.query_steps(cols, tile.rows),
                    lambda products, weight_grads, rows, row_stats: softmax.of_scaled_products(
                        products, weight_grads, Patch(rows, cols, transposed=True), row_stats
                    ),
                )
        own = cols, *[split] * is_split
        first.of_keys(out.v)[*own, head_span(v)] = value_grads
        first.of_keys(out.k)[*own, head_span(k)] = key_grads * scoring.scale


@tk.kernel(independent=2, runtime={"grads": (0, 2), "parts": (0, 2, 3)})
def attention_sum_splits(ker: tk.Block, grads: KeyGrads[tk.Global], parts: KeyGrads[tk.Global]) -> None:
    """grads = the sum of parts, [batch, key heads, keys, splits, dim], in a fixed order."""
    batches, heads, keys, splits, _ = parts.k.shape
    for batch, head, rows in ker.work(batches, heads, tk.blocks(keys, _SUMMED_ROWS), persistent=False):
        totals = [ker.zeros(rows.size, head_span(x).size, wide=4) for x in grads]
        for split in ker.range(splits):
            for total, x in zip(totals, parts, strict=True):
                total += ker.load(x[batch, head, rows, split, head_span(x)], wide=4)
        for total, x in zip(totals, grads, strict=True):
            x[batch, head, rows, head_span(x)] = total


@tk.kernel(independent=2, runtime=(0, 2))
def attention_finish(ker: tk.Block, dq: tk.Global, dq_sum: tk.Global, *, scale: float) -> None:
    """dq = scale * dq_sum, in q's dtype and layout. A job is a few rows."""
    for batch, head, rows in ker.work(*dq.shape[:2], tk.blocks(dq.shape[2], COPIED_ROWS), persistent=False):
        here = (batch, head, rows, head_span(dq))
        dq[here] = ker.load(dq_sum[here], wide=True) * scale


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(stats=(0, 3)), operations=work.products(2, 1))
def attention_query_backward(
    ker: tk.Block,
    dq: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """dq = scale * ds @ k, summed in a fixed order.

    A job holds a block of queries and sweeps the keys, at the price of computing the scores once more.
    """
    q, k, v = inputs.q, inputs.k, inputs.v
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    tile = ker.choose(*query_backward_tiles(ker.target, widest_head(k, v)))
    ker.launch(tile.warps)
    for scores, rows in Jobs(ker, scoring, inputs, cu_seqlens).by_queries(tile.rows):
        query_grads = ker.zeros(tile.rows, head_span(q).size)
        softmax = SoftmaxGradient(scores, stats)
        row_stats = [ker.load(vector[rows]) for vector in softmax.stats]
        own_queries = padded(scores.of_queries(q), dtype)[rows]
        own_out_grads = padded(scores.of_queries(do), dtype)[rows]
        seen_keys = padded(scores.of_seen_keys(k), dtype)
        seen_values = padded(scores.of_seen_keys(v), dtype)
        with ker.fetch(own_queries, own_out_grads) as (queries, out_grads):
            blocks = scores.key_steps(rows, tile.cols)
            for cols, (keys, values) in pipeline(ker, blocks, seen_keys, seen_values, stages=tile.stages):
                products = ker.mma(queries, keys.T)
                weight_grads = ker.mma(out_grads, values.T)
                _, score_grads = softmax.of_scaled_products(products, weight_grads, Patch(rows, cols), row_stats)
                ker.mma(score_grads.cast(dtype), keys, into=query_grads)
        scores.of_queries(dq)[rows, head_span(q)] = query_grads * scoring.scale
