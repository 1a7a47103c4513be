"""Which kernels make attention's gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import round_up
from ..repack import loadable
from .backward import (
    STATS_ALIGNMENT,
    attention_backward,
    attention_finish,
    attention_prepare,
    attention_query_backward,
    operand_dtype,
)
from .bias_backward import attention_bias_backward, attention_sink_backward
from .forward import attention_forward, operand_copies
from .scores import Scoring, is_bias
from .tiles import dq_sum_order


def gradients(
    grads: Mapping[str, Tensor],
    o: Tensor,
    lse: Tensor,
    lse_residue: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    q_offset: Tensor | None,
    cu_seqlens: Tensor | None,
    seeds: Tensor | None,
    *_: Tensor | None,
    scoring: Scoring,
) -> dict[str, Tensor]:
    do = grads["o"].cast(o.dtype) if "o" in grads else o.const_like(0)
    target = tk.target_for(q.device)
    if (dtype := operand_dtype(target, q, k, v, do)) != target.operand_dtype(q.dtype, k.dtype):
        # Backward will round q and k otherwise than forward did, and its weights must still sum to 1.
        again = replace(scoring, key_dtype=dtype)
        o, lse, *residue = attention_forward(
            tk.Output.like(o),
            tk.Output.like(lse),
            None if lse_residue is None else tk.Output.like(lse),
            q,
            k,
            v,
            mask,
            sinks,
            q_offset,
            cu_seqlens,
            seeds,
            *operand_copies(q, k, v, again),
            scoring=again,
        )
        lse_residue = residue[0] if residue else None
    room = round_up(q.max_shape[2], STATS_ALIGNMENT) + (
        0 if cu_seqlens is None else STATS_ALIGNMENT * cu_seqlens.max_shape[0]
    )
    stats, *sink_terms = attention_prepare(
        tk.Output((*q.shape[:2], 2 + (lse_residue is not None), room), dtypes.float32),
        None if sinks is None else tk.Output.like(lse),
        o,
        do,
        lse,
        grads.get("lse"),
        lse_residue,
        sinks,
        q_offset,
        cu_seqlens,
    )
    shared = (
        loadable(do, dtype, k),
        stats,
        loadable(q, dtype, k),
        loadable(k, dtype, q),
        loadable(v, dtype, q),
        mask,
        q_offset,
        cu_seqlens,
        seeds,
    )
    dq_sum = (
        None if scoring.deterministic else tk.Output(q.shape, dtypes.float32, zeroed=True, order=dq_sum_order(target))
    )
    dk, dv, *summed = attention_backward(tk.Output.like(k), tk.Output.like(v), dq_sum, *shared, scoring=scoring)
    (dq,) = (
        attention_finish(tk.Output.like(q), *summed, scale=scoring.scale)
        if summed
        else attention_query_backward(tk.Output.like(q), *shared, scoring=scoring)
    )
    found = {"q": dq, "k": dk, "v": dv}
    if mask is not None and is_bias(mask):
        (found["mask"],) = attention_bias_backward(tk.Output(mask.shape, mask.dtype), *shared, scoring=scoring)
    if sinks is not None:
        (found["sinks"],) = attention_sink_backward(tk.Output(sinks.shape, dtypes.float32), *sink_terms)
    return found
