"""Time split into segments, so that a few long sequences fill the GPU.

A tensor with an entry for each segment is [batch, heads, slots, ...]. Slots are numbered as in `Sequences.slots`.
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import Tensor

import tinytk as tk

from ..checks import shape_of
from ..packing import Sequence, Sequences, slot_counts


class Segment(NamedTuple):
    sequence: Sequence
    slot: tk.Int
    start: tk.Int  # counted from the sequence's own start, like stop
    stop: tk.Int
    exists: tk.Scalar | bool  # with packing, a few slots lie past their sequence's end
    is_first: tk.Scalar | bool
    is_last: tk.Scalar | bool


def segment_at(ker: tk.Block, sequences: Sequences, row: tk.Int, slot: tk.Int, size: int | None) -> Segment:
    """Without a size, the whole of sequence `row`."""
    if size is None:
        sequence = sequences[row]
        return Segment(sequence, slot, start=0, stop=sequence.length, exists=True, is_first=True, is_last=True)
    sequence, span = sequences.block_at(row, slot, size)
    stop = ker.let(tk.minimum(span.stop, sequence.length))
    is_first = span.start == 0
    exists = (span.start < sequence.length) | is_first  # an empty sequence has one segment, to pass its state on
    is_last = exists & (span.stop >= sequence.length)
    return Segment(sequence, slot, span.start, stop, exists, is_first, is_last)


def slot_count(length: int, size: int, cu_seqlens: Tensor | None) -> int:
    """How many slots of `size` tokens a row of the batch has."""
    packed_sequences = None if cu_seqlens is None else shape_of(cu_seqlens)[0] - 1
    return slot_counts(packed_sequences, 1, length, size)[1]


def first_slot(sequence: Sequence, size: int, packed: bool) -> tk.Int:
    return sequence.tokens.start // size + sequence.number if packed else 0
