"""Backward's two sweeps: forward in time for dq, which rebuilds S, and in reverse for dk and dv, which builds dS.

The formulas use the decay factors of decay.py. With `normalize`, V and dO are the wider ones of normalize.py.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from ..factors import add_in_place
from ..operands import narrow
from ..segments import Timeline
from .arguments import Entry, Inputs, Recurrence, T, Writes, sweep_kernel
from .gate_backward import record_state
from .gates import gates_of
from .normalize import Denominators, SharedDenominators
from .state import State
from .sweep import Job, anticausal, causal, jobs


class QueryGrads(NamedTuple, Generic[T]):
    dq: T
    history: T | None  # of S, for the gate's gradient


class KeyValueGrads(NamedTuple, Generic[T]):
    """At least one of dk and dv."""

    dk: T | None = None
    dv: T | None = None
    history: T | None = None  # of dS, for the gate's gradient
    initial: T | None = None  # the initial state's gradient


@sweep_kernel("entry.per_sequence")
def linear_query_backward(
    ker: tk.Block,
    grads: QueryGrads[tk.Global],
    writes: Writes[tk.Global],
    do: tk.Global,
    entry: Entry[tk.Global],
    timeline: Timeline[tk.Global],
    denominators: Denominators[tk.Global] | None,
    *,
    recurrence: Recurrence,
) -> None:
    """For each chunk, from first to last:

        dQ = scale * (from_start * dO S^T + causal(between * dO V^T) K)
        S  = whole * S + (to_end * K)^T V

    The schedule is that of `linear_forward`.
    """
    k, v, g = writes
    for job in jobs(ker, recurrence, writes, timeline, reads=1, slices_keys=True):
        state = State(job, entry, value_dim=v.shape[3])
        gates = gates_of(job, g)
        shared_denominators = SharedDenominators(job, denominators)
        inverses, offsets = shared_denominators.inverses, shared_denominators.offsets
        for chunk, (keys, values, out_grads) in job.pipeline(job.keys_of(k), job.values_of(v), job.values_of(do)):
            narrowed = state.narrowed()
            ker.sync()  # every warp is done with what the last chunk shared
            score_grads = ker.mma(out_grads, values.T)
            gates.share(chunk)
            shared_denominators.share(chunk)
            entering = state.share(narrowed)
            ker.sync()
            if grads.history is not None:
                record_state(job, state, grads.history, chunk)

            dq = ker.mma(out_grads, entering.matrix.T)  # inter-chunk
            add_in_place(score_grads, offsets)  # dO's last column, times V's
            weights = narrow(causal(gates.between(score_grads)), recurrence.dtype)
            entering.finish_read(dq, gates, last=offsets)
            weights.mma(ker, keys, into=dq)  # intra-chunk
            state.update(keys, values, gates)

            dq *= recurrence.read_scale if inverses is None else inverses * recurrence.read_scale
            job.keys_of(grads.dq)[chunk] = dq


@sweep_kernel("grads.initial", "entry.per_sequence")
def linear_key_value_backward(
    ker: tk.Block,
    grads: KeyValueGrads[tk.Global],
    inputs: Inputs[tk.Global],
    do: tk.Global,
    entry: Entry[tk.Global],
    timeline: Timeline[tk.Global],
    denominators: Denominators[tk.Global] | None,
    *,
    recurrence: Recurrence,
) -> None:
    """For each chunk, from last to first, with dS the gradient of the state that leaves it:

        dV = to_end * K dS   + scale * anticausal(between^T * K Q^T) dO
        dK = to_end * V dS^T + scale * anticausal(between^T * V dO^T) Q
        dS = whole * dS + (from_start * scale * Q)^T dO

    The schedule is that of `linear_forward`, with each step done for dV and then for dK, so that one's arithmetic
    overlaps the other's products. Between them they sum over both dims of dS, so a job that gives both holds all of it.
    The scale is applied as Q is written, or if it is the recurrence's `read_scale`, to the results instead.
    """
    reads = 1 if grads.dk is None or grads.dv is None else 2
    writes = Writes(inputs.q, do, inputs.g)
    for job in jobs(ker, recurrence, writes, timeline, reads=reads, slices_keys=grads.dv is None):
        state_grad = State(job, entry, value_dim=do.shape[3])
        _sweep_in_reverse(job, state_grad, grads, inputs, do, denominators)
        if grads.initial is not None:
            state_grad.store_final(grads.initial)


def _sweep_in_reverse(
    job: Job,
    state_grad: State,
    grads: KeyValueGrads[tk.Global],
    inputs: Inputs[tk.Global],
    do: tk.Global,
    denominators: Denominators[tk.Global] | None,
) -> None:
    ker, recurrence = job.ker, job.recurrence
    gates = gates_of(job, inputs.g)
    shared_denominators = SharedDenominators(job, denominators)
    writers = shared_denominators.writers
    sources = [job.keys_of(inputs.q), job.values_of(do)]
    if grads.dv is not None:
        sources.append(job.keys_of(inputs.k))
    if grads.dk is not None:
        sources.append(job.values_of(inputs.v))

    for chunk, (queries, out_grads, *readers) in job.pipeline(*sources):
        narrowed = state_grad.narrowed()
        ker.sync()  # every warp is done with what the last chunk shared
        if grads.dv is not None:
            keys = readers[0]
            scores = ker.mma(keys, queries.T)
        if grads.dk is not None:
            values = readers[-1]
            score_grads = ker.mma(values, out_grads.T)
        gates.share(chunk)
        shared_denominators.share(chunk)
        entering = state_grad.share(narrowed)
        ker.sync()
        if grads.history is not None:
            record_state(job, state_grad, grads.history, chunk)

        if grads.dv is not None:
            dv = ker.mma(keys, entering.matrix)  # inter-chunk
        if grads.dk is not None:
            dk = ker.mma(values, entering.matrix.T)
        if grads.dv is not None:
            weights = narrow(anticausal(writers.weigh(gates.between(scores))), recurrence.dtype)
            entering.finish_read(dv, gates)
            weights.mma(ker, out_grads, into=dv)  # intra-chunk
        if grads.dk is not None:
            add_in_place(score_grads, writers.last)  # V's last column, times dO's
            weights = narrow(anticausal(writers.weigh(gates.between(score_grads))), recurrence.dtype)
            entering.finish_read(dk, gates, last=1.0)
            weights.mma(ker, queries, into=dk)
        state_grad.update(queries, out_grads, gates, writers)

        if grads.dv is not None:
            dv *= recurrence.read_scale
            job.values_of(grads.dv)[chunk] = dv
        if grads.dk is not None:
            dk *= recurrence.read_scale
            job.keys_of(grads.dk)[chunk] = dk
