"""Where time is split, the state on entering each segment: a summary of every segment, and then a scan over them.

A segment takes the transposed state S to S M + A, where the transition M is a whole K x K matrix. A summary is A with M
below it.
"""

from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..segments import Segments, Timeline, most_slots
from .arguments import Entry, Inputs, Parts, Prepared, Recurrence, chunk_kernel, head_in, heads_of
from .products import multiply, shared_parts
from .recurrence import advance, retreat
from .sharing import take_own_share
from .sweep import jobs
from .tiles import Schedule, carry_tiles, padded

_CARRIED_ROWS = 16  # of the state, in a job of the carry


def entry_states(
    inputs: Inputs[Tensor],
    prepared: Prepared[Tensor],
    outermost: Tensor | None,
    timeline: Timeline[Tensor],
    recurrence: Recurrence,
    schedule: Schedule,
    do: Tensor | None = None,
) -> Entry[Tensor]:
    """What each job of a sweep begins with. With `do` it is the reverse sweep, from the final state's gradient."""
    if schedule.parts == 1:
        return Entry(outermost)
    batches, _, length, _ = inputs.v.shape
    key_dims, value_dims = padded(inputs.k.max_shape[3]), padded(inputs.v.max_shape[3])
    slots = batches, heads_of(inputs), most_slots(timeline.cu_seqlens, schedule.parts)
    output = tk.Output((*slots, value_dims + key_dims, key_dims), dtypes.float32)
    (summaries,) = delta_summarise(
        output, inputs, do, prepared, timeline, recurrence=recurrence, widest=schedule.widest
    )
    output = tk.Output((*slots, value_dims, key_dims), dtypes.float32)
    (starts,) = delta_carry(
        output, summaries, outermost, timeline, length, recurrence=recurrence, reverse=do is not None
    )
    return Entry(outermost, starts)


@chunk_kernel()
def delta_summarise(
    ker: tk.Block,
    summaries: tk.Global,
    inputs: Inputs[tk.Global],
    do: tk.Global | None,
    prepared: Prepared[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
    widest: int,
) -> None:
    """A sweep over each segment, in parallel. Zeros become A, and the identity, whose values are zeros, becomes M."""
    rows, key_dims = summaries.shape[3:]
    reverse = do is not None
    take_chunk = retreat if reverse else advance
    for job in jobs(ker, inputs, timeline, recurrence, widest=widest, reverse=reverse, summary_rows=rows):
        on_diagonal = job.value_dims.indices - (rows - key_dims) == job.key_dims.indices.T
        state = ker.load(tk.where(on_diagonal, 1.0, 0.0))
        for _, tiles in job.pipeline(inputs, inputs.v if do is None else do, prepared, with_queries=reverse):
            take_chunk(job, state, tiles, is_gated=inputs.g is not None)
        job.segment_of(summaries).store(state)


@chunk_kernel("outermost")
def delta_carry(
    ker: tk.Block,
    starts: tk.Global,
    summaries: tk.Global,
    outermost: tk.Global | None,
    timeline: Timeline[tk.Global],
    length: tk.Scalar,
    *,
    recurrence: Recurrence,
    reverse: bool,
) -> None:
    """starts[n + 1] = starts[n] M[n] + A[n], over a sequence's segments. It is serial, and parallel over the rows."""
    batches, heads, _, value_dims, key_dims = starts.shape
    tile = ker.choose(*carry_tiles(key_dims))
    ker.launch(tile.warps)
    dtype = ker.target.operand_dtype(dtypes.bfloat16)
    segments = Segments(ker, timeline, batches, tk.maximum(length, 0))
    size, count_with_work = segments.size, segments.if_split(segments.sequences.count)
    assert size is not None
    for number, head, rows in ker.work(count_with_work, heads, tk.blocks(value_dims, _CARRIED_ROWS), persistent=False):
        sequence = segments.sequences[number]
        first = sequence.first_slot(size)
        steps = ker.let(tk.maximum((sequence.length - 1) // size, 0))
        state = ker.zeros(rows.size, key_dims)
        if outermost is not None:
            state.assign(outermost[number, head_in(outermost, head, heads), tk.Span(0, key_dims), rows].T)
            if reverse:
                take_own_share(state, recurrence)
        for step in ker.range(steps):
            slot = first + (steps - step if reverse else step)
            summary = summaries[sequence.batch, head, slot]
            high, low = shared_parts(ker, state, dtype)
            state.assign(summary[rows])
            for dims in ker.range(tk.blocks(key_dims, tile.width)):
                transition = shared_parts(ker, ker.load(summary[value_dims:][dims], wide=4), dtype)
                multiply(ker, Parts(high[:, dims], None if low is None else low[:, dims]), transition, into=state)
            starts[sequence.batch, head, slot + (-1 if reverse else 1), rows] = state
