"""The gradients of q, k and v for head dims over 256, whose rows no block can hold.

A job finds a slice of the head dim, and computes each patch of scores again for it. Nothing uses atomics.
"""

from __future__ import annotations

import tinytk as tk

from . import work
from .backward import operand_dtype
from .jobs import Jobs
from .patches import recomputed
from .scores import Patch
from .scoring import Scoring
from .softmax_backward import SoftmaxGradient
from .sweeps import spans
from .tensors import WHOLE, Inputs, KeyGrads, runtime_axes
from .tiles import padded, wide_tiles, widest_head


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(stats=(0, 3)), operations=work.products(2, 2))
def attention_wide_backward(
    ker: tk.Block,
    grads: KeyGrads[tk.Global],
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """dv = p.T @ do,  dk = scale * ds.T @ q."""
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    tile = ker.choose(*wide_tiles(ker.target))
    ker.launch(tile.warps)
    slices = tk.blocks(widest_head(inputs.k, inputs.v), tile.width)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens)
    for first, cols, part in jobs.by_keys_and_splits(tile.held, slices.count):
        dims = slices[part]
        key_grads, value_grads = ker.zeros(cols.size, dims.size), ker.zeros(cols.size, dims.size)
        for scores in jobs.heads_of_group(first):
            softmax = SoftmaxGradient(scores, stats)
            q, out_grads = (padded(scores.of_queries(x), dtype) for x in (inputs.q, do))
            for rows in spans(ker, scores.query_steps(cols, tile.swept)):
                patch = Patch(rows, cols, transposed=True)
                weights, score_grads = softmax.of_scaled_products(*recomputed(scores, softmax, patch, do, dtype))
                with ker.fetch(q[rows, dims], out_grads[rows, dims]) as (q_tile, do_tile):
                    ker.mma(weights.cast(dtype), do_tile, into=value_grads)
                    ker.mma(score_grads.cast(dtype), q_tile, into=key_grads)
        first.of_keys(grads.v)[cols, dims] = value_grads
        first.of_keys(grads.k)[cols, dims] = key_grads * scoring.scale


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(stats=(0, 3)), operations=work.products(2, 1))
def attention_wide_query_backward(
    ker: tk.Block,
    dq: tk.Global,
    do: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    scoring: Scoring,
) -> None:
    """dq = scale * ds @ k. With one result, a slice can be twice as wide."""
    dtype = operand_dtype(ker.target, scoring, inputs, do)
    tile = ker.choose(*wide_tiles(ker.target))
    ker.launch(tile.warps)
    slices = tk.blocks(inputs.q.shape[3], 2 * tile.width)
    for scores, rows, part in Jobs(ker, scoring, inputs, cu_seqlens).by_queries_and_splits(tile.held, slices.count):
        dims = slices[part]
        query_grads = ker.zeros(rows.size, dims.size)
        softmax = SoftmaxGradient(scores, stats)
        for cols in spans(ker, scores.key_steps(rows, tile.swept)):
            _, score_grads = softmax.of_scaled_products(*recomputed(scores, softmax, Patch(rows, cols), do, dtype))
            with ker.fetch(padded(scores.of_seen_keys(inputs.k), dtype)[cols, dims]) as keys:
                ker.mma(score_grads.cast(dtype), keys, into=query_grads)
        scores.of_queries(dq)[rows, dims] = query_grads * scoring.scale
