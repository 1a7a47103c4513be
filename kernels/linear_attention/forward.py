"""The output, in the chunkwise form. Every other sweep is a variation on this one."""

from __future__ import annotations

import tinytk as tk

from ..operands import narrow
from ..segments import Timeline
from .arguments import Entry, Inputs, Outputs, Recurrence, Writes, sweep_kernel
from .gates import gates_of
from .normalize import inverse_denominators
from .state import State
from .sweep import causal, jobs


@sweep_kernel("outputs.final", "entry.per_sequence")
def linear_forward(
    ker: tk.Block,
    outputs: Outputs[tk.Global],
    inputs: Inputs[tk.Global],
    entry: Entry[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
) -> None:
    """For each chunk, with the decay factors of decay.py:

        O = scale * (from_start * Q S + causal(between * Q K^T) V)
        S = whole * S + (to_end * K)^T V

    S stays in registers, and is copied to shared memory for each read. Each product starts before the arithmetic that
    it can overlap: the scores before sharing, the read before masking, and the update before storing.
    """
    q, k, v, g = inputs
    for job in jobs(ker, recurrence, Writes(k, v, g), timeline, reads=1):
        state = State(job, entry, value_dim=v.shape[3])
        gates = gates_of(job, g)
        for chunk, (keys, values, queries) in job.pipeline(job.keys_of(k), job.values_of(v), job.keys_of(q)):
            narrowed = state.narrowed()
            ker.sync()  # every warp is done with what the last chunk shared
            scores = ker.mma(queries, keys.T)
            gates.share(chunk)
            entering = state.share(narrowed)
            ker.sync()

            out = ker.mma(queries, entering.matrix)  # inter-chunk
            weights = narrow(causal(gates.between(scores)), recurrence.dtype)
            entering.finish_read(out, gates)
            weights.mma(ker, values, into=out)  # intra-chunk
            if outputs.inverses is not None:
                inverses = inverse_denominators(job, queries, entering, weights, gates)
            state.update(keys, values, gates)

            if outputs.inverses is None:
                out *= recurrence.read_scale
            else:
                with ker.when(job.value_dims.start == 0):
                    job.tokens_of(outputs.inverses)[chunk] = inverses
                out *= inverses * recurrence.read_scale
            job.values_of(outputs.o)[chunk] = out
        if outputs.final is not None:
            state.store_final(outputs.final)
