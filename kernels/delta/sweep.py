"""A sweep walks a sequence in chunks, with the state in registers. This is how its work is divided, and what it loads.

It holds the state transposed, with a row for each value dim. The rule never mixes those, so each warp's rows go from
one product to the next as the left operand, without leaving its registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

import tinytk as tk

from ..segments import Segment, Segments, Timeline
from .arguments import Entry, History, Inputs, Parts, Prepared, Recurrence, T, group_size, head_in, heads_of
from .loading import grouped_pipeline
from .products import Left, left_operand, store_parts, windows_at
from .sharing import store_once, take_own_share
from .tiles import Tiles, padded, sweep_tiles


class Operands(NamedTuple, Generic[T]):
    """One chunk's."""

    values: T  # or the output's gradient
    writing_keys: T
    decayed_reading_keys: T | None
    channel_decays: T | None
    inverse: Parts[T] | None
    table: T
    queries: T | None
    scores: Parts[T] | None

    @property
    def reading_keys(self) -> T:
        return self.writing_keys if self.decayed_reading_keys is None else self.decayed_reading_keys


@dataclass(frozen=True)
class Job:
    """Some value dims of one head of one segment."""

    ker: tk.Block
    recurrence: Recurrence
    tile: Tiles
    segment: Segment
    stop: tk.Int  # of the tokens that it visits
    head: tk.Int
    heads: int
    key_dims: tk.Span
    value_dims: tk.Span
    reverse: bool

    def pipeline(
        self, inputs: Inputs[tk.Global], values: tk.Global, prepared: Prepared[tk.Global], *, with_queries: bool
    ) -> Iterator[tuple[tk.Span, Operands[tk.SharedTile]]]:
        """Each chunk, in the order of the sweep."""

        def windows_of(chunk: tk.Span) -> Operands[tk.Global]:
            here, decayed = self.entry_of(chunk), prepared.decayed
            reading_keys = channel_decays = None
            if decayed is None:
                queries = self.tokens_of(inputs.q)[chunk, self.key_dims].cast(self.recurrence.dtype)
                keys = self.tokens_of(inputs.k)[chunk, self.key_dims].cast(self.recurrence.dtype)
            else:
                queries, keys, channel_decays = decayed.queries[here], decayed.writing_keys[here], decayed.whole[here]
                reading_keys = None if decayed.reading_keys is None else decayed.reading_keys[here]
            return Operands(
                values=self.tokens_of(values)[chunk, self.value_dims],
                writing_keys=keys,
                decayed_reading_keys=reading_keys,
                channel_decays=channel_decays,
                inverse=None if prepared.inverse is None else windows_at(prepared.inverse, here),
                table=prepared.table[here],
                queries=queries if with_queries else None,
                scores=windows_at(prepared.scores, here) if with_queries else None,
            )

        chunks = tk.blocks(self.stop, self.recurrence.chunk, self.segment.start)
        return grouped_pipeline(self.ker, chunks.reversed() if self.reverse else chunks, windows_of, self.tile.stages)

    def rounded(self, tile: tk.RegisterTile) -> Left:
        return left_operand(tile, self.recurrence.dtype)

    def precise(self, tile: tk.RegisterTile) -> Left:
        """For the sums that may cancel."""
        return left_operand(tile, self.recurrence.dtype, two_parts=self.recurrence.two_parts)

    def tokens_of(self, x: tk.Global) -> tk.Global:
        """The whole sequence's part of x, which is [batch, heads, time, dim]."""
        sequence = self.segment.sequence
        return x[sequence.batch, head_in(x, self.head, self.heads), sequence.tokens]

    def entry_of(self, chunk: tk.Span) -> tuple[tk.Int, tk.Int, tk.Int]:
        """In a tensor with an entry for each chunk."""
        sequence = self.segment.sequence
        return sequence.batch, self.head, sequence.first_slot(chunk.size) + chunk.start // chunk.size

    def segment_of(self, states: tk.Global) -> tk.Global:
        """Its rows of transposed states, one for each segment."""
        return states[self.segment.sequence.batch, self.head, self.segment.slot, self.value_dims, self.key_dims]

    def entering_state(self, entry: Entry[tk.Global]) -> tk.RegisterTile:
        state = self.ker.zeros(self.value_dims.size, self.key_dims.size)
        begins_sweep = self.segment.is_last if self.reverse else self.segment.is_first
        if entry.per_sequence is not None:
            with self.ker.when(begins_sweep):
                state.assign(self._sequence_of(entry.per_sequence))
                if self.reverse:
                    take_own_share(state, self.recurrence)
        if entry.per_segment is not None:
            with self.ker.when(self.segment.exists ^ begins_sweep):
                state.assign(self.segment_of(entry.per_segment))
        return state

    def store_leaving_state(self, states: tk.Global | None, state: tk.RegisterTile) -> None:
        """Into its sequence's entry of `states`, if the sweep over that sequence ends with this job."""
        if states is not None:
            with self.ker.when(self.segment.is_first if self.reverse else self.segment.is_last):
                if self.reverse:  # each head has its own part of the gradient
                    self._sequence_of(states).store(state)
                else:
                    group = group_size(states, self.heads)
                    store_once(self.ker, self._sequence_of(states), state, self.head, group, self.recurrence)

    def remember_state(self, history: History[tk.Global] | None, chunk: tk.Span, state: tk.RegisterTile) -> None:
        if history is not None:
            history.states[self.entry_of(chunk)][self.value_dims] = state

    def remember_tokens(self, history: History[tk.Global] | None, chunk: tk.Span, columns: tk.RegisterTile) -> None:
        if history is not None and history.tokens is not None:
            store_parts(windows_at(history.tokens, (*self.entry_of(chunk), self.value_dims)), columns)

    def store_tokens(self, x: tk.Global, chunk: tk.Span, columns: tk.RegisterTile) -> None:
        """`columns` has one for each token. It is transposed in shared memory, so that the stores are wide."""
        ker = self.ker
        rows = ker.shared(chunk.size, self.value_dims.size, x.dtype)
        narrowed = columns.cast(x.dtype)
        ker.sync()  # every warp has read the last chunk's
        rows.T.store(narrowed)
        ker.sync()
        self.tokens_of(x)[chunk, self.value_dims] = ker.load(rows, wide=True)

    def _sequence_of(self, states: tk.Global) -> tk.Global:
        head = head_in(states, self.head, self.heads)
        return states[self.segment.sequence.number, head, self.key_dims, self.value_dims].T


