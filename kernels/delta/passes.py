"""The two sweeps: of the state, and in reverse of its gradient. recurrence.py has their formulas."""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from ..segments import Timeline
from .arguments import Entry, History, Inputs, Prepared, Recurrence, T, chunk_kernel
from .recurrence import advance, retreat
from .sweep import jobs


class Swept(NamedTuple, Generic[T]):
    tokens: T | None = None  # the output, or dv
    state: T | None = None  # the final state, or the initial one's gradient
    history: History[T] | None = None


@chunk_kernel("results.state", "entry.per_sequence")
def delta_forward(
    ker: tk.Block,
    results: Swept[tk.Global],
    inputs: Inputs[tk.Global],
    prepared: Prepared[tk.Global],
    entry: Entry[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
    widest: int,
) -> None:
    """S, O = advance(S), for each chunk. Backward runs it again for the history alone."""
    for job in jobs(ker, inputs, timeline, recurrence, widest=widest, reverse=False):
        state = job.entering_state(entry)
        for chunk, tiles in job.pipeline(inputs, inputs.v, prepared, with_queries=results.tokens is not None):
            job.remember_state(results.history, chunk, state)
            errors, out = advance(job, state, tiles, is_gated=inputs.g is not None)
            job.remember_tokens(results.history, chunk, errors)
            if results.tokens is not None and out is not None:
                job.store_tokens(results.tokens, chunk, out)
        job.store_leaving_state(results.state, state)


@chunk_kernel("results.state", "entry.per_sequence")
def delta_backward(
    ker: tk.Block,
    results: Swept[tk.Global],
    inputs: Inputs[tk.Global],
    do: tk.Global,
    prepared: Prepared[tk.Global],
    entry: Entry[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
    widest: int,
) -> None:
    """dS, dV = retreat(dS), from the last chunk to the first."""
    assert results.tokens is not None
    for job in jobs(ker, inputs, timeline, recurrence, widest=widest, reverse=True):
        state_grad = job.entering_state(entry)
        for chunk, tiles in job.pipeline(inputs, do, prepared, with_queries=True):
            job.remember_state(results.history, chunk, state_grad)
            residual_grads = retreat(job, state_grad, tiles, is_gated=inputs.g is not None)
            job.remember_tokens(results.history, chunk, residual_grads)
            job.store_tokens(results.tokens, chunk, residual_grads)
        job.store_leaving_state(results.state, state_grad)
