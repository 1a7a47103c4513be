"""Attention as an op: which kernels make its results, and which its gradients."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..closed import gradient_outputs
from ..repack import loadable
from .arguments import check_differentiable
from .backward import (
    attention_backward,
    attention_finish,
    attention_query_backward,
    attention_sum_splits,
    operand_dtype,
)
from .bias_backward import attention_bias_backward, attention_sink_backward
from .closed_backward import attention_closed_backward
from .decode import in_parts
from .forward import empty_outputs, in_one_sweep, rescales_queries
from .scoring import Scoring, is_bias
from .skipping import with_visits
from .softmax_backward import attention_prepare, empty_stats
from .tensors import Closed, Inputs, KeyGrads, Outputs
from .tiles import WIDEST_USUAL_HEAD, dq_sum_order, group_splits, has_short_sweeps, widest_head
from .wide_backward import attention_wide_backward, attention_wide_query_backward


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


class _Operands(NamedTuple):
    """What each of backward's kernels reads."""

    do: Tensor
    stats: Tensor
    inputs: Inputs[Tensor]
    cu_seqlens: Tensor | None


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
    shift = inputs.q_offset if inputs.key_bounds is None else None  # of the queries, among what cu_seqlens divides
    stats, *sink_terms = attention_prepare(
        empty_stats(forward, cu_seqlens), terms, forward, do, grads.lse, shift, cu_seqlens
    )
    repacked = inputs._replace(q=loadable(q, dtype, k), k=loadable(k, dtype, q), v=loadable(v, dtype, q))
    operands = _Operands(loadable(do, dtype, k), stats, repacked._replace(visits=None, key_visits=None), cu_seqlens)
    dq, key_grads = _token_gradients(inputs, operands, scoring)

    bias_grad = sink_grad = None
    if mask is not None and is_bias(mask):
        (bias_grad,) = attention_bias_backward(tk.Output(mask.shape, mask.dtype), *operands, scoring=scoring)
    if sinks is not None:
        (sink_grad,) = attention_sink_backward(tk.Output(sinks.shape, dtypes.float32), *sink_terms)
    return Inputs(dq, key_grads.k, key_grads.v, bias_grad, closed=_closed_gradients(operands, scoring)), sink_grad


def _token_gradients(like: Inputs[Tensor], operands: _Operands, scoring: Scoring) -> tuple[Tensor, KeyGrads[Tensor]]:
    dq = tk.Output.like(like.q)
    by_keys = _with_lists(like, operands, scoring, by_keys=True)
    if widest_head(like.k, like.v) > WIDEST_USUAL_HEAD:
        by_queries = _with_lists(like, operands, scoring, by_keys=False)
        (key_grads,) = attention_wide_backward(_key_outputs(like), *by_keys, scoring=scoring)
        return attention_wide_query_backward(dq, *by_queries, scoring=scoring)[0], key_grads
    if scoring.deterministic:
        by_queries = _with_lists(like, operands, scoring, by_keys=False)
        (key_grads,) = _sweep_by_keys(like, by_keys, None, scoring)
        return attention_query_backward(dq, *by_queries, scoring=scoring)[0], key_grads
    zeros = tk.Output(dq.shape, dtypes.float32, zeroed=True, order=dq_sum_order(tk.target_for(like.q.device)))
    key_grads, dq_sum = _sweep_by_keys(like, by_keys, zeros, scoring)
    return attention_finish(dq, dq_sum, scale=scoring.scale)[0], key_grads


def _with_lists(like: Inputs[Tensor], operands: _Operands, scoring: Scoring, *, by_keys: bool) -> _Operands:
    """Of the blocks that masks leave."""
    visits = with_visits(like, operands.cu_seqlens, None, scoring, by_keys=by_keys).visits
    return operands._replace(inputs=operands.inputs._replace(visits=visits))


def _sweep_by_keys(
    like: Inputs[Tensor], operands: _Operands, dq_sum: tk.Output | None, scoring: Scoring
) -> tuple[Any, ...]:
    """The gradients of k and v, and then `dq_sum` if there is one."""
    target, dim = tk.target_for(like.q.device), widest_head(like.k, like.v)
    short = has_short_sweeps(target, dim, like.q.shape[2], is_triangular=scoring.is_triangular)
    if (parts := _split_outputs(like, scoring)) is None:
        return attention_backward(_key_outputs(like), None, dq_sum, *operands, scoring=scoring, short=short)
    of_splits, *others = attention_backward(None, parts, dq_sum, *operands, scoring=scoring, short=short)
    return *attention_sum_splits(_key_outputs(like), of_splits), *others


def _key_outputs(like: Inputs[Tensor]) -> KeyGrads[tk.Output]:
    return KeyGrads(tk.Output.like(like.k), tk.Output.like(like.v))


def _split_outputs(like: Inputs[Tensor], scoring: Scoring) -> KeyGrads[tk.Output] | None:
    batch, key_heads, keys, _ = like.k.max_shape
    if key_heads == 1 and any(isinstance(x.device, tuple) for x in (like.q, like.k, like.v)):
        return None  # devices may divide that one group among themselves
    group, target = like.q.max_shape[1] // max(key_heads, 1), tk.target_for(like.q.device)
    dim = widest_head(like.k, like.v)
    splits = group_splits(target, batch * key_heads, keys, dim, group, is_triangular=scoring.is_triangular)
    if splits == 1:
        return None
    return KeyGrads(*(tk.Output((*x.shape[:3], splits, x.shape[3]), dtypes.float32) for x in (like.k, like.v)))


def _closed_gradients(operands: _Operands, scoring: Scoring) -> Closed[Any] | None:
    if scoring.score_mod is None or operands.inputs.closed is None:
        return None
    outputs = enumerate(gradient_outputs(scoring.score_mod, operands.inputs.closed.score))
    found = (
        x and attention_closed_backward(x, *operands, scoring=scoring, tensor=slot)[0][0, 0] for slot, x in outputs
    )
    return Closed(score=tuple(found))