def jobs(
    ker: tk.Block,
    inputs: Inputs[tk.Global],
    timeline: Timeline[tk.Global],
    recurrence: Recurrence,
    *,
    widest: int,
    reverse: bool,
    summary_rows: int | None = None,
) -> Iterator[Job]:
    """Chooses the tiles, and visits this block's jobs. A summary's state has more rows than there are value dims."""
    batches, _, length, value_dim = inputs.v.shape
    heads = heads_of(inputs)
    key_dim = inputs.k.shape[3]
    state_rows = value_dim if summary_rows is None else summary_rows
    tile = ker.choose(*sweep_tiles(ker.target, key_dim, state_rows, widest))
    ker.launch(tile.warps)

    segments = Segments(ker, timeline, batches, length)
    rows, slots = segments.axes
    if summary_rows is not None:
        slots = segments.if_split(slots)
    key_dims = tk.Span(0, padded(key_dim))
    for row, slot, head, value_dims in ker.work(rows, slots, heads, tk.blocks(state_rows, tile.width)):
        segment = segments.at(row, slot)
        stop = tk.minimum(segment.end, segment.sequence.length)
        if summary_rows is not None:  # the segment that ends the sweep has none after it to use its summary
            stop = tk.where(segment.is_first if reverse else segment.is_last, 0, stop)
        yield Job(ker, recurrence, tile, segment, ker.let(stop), head, heads, key_dims, value_dims, reverse)
