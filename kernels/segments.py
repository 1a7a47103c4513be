"""Time split into segments, so that a few long sequences fill the GPU. The scans over time share this.

A tensor with an entry for each segment has an axis of slots, which are numbered as in `Sequences.slots`.
"""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeVar

from tinygrad import Tensor

import tinytk as tk

from .packing import Sequence, Sequences
from .sizes import Size, at_least, ceildiv, clamped

T = TypeVar("T")

UNIT = 64  # tokens; a segment is a whole number of these


class Timeline(NamedTuple, Generic[T]):
    """How a call's time is divided."""

    cu_seqlens: T | None
    units: Any = None  # of a segment: a size at the call, and a Scalar in the kernel. None leaves sequences whole


def timeline_for(cu_seqlens: Tensor | None, length: Size, parts: int, *, shortest: int, step: int) -> Timeline[Tensor]:
    """With at most `parts` segments along the length, each a multiple of `step` tokens."""
    if parts == 1:
        return Timeline(cu_seqlens)
    return Timeline(cu_seqlens, at_least(ceildiv(length, parts * step), ceildiv(shortest, step)) * (step // UNIT))


def most_slots(cu_seqlens: Tensor | None, parts: int) -> int:
    return parts if cu_seqlens is None else parts + cu_seqlens.max_shape[0] - 1


class Segment(NamedTuple):
    sequence: Sequence
    slot: tk.Int
    number: tk.Int  # among its sequence's
    start: tk.Int  # counted from the sequence's own start
    end: tk.Int  # of its room, which may be past the sequence's

    @property
    def is_first(self) -> tk.Scalar | bool:
        return self.number == 0

    @property
    def exists(self) -> tk.Scalar | bool:
        """With packing, a few slots lie past their sequence's end. An empty sequence has one, to pass its state on."""
        return self.is_first | (self.start < self.sequence.length)

    @property
    def is_last(self) -> tk.Scalar | bool:
        return self.exists & (self.end >= self.sequence.length)


class Segments:
    """A kernel's segments."""

    def __init__(self, ker: tk.Block, timeline: Timeline[tk.Global], batch: tk.Int, length: tk.Int):
        self._ker, self._length = ker, length
        self.sequences = Sequences(ker, timeline.cu_seqlens, batch, length)
        self._units = at_least(ceildiv(length, UNIT), 1)
        self.size: tk.Scalar | None = None  # in tokens
        if timeline.units is not None:
            self.size = clamped(timeline.units, 1, self._units) * UNIT

    @property
    def axes(self) -> tuple[tk.Int, tk.Int]:
        """Two work axes that cover them. `at` turns a job into a segment."""
        return (self.sequences.count, 1) if self.size is None else self.sequences.slots(self.size)

    def if_split(self, count: tk.Int) -> tk.Scalar:
        """`count`, or 0 where a symbolic length turns out to need no more than one segment."""
        jobs: tk.Scalar = tk.where(self.size is not None and self.size < self._length, count, 0)
        return jobs

    def at(self, row: tk.Int, slot: tk.Int) -> Segment:
        if self.size is None:
            return Segment(self.sequences[row], slot, number=0, start=0, end=self._length)
        sequence, number = self.sequences.owner_of(row, slot, self.size)
        start = self._ker.let(tk.minimum(number * self.size, self._units * UNIT))
        return Segment(sequence, slot, number, start, start + self.size)
