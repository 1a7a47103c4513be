"""Where time is split, the state on entering each segment: a summary of every segment, and then a scan over them."""

from __future__ import annotations

from typing import Generic, NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..segments import Segments, Timeline, most_slots
from .arguments import Entry, Recurrence, T, Writes, sweep_kernel
from .gates import gates_of
from .normalize import Denominators, SharedDenominators
from .state import State
from .sweep import jobs

_CELLS = 1024  # of the state, in a job of the carry
_AT_ONCE = 8  # segments whose summaries the carry loads together


class Summaries(NamedTuple, Generic[T]):
    """A segment takes the state S to exp2(log2_decay) * S + added."""

    added: T
    log2_decays: T | None


def entry_states(
    recurrence: Recurrence,
    writes: Writes[Tensor],
    initial: Tensor | None,
    timeline: Timeline[Tensor],
    parts: int,
    denominators: Denominators[Tensor] | None = None,
) -> Entry[Tensor]:
    """What each job of a sweep begins with. `denominators` are for the state's gradient."""
    if parts == 1:
        return Entry(initial)
    batches, heads, length, key_dim = writes.k.shape
    columns = writes.v.max_shape[3] + recurrence.normalize
    slots = batches, heads, most_slots(timeline.cu_seqlens, parts)
    outputs = Summaries(
        added=tk.Output((*slots, key_dim, columns), dtypes.float32),
        log2_decays=None if writes.g is None else tk.Output(slots, dtypes.float32),
    )
    (summaries,) = linear_summarise(outputs, writes, timeline, denominators, recurrence=recurrence)
    (starts,) = linear_carry(
        tk.Output((*slots, key_dim * columns), dtypes.float32),
        Summaries(summaries.added.flatten(3), summaries.log2_decays),
        None if initial is None else initial.flatten(2),
        timeline,
        length,
        reverse=recurrence.reverse,
    )
    return Entry(initial, starts.reshape(summaries.added.shape))


@sweep_kernel()
def linear_summarise(
    ker: tk.Block,
    summaries: Summaries[tk.Global],
    writes: Writes[tk.Global],
    timeline: Timeline[tk.Global],
    denominators: Denominators[tk.Global] | None,
    *,
    recurrence: Recurrence,
) -> None:
    """The state update alone, of S or of its gradient. From zero, for each chunk of a segment:

        S = whole * S + (to_end * K)^T V        or in reverse        dS = whole * dS + (from_start * scale * Q)^T dO

    All segments run in parallel. Nothing reads the state, so it never leaves registers.
    """
    k, v, g = writes
    for job in jobs(ker, recurrence, writes, timeline, reads=0):
        state = State(job, Entry(), value_dim=v.shape[3])
        gates = gates_of(job, g)
        shared_denominators = SharedDenominators(job, denominators)
        for chunk, (keys, values) in job.pipeline(job.keys_of(k), job.values_of(v)):
            if g is not None or denominators is not None:
                ker.sync()  # every warp is done with what the last chunk shared
                gates.share(chunk)
                shared_denominators.share(chunk)
                ker.sync()
            state.update(keys, values, gates, shared_denominators.writers)
        state.store(job.segment_of(summaries.added))
        if summaries.log2_decays is not None:
            with ker.when(job.value_dims.start == 0):
                job.segment_of(summaries.log2_decays).store(gates.log2_so_far)


@sweep_kernel("initial")
def linear_carry(
    ker: tk.Block,
    starts: tk.Global,
    summaries: Summaries[tk.Global],
    initial: tk.Global | None,
    timeline: Timeline[tk.Global],
    length: tk.Scalar,
    *,
    reverse: bool,
) -> None:
    """starts[n + 1] = exp2(log2_decays[n]) * starts[n] + added[n], over a sequence's segments.

    The scan is serial, and parallel over the cells of the state, which is flat here. It loads several summaries before
    it uses the first, so that their latencies overlap.
    """
    batches, heads, _, state_size = starts.shape
    added, log2_decays = summaries
    segments = Segments(ker, timeline, batches, tk.maximum(length, 0))
    size, count_with_work = segments.size, segments.if_split(segments.sequences.count)
    assert size is not None
    for number, head, cells in ker.work(count_with_work, heads, tk.blocks(state_size, _CELLS), persistent=False):
        sequence = segments.sequences[number]
        first = sequence.first_slot(size)
        count = ker.let(tk.maximum((sequence.length + size - 1) // size, 1))
        own = sequence.batch, head, slice(first, first + count)
        state = ker.zeros(1, _CELLS, wide=True)
        if initial is not None:
            state.assign(initial[number, head, None, cells])
        for group in ker.range(tk.blocks(count, _AT_ONCE)):
            steps = [group.start + i for i in range(_AT_ONCE)]
            slots = [tk.Span(count - 1 - step if reverse else step, 1) for step in steps]
            terms = [ker.load(added[own][slot, cells], wide=True) for slot in slots]
            decays = [1.0 if log2_decays is None else tk.exp2(log2_decays[own][slot]) for slot in slots]
            for slot, term, decay in zip(slots, terms, decays, strict=True):
                starts[own][slot, cells] = state
                state.assign(state * decay + term)
