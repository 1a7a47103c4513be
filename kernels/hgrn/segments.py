"""How HGRN's work is divided: into columns, and where those cannot fill the GPU, into segments of time as well.

A first kernel then finds each segment's map. The main one applies those of the earlier segments in a fixed order, so
that nothing depends on which block ran first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import tinytk as tk

from ..packing import Sequence, Sequences
from .maps import Map
from .tiles import RUN, Tiles

_DECAY, _ADDED = range(2)  # along the third axis of a tensor of maps, [batch, slots, 2, width]


@dataclass(frozen=True)
class Segment:
    """One job: some columns of some of one sequence's steps, counted from its start."""

    ker: tk.Block
    tile: Tiles
    sequence: Sequence
    slot: tk.Int
    steps: tk.Span
    cols: tk.Span

    @property
    def is_first(self) -> tk.Scalar | bool:
        return self.steps.start == 0

    @property
    def is_last(self) -> tk.Scalar | bool:
        """With packing, a few segments lie past their sequence's end. An empty sequence has one."""
        exists = self.is_first | (self.steps.start < self.sequence.length)
        return (self.steps.stop >= self.sequence.length) & exists

    def chunks_before(self, stop: tk.Int) -> tk.Blocks:
        return tk.blocks(tk.minimum(self.steps.stop, stop), self.tile.steps, start=self.steps.start)

    @property
    def chunks(self) -> tk.Blocks:
        """They also cover the padding after the last sequence."""
        padding = self.sequence.padding
        return self.chunks_before(self.sequence.length + (padding.stop - padding.start))

    def steps_of(self, x: tk.Global) -> tk.Global:
        """These columns of the whole sequence, in x of [batch, time, width]."""
        return x[self.sequence.batch, self.sequence.tokens, self.cols]

    def state_of(self, states: tk.Global) -> tk.Global:
        """The sequence's row of [sequences, width]."""
        return states[self.sequence.number, None, self.cols]

    def store(self, x: tk.Global, chunk: tk.Span, values: tk.RegisterTile) -> None:
        """The padding after the last sequence gets zeros."""
        sequence = self.sequence
        if isinstance(sequence.length, int):  # not packed
            self.steps_of(x)[chunk] = values
        else:
            with_padding = x[0, sequence.tokens.start : sequence.padding.stop, self.cols]
            with_padding[chunk] = tk.where(chunk.indices < sequence.length, values, 0)

    def store_map(self, maps: tk.Global, whole: Map) -> None:
        own = maps[self.sequence.batch, self.slot, :, None, self.cols]
        own[_DECAY] = whole.decay
        own[_ADDED] = whole.added

    def zero_row(self) -> tk.RegisterTile:
        """Laid out as a scan's totals are, so that the two combine without moving."""
        return self.ker.zeros(self.tile.steps, self.tile.cols, wide=RUN).sum(0)

    def entering_state(self, outermost: tk.Global | None, maps: tk.Global | None, *, reverse: bool) -> tk.RegisterTile:
        """The sequence's own state, sent through the segments before this one; with `reverse`, those after it."""
        state = self.zero_row()
        if outermost is not None:
            state.assign(self.state_of(outermost))
        if maps is not None:
            distance = self.sequence.length - 1 - self.steps.start if reverse else self.steps.start
            count = distance // self.tile.segment
            for i in self.ker.range(count):
                slot = self.slot + (count - i if reverse else i - count)
                other = maps[self.sequence.batch, slot, :, None, self.cols]
                state.assign(state * other[_DECAY] + other[_ADDED])
        return state


def segments(ker: tk.Block, tile: Tiles, shape: tuple[int, ...], cu_seqlens: tk.Global | None) -> Iterator[Segment]:
    """This block's jobs."""
    batches, length, width = shape
    sequences = Sequences(ker, cu_seqlens, batches, length)
    ker.launch(tile.warps)
    for row, slot, cols in ker.work(*sequences.slots(tile.segment), tk.blocks(width, tile.cols)):
        sequence, steps = sequences.block_at(row, slot, tile.segment)
        yield Segment(ker, tile, sequence, slot, steps, cols)
