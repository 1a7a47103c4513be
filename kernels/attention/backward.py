"""Attention's backward pass: for each block of keys, one sweep over the queries, with five products a step.

With p the softmax weights:  dv = p.T @ do,  dp = do @ v.T,  ds = p * (dp - sum(o * do)),  dq = scale * ds @ k,  dk = scale * ds.T @ q.
"""
from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import round_up, shape_of
from .scores import Scores, Scoring, query_blocks
from .sweeps import LOG2_E, sweep_queries
from .tiles import backward_tiles, head_span

DELTA, LSE, RESIDUE = range(3)  # the rows of `stats`, which holds what backward needs to know about each query
_ROWS = 32  # of a tile, in the kernels that only move memory


def gradients(grads: Mapping[str, Tensor], o: Tensor, lse: Tensor, lse_residue: Tensor | None,
              q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, scoring: Scoring) -> dict[str, Tensor]:
    do, (batches, heads, length, _) = grads["o"].cast(o.dtype), shape_of(q)
    stats = tk.Output((batches, heads, 2 + (lse_residue is not None), round_up(length, 4)), dtypes.float32)  # rows of whole 16 bytes
    (stats_found,) = attention_prepare(stats, o, do, lse, lse_residue)
    dq_sum, dk, dv = attention_backward(tk.Output(shape_of(q), dtypes.float32, zeroed=True), tk.Output.like(k), tk.Output.like(v),
                                        q, k, v, mask, do, stats_found, scoring=scoring)
    found = {"q": attention_finish(tk.Output.like(q), dq_sum, scale=scoring.scale)[0], "k": dk, "v": dv}
    if mask is not None and mask.dtype != dtypes.bool:  # a kernel of its own, which never runs unless this gradient is used
        (found["mask"],) = attention_bias_backward(tk.Output(shape_of(mask), mask.dtype), q, k, v, mask, do, stats_found, scoring=scoring)
    return found


@tk.kernel
def attention_prepare(ker: tk.Block, stats: tk.Global, o: tk.Global, do: tk.Global, lse: tk.Global, lse_residue: tk.Global | None) -> None:
    for batch, head, rows in ker.work(*o.shape[:2], tk.blocks(o.shape[2], _ROWS), persistent=False):
        here = batch, head, rows, head_span(o)
        stats[batch, head, DELTA, rows] = (ker.load(o[here], wide=True) * do[here]).sum(1)
        logsumexp = ker.load(lse[batch, head, rows], wide=True)
        if lse_residue is None:
            logsumexp *= LOG2_E
        else:
            stats[batch, head, RESIDUE, rows] = ker.load(lse_residue[batch, head, rows], wide=True) * LOG2_E
        stats[batch, head, LSE, rows] = tk.where(logsumexp == -math.inf, math.inf, logsumexp)  # a query that saw no key gets no weights


def _weights(logits: tk.RegisterTile, factor: float, lse: tk.Tile, residue: tk.Tile | None = None) -> Any:
    return tk.exp2(logits * factor - lse if residue is None else (logits - lse) * factor - residue)


def _operand_dtype(target: tk.Target, *tensors: tk.Global) -> DType:
    """A float32 gradient may be of any size, so it must not be rounded to float16."""
    return target.operand_dtype(*(dtypes.bfloat16 if x.dtype == dtypes.float32 else x.dtype for x in tensors))


