"""The op that has the gradient, and which kernels its forward pass launches."""

from __future__ import annotations

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..sizes import Size, is_one
from .arguments import Entry, Inputs, Recurrence, has_channel_gates, heads_of
from .gradients import Saved, gradients
from .passes import Swept, delta_forward
from .prepare import prepared_for
from .step import delta_step
from .summaries import entry_states
from .tiles import Schedule, bounded_dtype, chunk_size, schedule_for, timeline_of


def chunkwise(
    inputs: Inputs[Tensor],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    scale: float,
    normalize_qk: bool = False,
    dtype: DType,
    final_shape: tuple[int, ...] | None,
) -> tuple[Tensor, Tensor | None]:
    """The output in `dtype`, and the final state, for checked arguments with heads before time."""
    q, k, v, beta, _ = inputs
    target = tk.target_for(q.device)
    batch, value_heads, length, value_dim = v.max_shape
    heads = heads_of(inputs)
    cancels = target.is_gpu and beta is not None  # as products.py explains
    rounds_keys = has_channel_gates(inputs)  # once decayed, to float16; other operands need no more bits than those
    operands = bounded_dtype(target) if cancels and rounds_keys else target.operand_dtype(q.dtype, k.dtype)
    recurrence = Recurrence(
        dtype=operands,
        two_parts=operands == dtypes.bfloat16 if rounds_keys else cancels,
        chunk=chunk_size(target, k.max_shape[3]),
        scale=scale,
        normalize=normalize_qk,
        sharers=heads // value_heads if heads else 1,
    )
    sequences = batch if cu_seqlens is None else cu_seqlens.max_shape[0] - 1
    schedule = schedule_for(target, sequences, heads, length, value_dim, packed=cu_seqlens is not None)
    return _recur(
        inputs, initial, cu_seqlens, recurrence=recurrence, schedule=schedule, dtype=dtype, final_shape=final_shape
    )


@tk.op
def _recur(
    inputs: Inputs[Tensor],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    recurrence: Recurrence,
    schedule: Schedule,
    dtype: DType,
    final_shape: tuple[int, ...] | None,
) -> tuple[tuple[Tensor, Tensor | None], Saved]:
    packed = cu_seqlens is not None
    model = inputs.v if recurrence.sharers == 1 else inputs.q  # of the layout: one that has every head
    outputs = Swept(
        tokens=tk.Output.like(model, shape=_output_shape(inputs), dtype=dtype, zeroed=packed),
        state=None if final_shape is None else tk.Output(final_shape, dtypes.float32),
    )
    if is_one(inputs.v.shape[2]) and not packed:
        (found,) = delta_step(outputs, inputs, initial, recurrence=recurrence)
        return (found.tokens, found.state), Saved(inputs, None, Entry(initial), cu_seqlens)

    prepared = prepared_for(inputs, cu_seqlens, recurrence)
    timeline = timeline_of(inputs.k, cu_seqlens, schedule)
    entry = entry_states(inputs, prepared, initial, timeline, recurrence, schedule)
    (found,) = delta_forward(outputs, inputs, prepared, entry, timeline, recurrence=recurrence, widest=schedule.widest)
    kept = prepared if prepared.decayed is None else None  # decayed operands would double what is saved
    return (found.tokens, found.state), Saved(inputs, kept, entry, cu_seqlens)


@_recur.gradient
def _recur_gradient(
    grads: tuple[Tensor | None, Tensor | None],
    saved: Saved,
    *,
    recurrence: Recurrence,
    schedule: Schedule,
    dtype: DType,
    final_shape: tuple[int, ...] | None,
) -> dict[str, Inputs[Tensor | None] | Tensor | None]:
    do, final_grad = grads
    if do is None:
        do = Tensor.zeros(*_output_shape(saved.inputs), dtype=dtype, buffer=False)
    input_grads, initial_grad = gradients(do.cast(dtype), final_grad, saved, recurrence, schedule)
    return {"inputs": input_grads, "initial": initial_grad}


def _output_shape(inputs: Inputs[Tensor]) -> tuple[Size, ...]:
    batch, _, length, value_dim = inputs.v.shape
    return batch, heads_of(inputs), length, value_dim
