"""How HGRN's work is divided: into columns, and where those cannot fill the GPU, into segments of time as well.

A first kernel then finds each segment's map. The main one applies those of the earlier segments in a fixed order, so
that nothing depends on which block ran first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import tinytk as tk

from ..packing import Sequence
from ..segments import Segment, Segments, Timeline
from .maps import Map
from .tiles import RUN, Tiles

_DECAY, _ADDED = range(2)  # along the third axis of a tensor of maps, [batch, slots, 2, width]


@dataclass(frozen=True)
class Job:
    """Some columns of one segment."""

    ker: tk.Block
    tile: Tiles
    segment: Segment
    size: tk.Scalar | None  # of every segment, if time is split
    cols: tk.Span

    @property
    def sequence(self) -> Sequence:
        return self.segment.sequence

    def chunks_before(self, stop: tk.Int) -> tk.Blocks:
        return tk.blocks(tk.minimum(self.segment.end, stop), self.tile.steps, start=self.segment.start)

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
        if not sequence.is_packed:
            self.steps_of(x)[chunk] = values
        else:
            with_padding = x[0, sequence.tokens.start : sequence.padding.stop, self.cols]
            with_padding[chunk] = tk.where(chunk.indices < sequence.length, values, 0)

    def store_map(self, maps: tk.Global, whole: Map) -> None:
        own = maps[self.sequence.batch, self.segment.slot, :, None, self.cols]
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
        if maps is not None and self.size is not None:
            count = (self.sequence.length - 1 - self.segment.start) // self.size if reverse else self.segment.number
            for i in self.ker.range(count):
                slot = self.segment.slot + (count - i if reverse else i - count)
                other = maps[self.sequence.batch, slot, :, None, self.cols]
                state.assign(state * other[_DECAY] + other[_ADDED])
        return state


def jobs(
    ker: tk.Block, tile: Tiles, shape: tuple[tk.Int, ...], timeline: Timeline[tk.Global], *, only_if_split: bool = False
) -> Iterator[Job]:
    batches, length, width = shape
    ker.launch(tile.warps)
    segments = Segments(ker, timeline, batches, length)
    rows, slots = segments.axes
    for row, slot, cols in ker.work(
        rows, segments.if_split(slots) if only_if_split else slots, tk.blocks(width, tile.cols)
    ):
        yield Job(ker, tile, segments.at(row, slot), segments.size, cols)
