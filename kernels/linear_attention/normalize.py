"""`normalize` is plain linear attention on values with one more column, of ones, and then a division:

    [numerator, denominator] = attention(q, k, [v, 1])
    o = numerator * inverse,  where inverse = 1 / (denominator + EPSILON)

So backward is plain too, with [v, 1] for v, and for do the gradient of [numerator, denominator]:

    inverse * [do, offset],  where offset = -sum(o * do)

Neither wider tensor is ever in memory.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from ..factors import times
from ..operands import Narrowed
from .arguments import T
from .gates import Gates
from .state import SharedState, Writers
from .sweep import Job, Prefetched
from .tiles import padded

EPSILON = 1e-10
_OFFSET_ROWS = 32


class Denominators(NamedTuple, Generic[T]):
    """What backward needs of them. Each is [batch, heads, time]."""

    inverses: T
    offsets: T


def inverse_denominators(
    job: Job, queries: tk.SharedTile, state: SharedState, weights: Narrowed, gates: Gates
) -> tk.RegisterTile:
    """The output's formula for the column of ones, in which both products are sums along a row."""
    assert state.last_column is not None
    inter_chunk = (job.ker.load(queries) * state.last_column.T).sum(1)
    intra_chunk = weights.restored(weights.tile.sum(1))
    total = intra_chunk + times(inter_chunk, gates.on_reads)
    return 1 / (total * job.recurrence.read_scale + EPSILON)


@tk.kernel(independent=2, runtime=(0, 2))
def linear_offsets(ker: tk.Block, offsets: tk.Global, o: tk.Global, do: tk.Global) -> None:
    """offset = -sum(o * do) for each token. A block takes a few tokens."""
    batches, heads, length, value_dim = o.shape
    for batch, head, rows in ker.work(batches, heads, tk.blocks(length, _OFFSET_ROWS), persistent=False):
        here = batch, head, rows, tk.Span(0, padded(value_dim))
        offsets[batch, head, rows] = -(ker.load(o[here], wide=True) * do[here]).sum(1)


class SharedDenominators:
    """A chunk's inverses and offsets in a backward sweep, as columns. Without `normalize` both are None."""

    def __init__(self, job: Job, denominators: Denominators[tk.Global] | None) -> None:
        self._scale = job.recurrence.write_scale
        self._copies: list[tuple[tk.SharedTile, Prefetched]] = []
        self.inverses: tk.SharedTile | None = None
        self.offsets: tk.SharedTile | None = None
        if denominators is not None:
            self.inverses = job.ker.shared(job.tile.chunk, 1)
            self.offsets = job.ker.shared(job.tile.chunk, 1)
            self._copies.append((self.inverses, Prefetched(job, denominators.inverses)))
            self._copies.append((self.offsets, Prefetched(job, denominators.offsets)))

    def share(self, chunk: tk.Span) -> None:
        """The columns are this chunk's from the next `sync`."""
        for column, source in self._copies:
            column.store(source.values)
            source.advance(chunk)

    @property
    def writers(self) -> Writers:
        """How q and do write into the state's gradient."""
        if self.inverses is None or self.offsets is None:
            return Writers(self._scale)
        return Writers(self._scale, weights=self.inverses.T, last=self.offsets.T)
