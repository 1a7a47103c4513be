"""A sweep walks a sequence in chunks, with the state in registers. This is how its work is divided, and its masks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tinygrad import dtypes

import tinytk as tk

from ..segments import Segment, Segments, Timeline
from .arguments import Recurrence, Writes
from .tiles import Tiles, padded, sweep_tiles


@dataclass(frozen=True)
class Job:
    """One head of one segment, and the slice [key_dims, value_dims] of its state."""

    ker: tk.Block
    recurrence: Recurrence
    tile: Tiles
    segment: Segment
    stop: tk.Int  # of the segment's tokens
    head: tk.Int
    key_dims: tk.Span
    value_dims: tk.Span

    @property
    def chunks(self) -> tk.Blocks:
        """In the order of the sweep."""
        chunks = tk.blocks(self.stop, self.tile.chunk, self.segment.start)
        return chunks.reversed() if self.recurrence.reverse else chunks

    def pipeline(self, *sources: tk.Global) -> Iterable[tuple[tk.Span, tuple[tk.SharedTile, ...]]]:
        """Each chunk with its tiles of `sources`, as operands of products."""
        operands = [source.cast(self.recurrence.dtype) for source in sources]
        return self.ker.pipeline(self.chunks, *operands, stages=self.tile.stages)

    def tokens_of(self, x: tk.Global) -> tk.Global:
        """The whole sequence's part of x, which is [batch, heads, time, ...]."""
        sequence = self.segment.sequence
        return x[sequence.batch, self.head, sequence.tokens]

    def keys_of(self, x: tk.Global) -> tk.Global:
        return self.tokens_of(x)[:, self.key_dims]

    def values_of(self, x: tk.Global) -> tk.Global:
        return self.tokens_of(x)[:, self.value_dims]

    def sequence_of(self, x: tk.Global) -> tk.Global:
        """x is [sequences, heads, ...]."""
        return x[self.segment.sequence.number, self.head]

    def segment_of(self, x: tk.Global) -> tk.Global:
        """x is [batch, heads, slots, ...]."""
        return x[self.segment.sequence.batch, self.head, self.segment.slot]


def jobs(
    ker: tk.Block,
    recurrence: Recurrence,
    writes: Writes[tk.Global],
    timeline: Timeline[tk.Global],
    *,
    reads: int,
    slices_keys: bool = False,
) -> Iterator[Job]:
    """Chooses the tiles of a sweep that reads its state `reads` times a chunk, and visits this block's jobs.

    A large state is sliced among jobs, along the dim that the read does not sum over: the value dim for x S, and with
    `slices_keys`, the key dim for x S^T.
    """
    batches, heads, length, key_dim = writes.k.shape
    value_dim = writes.v.shape[3]
    whole_dim, sliced_dim = (value_dim, key_dim) if slices_keys else (key_dim, value_dim)
    reduces = recurrence.normalize or recurrence.dtype == dtypes.float16
    tile = ker.choose(*sweep_tiles(ker.target, whole_dim, sliced_dim, reads, reduces))
    ker.launch(tile.warps, occupancy=tile.occupancy)

    segments = Segments(ker, timeline, batches, length)
    rows, slots = segments.axes
    if not reads:  # only later segments have a use for it
        slots = segments.if_split(slots)
    whole = tk.Span(0, padded(whole_dim))
    for row, slot, head, part in ker.work(rows, slots, heads, tk.blocks(sliced_dim, tile.width)):
        segment = segments.at(row, slot)
        stop = ker.let(tk.minimum(segment.end, segment.sequence.length))
        key_dims, value_dims = (part, whole) if slices_keys else (whole, part)
        yield Job(ker, recurrence, tile, segment, stop, head, key_dims, value_dims)


class Prefetched:
    """A number for each token, loaded a chunk ahead. It is too small, and often too strided, for a pipeline."""

    def __init__(self, job: Job, source: tk.Global, *, as_row: bool = False) -> None:
        self._job = job
        self._source = job.tokens_of(source)
        self._as_row = as_row
        self.values = self._load(job.chunks[0])

    def advance(self, current: tk.Span) -> None:
        step = -current.size if self._job.recurrence.reverse else current.size
        self.values.assign(self._load(tk.Span(current.start + step, current.size)))

    def _load(self, chunk: tk.Span) -> tk.RegisterTile:
        window = self._source[None, chunk] if self._as_row else self._source[chunk]
        return self._job.ker.load(window, wide=True)


def causal(scores: tk.RegisterTile) -> tk.RegisterTile:
    """A row's token sees itself and those before it."""
    position = tk.Span(0, scores.shape[0]).indices
    return tk.where(position >= position.T, scores, 0.0)


def anticausal(scores: tk.RegisterTile) -> tk.RegisterTile:
    """A row's token sees itself and those after it."""
    position = tk.Span(0, scores.shape[0]).indices
    return tk.where(position <= position.T, scores, 0.0)
