"""Attention as an op: which kernels make its results, and which its gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..repack import loadable
from .arguments import check_differentiable
from .backward import attention_backward, attention_finish, attention_query_backward, operand_dtype
from .bias_backward import attention_bias_backward, attention_sink_backward
from .decode import in_parts
from .forward import empty_outputs, in_one_sweep, rescales_queries
from .scores import Scoring, is_bias
from .softmax_backward import attention_prepare, empty_stats
from .tensors import Inputs, KeyGrads, Outputs
from .tiles import dq_sum_order


class Results(NamedTuple):
    """Also their gradients, of which either may be None."""

    o: Tensor
    lse: Tensor | None


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    sinks: Tensor | None
    cu_seqlens: Tensor | None
    block_table: Tensor | None
    forward: Outputs[Tensor]


@tk.op
def attention(
    inputs: Inputs[Tensor],
    sinks: Tensor | None,
    cu_seqlens: Tensor | None,
    block_table: Tensor | None,
    *,
    scoring: Scoring,
    with_lse: bool,
) -> tuple[Results, Saved]:
    return forward_pass(inputs, sinks, cu_seqlens, block_table, scoring=scoring, with_lse=with_lse)


@attention.gradient
def _gradient(
    grads: Results, saved: Saved, *, scoring: Scoring, with_lse: bool
) -> dict[str, Inputs[Tensor] | Tensor | None]:
    return dict(zip(("inputs", "sinks"), backward_pass(grads, saved, scoring), strict=True))


def forward_pass(
    inputs: Inputs[Tensor],
    sinks: Tensor | None,
    cu_seqlens: Tensor | None,
    block_table: Tensor | None = None,
    *,
    scoring: Scoring,
    with_lse: bool,
) -> tuple[Results, Saved]:
    outputs = empty_outputs(inputs, sinks, with_lse=with_lse)
    found = in_parts(outputs, inputs, sinks, block_table, scoring) if cu_seqlens is None else None
    if found is None:
        found = in_one_sweep(outputs, inputs, sinks, cu_seqlens, block_table, scoring)
    return Results(found.o, found.lse), Saved(inputs, sinks, cu_seqlens, block_table, found._replace(lse=None))


def backward_pass(grads: Results, saved: Saved, scoring: Scoring) -> tuple[Inputs[Tensor], Tensor | None]:
    """The gradients of the inputs and of the sinks."""
    inputs, sinks, cu_seqlens, block_table, forward = saved
    check_differentiable(inputs, block_table)
    q, k, v, mask = inputs.q, inputs.k, inputs.v, inputs.mask
    do = forward.o.const_like(0) if grads.o is None else grads.o.cast(forward.o.dtype)
    target = tk.target_for(q.device)
    dtype = operand_dtype(target, scoring, inputs, do)
    if rescales_queries(scoring, inputs) or (not scoring.tf32 and dtype != target.operand_dtype(q.dtype, k.dtype)):
        # Backward will round q and k otherwise than forward did, and its weights must still sum to 1.
        again = empty_outputs(inputs, sinks, with_lse=False)
        forward = in_one_sweep(again, inputs, sinks, cu_seqlens, None, replace(scoring, key_dtype=dtype))

    terms = None if sinks is None else tk.Output(q.shape[:3], dtypes.float32)
    stats, *sink_terms = attention_prepare(
        empty_stats(forward, cu_seqlens), terms, forward, do, grads.lse, inputs.q_offset, cu_seqlens
    )
    repacked = inputs._replace(q=loadable(q, dtype, k), k=loadable(k, dtype, q), v=loadable(v, dtype, q))
    operands = (loadable(do, dtype, k), stats, repacked, cu_seqlens)

    outputs = KeyGrads(tk.Output.like(k), tk.Output.like(v))
    if scoring.deterministic:
        (key_grads,) = attention_backward(outputs, None, *operands, scoring=scoring)
        (dq,) = attention_query_backward(tk.Output.like(q), *operands, scoring=scoring)
    else:
        zeros = tk.Output(q.shape, dtypes.float32, zeroed=True, order=dq_sum_order(target))
        key_grads, dq_sum = attention_backward(outputs, zeros, *operands, scoring=scoring)
        (dq,) = attention_finish(tk.Output.like(q), dq_sum, scale=scoring.scale)

    bias_grad = sink_grad = None
    if mask is not None and is_bias(mask):
        (bias_grad,) = attention_bias_backward(tk.Output(mask.shape, mask.dtype), *operands, scoring=scoring)
    if sinks is not None:
        (sink_grad,) = attention_sink_backward(tk.Output(sinks.shape, dtypes.float32), *sink_terms)
    return Inputs(dq, key_grads.k, key_grads.v, bias_grad), sink_grad
