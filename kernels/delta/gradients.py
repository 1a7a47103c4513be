"""The backward pass: which kernels it launches, and on what."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype
from ..segments import Timeline
from .arguments import Entry, History, Inputs, Prepared, Recurrence, has_channel_gates
from .channel_backward import delta_channel_backward
from .finish import delta_finish
from .head_backward import delta_key_backward
from .key_backward import Given, KeyGrads
from .passes import Swept, delta_backward, delta_forward
from .prepare import prepared_for, slots_shape
from .products import is_rounded, parts_output
from .summaries import entry_states
from .tiles import Schedule, padded, timeline_of


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    prepared: Prepared[Tensor] | None  # None if it is to be computed again
    entry: Entry[Tensor]
    cu_seqlens: Tensor | None


def gradients(
    do: Tensor | None, final_grad: Tensor | None, saved: Saved, recurrence: Recurrence, schedule: Schedule
) -> tuple[Inputs[Tensor], Tensor | None]:
    """Those of the inputs, and of the initial state. A kernel runs only if a gradient that needs it is used."""
    inputs, prepared, entry, cu_seqlens = saved
    q, k, v, _, _ = inputs
    do = v.const_like(0).cast(q.dtype) if do is None else do.cast(q.dtype)
    if prepared is None:
        prepared = prepared_for(inputs, cu_seqlens, recurrence)
    timeline = timeline_of(k, cu_seqlens, schedule)
    dtype = gradient_dtype(tk.target_for(q.device), q.dtype, k.dtype, v.dtype)

    outputs = Swept(history=_history(saved, recurrence, dtype))
    (forward,) = delta_forward(
        outputs, inputs, prepared, entry, timeline, recurrence=recurrence, widest=schedule.widest
    )

    initial = entry.per_sequence
    outputs = Swept(
        tokens=_gradient_of(v, saved),
        state=None if initial is None else tk.Output(initial.shape, initial.dtype),
        history=_history(saved, recurrence, dtype),
    )
    reverse_entry = entry_states(inputs, prepared, final_grad, timeline, recurrence, schedule, do)
    (reverse,) = delta_backward(
        outputs, inputs, do, prepared, reverse_entry, timeline, recurrence=recurrence, widest=schedule.widest
    )

    dq, dk, dbeta, dg = _key_grads(Given(do, forward.history, reverse.history), prepared.table, saved, recurrence)
    return Inputs(dq, dk, reverse.tokens, dbeta, dg), reverse.state


def _key_grads(given: Given[Tensor], tables: Tensor, saved: Saved, recurrence: Recurrence) -> KeyGrads[Tensor]:
    q, k, v, beta, g = saved.inputs
    timeline = Timeline(saved.cu_seqlens)
    needs_finishing = recurrence.normalize or k.shape[1] != v.shape[1]

    def per_head(x: Tensor) -> tk.Output:
        return tk.Output((*v.shape[:3], x.shape[3]), dtypes.float32) if needs_finishing else _gradient_of(x, saved)

    def finished(grad: Tensor, x: Tensor) -> Tensor:
        (dx,) = delta_finish(_gradient_of(x, saved), grad, x, timeline, normalize=recurrence.normalize)
        return dx

    outputs = KeyGrads(
        per_head(q), per_head(k), _gradient_of(beta, saved), None if g is None else _gradient_of(g, saved)
    )
    kernel = delta_channel_backward if has_channel_gates(saved.inputs) else delta_key_backward
    (grads,) = kernel(outputs, saved.inputs, given, tables, timeline, recurrence=recurrence)
    return grads._replace(q=finished(grads.q, q), k=finished(grads.k, k)) if needs_finishing else grads


def _gradient_of(x: Tensor, saved: Saved) -> tk.Output:
    """No job visits the padding after packed sequences."""
    return tk.Output.like(x, zeroed=saved.cu_seqlens is not None)


def _history(saved: Saved, recurrence: Recurrence, dtype: DType) -> History[tk.Output]:
    _, k, v, _, _ = saved.inputs
    rows = *slots_shape(v, saved.cu_seqlens, recurrence), v.max_shape[3]
    tokens = parts_output((*rows, recurrence.chunk), dtype, two_parts=is_rounded(dtype))
    return History(tk.Output((*rows, padded(k.max_shape[3])), dtype), tokens)
