"""How the convolution's work is divided. A job slides a window along some tokens, for some channels.

Every tile is one token's row, so a thread keeps the same channels and no value ever changes thread.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tinytk as tk

from ..packing import Sequence as Tokens
from ..packing import Sequences
from .tiles import Tiles


@dataclass(frozen=True)
class Job:
    ker: tk.Block
    tile: Tiles
    sequence: Tokens
    slot: tk.Int
    steps: tk.Span  # counted from the sequence's start
    cols: tk.Span

    @property
    def groups(self) -> tk.Blocks:
        """Of the tokens that load together."""
        stop = tk.minimum(self.steps.stop, self.sequence.length)
        return tk.blocks(stop, self.tile.rows, self.steps.start)

    def sweep(
        self, groups: tk.Blocks, *sources: tuple[tk.Global, int]
    ) -> Iterator[tuple[tk.Span, list[list[tk.RegisterTile]]]]:
        """Each group with its tokens of each source, which is a tensor and how many tokens earlier it is read."""

        def windows(group: tk.Span) -> tuple[tk.Global, ...]:
            return tuple(self.token_of(x, group.start - lag, group.size) for x, lag in sources)

        def rows_of(tile: tk.Global | tk.SharedTile) -> list[tk.RegisterTile]:
            return [self.load(tile[tk.Span(row, 1)]) for row in range(self.tile.rows)]

        if self.tile.stages:
            for group, tiles in self.ker.pipeline(groups, windows, stages=self.tile.stages):
                yield group, list(map(rows_of, tiles))
        else:
            for group in self.ker.range(groups):
                yield group, list(map(rows_of, windows(group)))

    def load(self, row: tk.Tile) -> tk.RegisterTile:
        return self.ker.load(row, wide=self.tile.run)

    def zeros(self) -> tk.RegisterTile:
        return self.ker.zeros(1, self.cols.size, wide=self.tile.run)

    def token_of(self, x: tk.Global, step: tk.Int, count: int = 1) -> tk.Global:
        """x is [batch, time, width]. Outside the sequence, zeros load and nothing is stored."""
        return x[self.sequence.batch, self.sequence.tokens][tk.Span(step, count), self.cols]

    def entry_of(self, states: tk.Global, row: tk.Int) -> tk.Global:
        """`states` is [sequences, taps - 1, width]."""
        return states[self.sequence.number, tk.Span(row, 1), self.cols]

    def seen(self, x: tk.Global, initial: tk.Global | None, step: tk.Int) -> tk.RegisterTile:
        """The input at any step. The initial state holds those before step 0."""
        return self.with_state(self.load(self.token_of(x, step)), initial, step)

    def with_state(self, token: tk.RegisterTile, initial: tk.Global | None, step: tk.Int) -> tk.RegisterTile:
        if initial is None:
            return token
        return token + self.load(self.entry_of(initial, step + initial.shape[1]))


class Filter:
    """A job's channels of the weight and the bias."""

    def __init__(self, job: Job, weight: tk.Global, bias: tk.Global | None) -> None:
        self.taps = [job.load(weight.T[tk.Span(tap, 1), job.cols]) * 1.0 for tap in range(weight.shape[1])]
        self._bias = job.zeros() if bias is None else job.load(bias[None, job.cols]) * 1.0

    def applied(self, window: Sequence[tk.RegisterTile]) -> tk.RegisterTile:
        """`window` has an input for each tap, the oldest first."""
        return weighted_sum(self._bias, self.taps, window)


def weighted_sum(
    start: tk.RegisterTile, weights: Sequence[tk.RegisterTile], rows: Sequence[tk.RegisterTile]
) -> tk.RegisterTile:
    total = start
    for weight, row in zip(weights, rows, strict=True):
        total = tk.apply(lambda total, weight, row: total + weight * row, total, weight, row)
    return total


def carry(held: Sequence[tk.RegisterTile], values: Sequence[tk.RegisterTile]) -> None:
    """Into the next turn of a loop. A value may be one of the held tiles, so all are copied first."""
    copies = [+value for value in values]
    for tile, copy in zip(held, copies, strict=True):
        tile.assign(copy)


def jobs(ker: tk.Block, tile: Tiles, x: tk.Global, cu_seqlens: tk.Global | None, steps: int) -> Iterator[Job]:
    batches, length, width = x.shape
    ker.launch(tile.warps, occupancy=tile.occupancy)
    sequences = Sequences(ker, cu_seqlens, batches, length)
    for row, slot, cols in ker.work(*sequences.slots(steps), tk.blocks(width, tile.cols), persistent=bool(tile.stages)):
        sequence, own_steps = sequences.block_at(row, slot, steps)
        yield Job(ker, tile, sequence, slot, own_steps, cols)
