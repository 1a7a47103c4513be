"""How the kernels that are parallel over time divide their work: a job is one chunk of one head."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import tinytk as tk

from ..packing import Sequence, Sequences
from ..segments import Timeline
from .arguments import head_in


@dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    head: tk.Int
    heads: int
    slot: tk.Int
    rows: tk.Span  # counted from the sequence's start

    @property
    def here(self) -> tuple[tk.Int, tk.Int, tk.Int]:
        """Its entry in a tensor of [batch, heads, slots, ...]."""
        return self.sequence.batch, self.head, self.slot

    def of(self, x: tk.Global) -> tk.Global:
        """Its tokens of x, which is [batch, heads, time, ...]."""
        return x[self.sequence.batch, head_in(x, self.head, self.heads), self.sequence.tokens][self.rows]


def chunks_of(
    ker: tk.Block, x: tk.Global, heads: int, timeline: Timeline[tk.Global], size: int, *, persistent: bool = True
) -> Iterator[Chunk]:
    """This block's jobs, for the tokens of x."""
    batches, _, length = x.shape[:3]
    sequences = Sequences(ker, timeline.cu_seqlens, batches, length)
    for row, slot, head in ker.work(*sequences.slots(size), heads, persistent=persistent):
        sequence, rows = sequences.block_at(row, slot, size)
        with ker.when(rows.start < sequence.length):
            yield Chunk(sequence, head, heads, slot, rows)
