"""The state that a sweep carries from chunk to chunk: reading it, updating it, and moving it to and from memory.

With `normalize` it has one more column, for the values' column of ones. That is a tile of its own, so that the products
keep their sizes.
"""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import dtypes

import tinytk as tk

from ..factors import add_in_place, multiply_in_place, times
from ..operands import Narrowed, narrow
from .arguments import Entry
from .gates import Gates
from .sweep import Job


class Writers(NamedTuple):
    """Token t writes scale * weights[t] * k[t] [v[t], last[t]]^T. Both tiles are rows, and None stands for ones."""

    scale: float = 1.0
    weights: tk.SharedTile | None = None
    last: tk.SharedTile | None = None

    def weigh(self, tile: tk.RegisterTile) -> tk.RegisterTile:
        """`tile` has a column for each token."""
        weighted = times(tile, self.weights)
        return weighted if self.scale == 1 else weighted * self.scale


_UNWEIGHTED = Writers()


class SharedState(NamedTuple):
    """The state on entering a chunk, as an operand that every warp can read. It stands for `matrix * unit`."""

    matrix: tk.SharedTile
    unit: tk.RegisterTile | None
    last_column: tk.SharedTile | None

    def finish_read(self, product: tk.RegisterTile, gates: Gates, *, last: tk.Tile | float | None = None) -> None:
        """Makes a product x @ matrix, or x @ matrix.T, into the inter-chunk term: what each token sees of the state.

        The second kind sums over the value dim, so with `normalize` it needs x's `last` column.
        """
        multiply_in_place(product, self.unit)
        if self.last_column is not None and last is not None:
            product.assign(tk.apply(lambda total, a, b: total + a * b, product, self.last_column.T, last))
        multiply_in_place(product, gates.on_reads)


class State:
    """A job's slice of the state, in float32 registers."""

    def __init__(self, job: Job, entry: Entry[tk.Global], value_dim: int) -> None:
        self._job = job
        self._value_dim = value_dim
        self._matrix = job.ker.zeros(job.key_dims.size, job.value_dims.size)
        self._last_column = job.ker.zeros(job.key_dims.size, 1) if job.recurrence.normalize else None
        begins_sweep = job.segment.is_last if job.recurrence.reverse else job.segment.is_first
        if entry.per_sequence is not None:
            with job.ker.when(begins_sweep):
                self._load(job.sequence_of(entry.per_sequence))
        if entry.per_segment is not None:
            with job.ker.when(job.segment.exists ^ begins_sweep):
                self._load(job.segment_of(entry.per_segment))

    def narrowed(self) -> Narrowed:
        """Call it before any of the chunk's products starts, or ptxas makes it wait for that product."""
        return narrow(self._matrix, self._job.recurrence.dtype, by_row=False)

    def share(self, narrowed: Narrowed) -> SharedState:
        """The result is valid from the next `sync`."""
        ker, dtype = self._job.ker, self._job.recurrence.dtype
        matrix = ker.shared(*self._matrix.shape, dtype)
        matrix.store(narrowed.tile)
        if self._last_column is None:
            return SharedState(matrix, narrowed.unit, None)
        # Rounded as the matrix is, so that the error cancels where the values are all alike. Float16 lacks the range.
        last_column = ker.shared(*self._last_column.shape)
        last_column.store(self._last_column.cast(dtypes.float32 if dtype == dtypes.float16 else dtype))
        return SharedState(matrix, narrowed.unit, last_column)

    def update(self, keys: tk.SharedTile, values: tk.SharedTile, gates: Gates, writers: Writers = _UNWEIGHTED) -> None:
        """S = on_state * S + (on_writes * K^T) V."""
        ker, recurrence = self._job.ker, self._job.recurrence
        if gates.on_writes is None and not recurrence.normalize and writers.scale == 1:
            ker.mma(keys.T, values, into=self._matrix)  # the keys need not pass through registers
            return
        weighted_keys = times(writers.weigh(ker.load(keys.T)), gates.on_writes)
        multiply_in_place(self._matrix, gates.on_state)
        if self._last_column is not None:
            multiply_in_place(self._last_column, gates.on_state)
        left = narrow(weighted_keys, recurrence.dtype)
        if self._last_column is not None:
            add_in_place(self._last_column, left.restored(times(left.tile, writers.last).sum(1)))
        left.mma(ker, values, into=self._matrix)

    def store(self, target: tk.Global) -> None:
        job = self._job
        target[:, : self._value_dim][job.key_dims, job.value_dims] = self._matrix
        if self._last_column is not None:
            with job.ker.when(job.value_dims.start == 0):  # every slice of the values has the same one
                target[job.key_dims, self._value_dim] = self._last_column

    def store_final(self, states: tk.Global) -> None:
        """Into its sequence's entry of `states`, if the sweep over that sequence ends with this job."""
        job = self._job
        with job.ker.when(job.segment.is_first if job.recurrence.reverse else job.segment.is_last):
            self.store(job.sequence_of(states))

    def _load(self, source: tk.Global) -> None:
        job = self._job
        self._matrix.assign(source[:, : self._value_dim][job.key_dims, job.value_dims])
        if self._last_column is not None:
            self._last_column.assign(source[job.key_dims, self._value_dim])
