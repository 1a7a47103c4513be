"""Time split into segments, so that a few long sequences fill the GPU, and the kernel that carries the state between them."""

from __future__ import annotations

from typing import Any, NamedTuple

import tinytk as tk

from ..packing import Sequence, Sequences

_CELLS, _AT_ONCE = 1024, 8  # a job of the carry takes this much of the state, from this many segments at a time


class Segment(NamedTuple):
    sequence: Sequence
    start: Any  # counted from the sequence's own start, like stop
    stop: Any
    exists: Any  # with packing, a few slots lie past their sequence's end. An empty sequence has one segment
    is_first: Any
    is_last: Any


def slot_count(length: int, size: int, cu_seqlens: Any) -> int:
    """How many slots of `size` tokens a row of the batch has, as `Sequences.slots` counts them."""
    return -(-length // size) if cu_seqlens is None else length // size + int(cu_seqlens.shape[0]) - 1


def first_slot(sequence: Sequence, size: int, cu_seqlens: tk.Global | None) -> Any:
    return 0 if cu_seqlens is None else sequence.tokens.start // size + sequence.number


def segment_at(ker: tk.Block, sequences: Sequences, row: Any, slot: Any, size: int | None) -> Segment:
    if size is None:
        sequence = sequences[row]
        return Segment(sequence, 0, sequence.length, True, True, True)
    sequence, span = sequences.block_at(row, slot, size)
    exists = (span.start < sequence.length) | (span.start == 0)
    return Segment(
        sequence,
        span.start,
        ker.let(tk.minimum(span.stop, sequence.length)),
        exists,
        span.start == 0,
        exists & (span.stop >= sequence.length),
    )


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_carry(
    ker: tk.Block,
    starts: tk.Global,
    summaries: tk.Global,
    decays: tk.Global | None,
    initial: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    length: int,
    size: int,
    reverse: bool,
) -> None:
    """The state on entering each segment, from what each adds to it and log2 of how much each decays it. States are flat here."""
    batches, heads, _, state_size = starts.shape
    sequences = Sequences(ker, cu_seqlens, batches, length)
    for number, head, cells in ker.work(sequences.count, heads, tk.blocks(state_size, _CELLS), persistent=False):
        sequence, state = sequences[number], ker.zeros(1, _CELLS, wide=True)
        first, count = first_slot(sequence, size, cu_seqlens), tk.maximum((sequence.length + size - 1) // size, 1)
        own = sequence.batch, head, slice(first, first + count)
        if initial is not None:
            state.assign(initial[number, head, None, cells])
        for group in ker.range(tk.blocks(count, _AT_ONCE)):
            slots = [tk.Span(count - 1 - (group.start + i) if reverse else group.start + i, 1) for i in range(_AT_ONCE)]
            added = [ker.load(summaries[own][slot, cells], wide=True) for slot in slots]
            kept = [1.0 if decays is None else tk.exp2(decays[own][slot]) for slot in slots]
            for slot, summary, decay in zip(slots, added, kept, strict=True):
                starts[own][slot, cells] = state
                state.assign(state * decay + summary)
