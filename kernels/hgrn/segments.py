"""How HGRN's work is divided: into columns, and where those cannot fill the GPU, into segments of time as well.

A segment is an affine map of the state that enters it. A first kernel finds those maps; the main one applies the earlier ones in a fixed
order, so that nothing depends on which block ran first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import tinytk as tk

from ..checks import power_of_two_from, round_up
from ..packing import Sequence, Sequences

DECAY, SUM = range(2)  # the two halves of a map: state -> decay * state + sum
RUN = (
    2  # adjacent columns for each thread. Few, so that a thread holds many steps and little of the scan crosses threads
)


class Tiles(NamedTuple):
    steps: int
    cols: int
    segment: int  # steps, a whole number of tiles
    warps: int = 8
    stages: int = 4


def hgrn_tiles(target: tk.Target, batch: int, length: int, width: int) -> Tiles:
    def jobs(cols: int) -> int:
        return max(batch * -(-width // cols), 1)

    cols = min(max(power_of_two_from(width), 16), 64)
    if target.overlaps_products:  # splitting time reads the inputs twice, so narrower columns come first
        blocks = target.multiprocessors
        cols = next(
            (size for size in (128, 64, 32, 16) if size < 2 * width and jobs(size) >= 0.6 * blocks), min(cols, 32)
        )
        most_steps, (warps, stages) = min(8192 // cols, 256), (4, 4) if cols == 16 else (8, 2)
    else:
        blocks, most_steps, warps, stages = 4 * target.multiprocessors if target.is_gpu else 1, 64, 8, 4
    steps, segments = min(max(power_of_two_from(length), 16), most_steps), max(blocks // jobs(cols), 1)
    return Tiles(steps, cols, round_up(max(-(-length // segments), 1), steps), warps, stages)


def compose(earlier: Any, later: Any) -> tuple[Any, Any]:
    return earlier[DECAY] * later[DECAY], earlier[SUM] * later[DECAY] + later[SUM]


class Segment(NamedTuple):
    """One job: some columns of some of one sequence's steps, counted from its start."""

    sequence: Sequence
    steps: tk.Span
    cols: tk.Span
    slot: tuple[Any, Any]  # in the tensor of maps

    @property
    def is_first(self) -> Any:
        return self.steps.start == 0

    @property
    def is_last(self) -> Any:
        return (self.steps.stop >= self.sequence.length) & (self.is_first | (self.steps.start < self.sequence.length))

    def of(self, tensor: tk.Global) -> tk.Global:
        return tensor[self.sequence.batch, self.sequence.tokens, self.cols]

    def chunks(self, size: int, stop: Any) -> tk.Blocks:
        return tk.blocks(tk.minimum(self.steps.stop, stop), size, start=self.steps.start)

    def all_chunks(self, size: int) -> tk.Blocks:
        return self.chunks(size, self.sequence.length + (self.sequence.padding.stop - self.sequence.padding.start))

    def store(self, tensor: tk.Global, steps: tk.Span, values: Any) -> None:
        """The padding after the last sequence gets zeros."""
        sequence = self.sequence
        if isinstance(sequence.length, int):
            self.of(tensor)[steps] = values
        else:
            tensor[0, sequence.tokens.start : sequence.padding.stop, self.cols][steps] = tk.where(
                steps.indices < sequence.length, values, 0
            )

    def entering_state(
        self, ker: tk.Block, tile: Tiles, outermost: tk.Global | None, maps: tk.Global | None, reverse: bool
    ) -> tk.RegisterTile:
        """The sequence's own state, sent through the segments before this one; with `reverse`, those after it."""
        state = ker.zeros(tile.steps, tile.cols, wide=RUN).sum(0)
        if outermost is not None:
            state.assign(outermost[self.sequence.number, None, self.cols])
        if maps is not None:
            count = (self.sequence.length - 1 - self.steps.start if reverse else self.steps.start) // tile.segment
            for i in ker.range(count):
                other = maps[self.slot[0], self.slot[1] + (count - i if reverse else i - count), :, None, self.cols]
                state.assign(state * other[DECAY] + other[SUM])
        return state


def segments(ker: tk.Block, tile: Tiles, shape: tuple[int, ...], cu_seqlens: tk.Global | None) -> Iterator[Segment]:
    sequences = Sequences(ker, cu_seqlens, *shape[:2])
    ker.launch(tile.warps)
    for row, slot, cols in ker.work(*sequences.slots(tile.segment), tk.blocks(shape[2], tile.cols)):
        yield Segment(*sequences.block_at(row, slot, tile.segment), cols, (row, slot))
