"""The backward pass: which kernels it launches, and on what."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, cast

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import gradient_dtype
from ..segments import Timeline
from .arguments import Entry, History, Inputs, Prepared, Recurrence, has_channel_gates, heads_of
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


@dataclass(frozen=True)
class _Gradient:
    """One input's. If it needs finishing, a kernel first finds it for each head of the output, in float32."""

    x: Tensor | None
    heads: int
    cu_seqlens: Tensor | None = None
    normalized: bool = False

    @property
    def output(self) -> tk.Output | None:
        if self.x is None:
            return None
        if self._needs_finishing(self.x):
            return tk.Output((self.x.shape[0], self.heads, *self.x.shape[2:]), dtypes.float32)
        return self._like(self.x)

    def finished(self, found: Tensor | None) -> Tensor | None:
        if self.x is None or not self._needs_finishing(self.x):
            return found
        (dx,) = delta_finish(self._like(self.x), found, self.x if self.normalized else None, Timeline(self.cu_seqlens))
        return cast(Tensor, dx)

    def _needs_finishing(self, x: Tensor) -> bool:
        return self.normalized or x.max_shape[1] != self.heads

    def _like(self, x: Tensor) -> tk.Output:
        return tk.Output.like(x, zeroed=self.cu_seqlens is not None)  # no job visits the padding


def gradients(
    do: Tensor, final_grad: Tensor | None, saved: Saved, recurrence: Recurrence, schedule: Schedule
) -> tuple[Inputs[Tensor | None], Tensor | None]:
    """Those of the inputs, and of the initial state. A kernel runs only if a gradient that needs it is used."""
    inputs, prepared, entry, cu_seqlens = saved
    if prepared is None:
        prepared = prepared_for(inputs, cu_seqlens, recurrence)
    timeline = timeline_of(inputs.k, cu_seqlens, schedule)
    heads = heads_of(inputs)
    dq, dk = (_Gradient(x, heads, cu_seqlens, recurrence.normalize) for x in (inputs.q, inputs.k))
    dv, dbeta, dg = (_Gradient(x, heads, cu_seqlens) for x in (inputs.v, inputs.beta, inputs.g))
    dinitial = _Gradient(entry.per_sequence, heads)
    dtype = gradient_dtype(tk.target_for(inputs.q.device), do.dtype, inputs.k.dtype, inputs.v.dtype)
    options = {"recurrence": recurrence, "widest": schedule.widest}

    history = _history(saved, recurrence, dtype, with_tokens=True)
    (forward,) = delta_forward(Swept(history=history), inputs, prepared, entry, timeline, **options)

    history = _history(saved, recurrence, dtype, with_tokens=inputs.beta is not None)
    outputs = Swept(dv.output, dinitial.output, history)
    reverse_entry = entry_states(inputs, prepared, final_grad, timeline, recurrence, schedule, do)
    (reverse,) = delta_backward(outputs, inputs, do, prepared, reverse_entry, timeline, **options)

    kernel = delta_channel_backward if has_channel_gates(inputs) else delta_key_backward
    key_outputs = KeyGrads(dq.output, dk.output, dbeta.output, dg.output)
    given = Given(do, forward.history, reverse.history)
    (found,) = kernel(key_outputs, inputs, given, prepared.table, Timeline(cu_seqlens), recurrence=recurrence)

    input_grads = Inputs(
        dq.finished(found.q), dk.finished(found.k), dv.finished(reverse.tokens), found.beta, dg.finished(found.g)
    )
    return input_grads, dinitial.finished(reverse.state)


def _history(saved: Saved, recurrence: Recurrence, dtype: DType, *, with_tokens: bool) -> History[tk.Output]:
    _, k, v, beta, _ = saved.inputs
    rows = *slots_shape(saved.inputs, saved.cu_seqlens, recurrence), v.max_shape[3]
    tokens = parts_output((*rows, recurrence.chunk), dtype, two_parts=beta is not None and is_rounded(dtype))
    return History(tk.Output((*rows, padded(k.max_shape[3])), dtype), tokens if with_tokens else None)