@tk.kernel
def attention_backward(ker: tk.Block, dq_sum: tk.Global, dk: tk.Global, dv: tk.Global, q: tk.Global, k: tk.Global, v: tk.Global,
                       mask: tk.Global | None, do: tk.Global, stats: tk.Global, *, scoring: Scoring) -> None:
    """Scores are held transposed, keys by queries, so that they are the left operand of dk's and dv's products."""
    (batches, key_heads, length, _), key_dims, value_dims = k.shape, head_span(k), head_span(v)
    tile = ker.choose(*backward_tiles(ker.target, max(key_dims.size, value_dims.size), mask is not None))
    group, dtype = q.shape[1] // key_heads, _operand_dtype(ker.target, q, k, v, do)
    ker.launch(tile.warps)

    for batch, key_head, cols in ker.work(batches, key_heads, tk.blocks(length, tile.cols), costs="falling" if scoring.causal else None):
        key_grads, value_grads = ker.zeros(tile.cols, key_dims.size), ker.zeros(tile.cols, value_dims.size)
        held = k[batch, key_head, cols, key_dims].cast(dtype), v[batch, key_head, cols, value_dims].cast(dtype)
        with ker.fetch(*held, stages=tile.held_stages) as (keys, values):
            for member in ker.range(group):
                head = key_head * group + member
                scores = Scores(ker, scoring, q, k, mask, batch, head)

                def softmax_backward(products: Any, weight_grads: Any, rows: tk.Span, delta: tk.Tile, *lse: tk.Tile) -> tuple[Any, Any]:
                    weights = _weights(scores.logits(products, cols, rows, transposed=True), scores.factor, *lse)
                    return weights, weights * (weight_grads - delta)

                sweep_queries(ker, tile, key_grads, value_grads, keys, values, q[batch, head, :, key_dims].cast(dtype),
                              do[batch, head, :, value_dims].cast(dtype), [stats[batch, head, row] for row in range(stats.shape[2])],
                              query_blocks(scoring, q.shape[2], cols, tile.rows), softmax_backward, dq_sum[batch, head, :, key_dims])
        dv[batch, key_head, cols, value_dims] = value_grads
        dk[batch, key_head, cols, key_dims] = key_grads * scoring.scale


@tk.kernel
def attention_finish(ker: tk.Block, dq: tk.Global, dq_sum: tk.Global, *, scale: float) -> None:
    for batch, head, rows in ker.work(*dq.shape[:2], tk.blocks(dq.shape[2], _ROWS), persistent=False):
        here = batch, head, rows, head_span(dq)
        dq[here] = ker.load(dq_sum[here], wide=True) * scale


@tk.kernel
def attention_bias_backward(ker: tk.Block, bias_grad: tk.Global, q: tk.Global, k: tk.Global, v: tk.Global, bias: tk.Global,
                            do: tk.Global, stats: tk.Global, *, scoring: Scoring) -> None:
    """ds, summed over the axes along which the bias is broadcast. A job owns one tile of the result and loops over those axes."""
    size, key_dims, value_dims, dtype = ker.choose(64, 32, 16), head_span(k), head_span(v), _operand_dtype(ker.target, q, k, v, do)
    axes = q.shape[0], q.shape[1], tk.blocks(q.shape[2], size), tk.blocks(k.shape[2], size)
    summed = [extent == 1 for extent in bias.shape]

    for job in ker.work(*(1 if over else axis for axis, over in zip(axes, summed, strict=True))):
        def positions(axis: int, job: Any = job) -> Any:
            return ker.range(axes[axis]) if summed[axis] else [job[axis]]

        total = ker.zeros(size, size)
        for batch, head, rows, cols in ((b, h, r, c) for b in positions(0) for h in positions(1) for r in positions(2) for c in positions(3)):
            scores, key_head = Scores(ker, scoring, q, k, bias, batch, head), head // max(q.shape[1] // k.shape[1], 1)
            delta, *lse = (stats[batch, head, row, rows] for row in range(stats.shape[2]))
            with ker.fetch(q[batch, head, rows, key_dims].cast(dtype), k[batch, key_head, cols, key_dims].cast(dtype)) as (queries, keys):
                products = ker.mma(queries, keys.T)
            with ker.fetch(do[batch, head, rows, value_dims].cast(dtype), v[batch, key_head, cols, value_dims].cast(dtype)) as (out_grads, values):
                weight_grads = ker.mma(out_grads, values.T)
            total += _weights(scores.logits(products, cols, rows), scores.factor, *lse) * (weight_grads - delta)
        total = total.sum(0) if summed[2] else total
        total = total.sum(1) if summed[3] else total
        bias_grad[job[0], job[1], *(slice(1) if summed[axis] else job[axis] for axis in (2, 3))] = total
