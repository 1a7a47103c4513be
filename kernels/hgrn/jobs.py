"""How HGRN's work is divided: into columns, and where those cannot fill the GPU, along time as well.

The blocks of a cluster each scan a part of every chunk, and exchange their maps. Where that is not enough, time is cut
into segments, and so read twice. A first kernel then finds each segment's map. The main one applies those of the
earlier segments in a fixed order, so that nothing depends on which block ran first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
        return tk.blocks(
            tk.minimum(self.segment.end, stop), self.tile.steps * self.ker.cluster.count, start=self.segment.start
        )

    @property
    def chunks(self) -> tk.Blocks:
        """They also cover the padding after the last sequence."""
        padding = self.sequence.padding
        return self.chunks_before(self.sequence.length + (padding.stop - padding.start))

    def pipeline(
        self, chunks: tk.Blocks, *sources: tk.Global | Callable[[tk.Span], tk.Global], stages: int
    ) -> Iterator[tuple[tk.Span, tuple[tk.SharedTile, ...]]]:
        """This block's part of each chunk, with its tiles of `sources`."""

        def windows(chunk: tk.Span) -> tuple[tk.Global, ...]:
            own = self.ker.cluster.part(chunk)
            return tuple(source[own] if isinstance(source, tk.Global) else source(own) for source in sources)

        for chunk, tiles in self.ker.pipeline(chunks, windows, stages=stages):
            yield self.ker.cluster.part(chunk), tiles

    def advance(self, state: tk.RegisterTile, own: Map, *, reverse: bool = False) -> tk.RegisterTile:
        """Takes `state` past a chunk, given the map of this block's part. Returns the state that enters that part."""
        cluster = self.ker.cluster
        maps = list(enumerate(cluster.exchange([own] * cluster.count)))
        entering = state.like(state)
        for block, of_part in reversed(maps) if reverse else maps:
            entering.assign(tk.where(cluster.index == block, state, entering))
            state.assign(Map(*of_part).apply(state))
        return entering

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
    ker.launch(tile.warps, cluster=tile.cluster)
    segments = Segments(ker, timeline, batches, length)
    rows, slots = segments.axes
    for row, slot, cols in ker.work(
        rows, segments.if_split(slots) if only_if_split else slots, tk.blocks(width, tile.cols)
    ):
        yield Job(ker, tile, segments.at(row, slot), segments.size, cols)
