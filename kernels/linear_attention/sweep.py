"""The loop that every chunked kernel runs: tokens write k v^T into a state that stays in registers, and queries read it.

A query of the key dim reads q^T S, and one of the value dim reads S q. The output is the first kind and dq the second. The state's
gradient follows the same recurrence in reverse, written by q and do; k reads dv from it, and v reads dk.

`normalize` gives v a last column of ones, and do one of `offsets`. Neither is in memory, so the state's last column is kept apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..packing import Sequences
from .gates import Decay, Prefetched
from .operands import narrow
from .segments import Segment, first_slot, segment_at
from .tiles import PERIOD, Tiles, padded, sweep_tiles

EPSILON = 1e-10


@dataclass(frozen=True)
class Recurrence:
    dtype: DType  # of the products' operands
    normalize: bool
    segment: int | None  # tokens a job, or None for a whole sequence
    read_scale: float
    write_scale: float = 1.0
    reverse: bool = False


class Read(NamedTuple):
    out: tk.Global
    queries: tk.Global
    by_key: bool  # whether the queries have the key dim, and so `out` the value dim


class Tokens(NamedTuple):
    """What is written into the state. The last two are for the gradients of `normalize`."""

    k: tk.Global
    v: tk.Global
    g: tk.Global | None
    cu_seqlens: tk.Global | None
    inverses: tk.Global | None = None  # of the denominators
    offsets: tk.Global | None = None  # -sum(o * do)


class States(NamedTuple):
    """Where the state comes from and goes to."""

    initial: tk.Global | None = None  # for each sequence
    starts: tk.Global | None = None  # for each segment, in place of `initial`
    final: tk.Global | None = None  # for each sequence
    summaries: tk.Global | None = None  # at the end of each segment
    decays: tk.Global | None = None  # log2 of each segment's whole decay
    history: tk.Global | None = None  # on entering each PERIOD tokens


def sweep(
    ker: tk.Block,
    recurrence: Recurrence,
    tokens: Tokens,
    states: States,
    reads: Sequence[Read] = (),
    inverses_out: tk.Global | None = None,
) -> None:
    """A whole kernel. A job is one head of one segment, and a slice of the dim that no read sums over."""
    (batches, heads, length, key_dim), value_dim = tokens.k.shape, tokens.v.shape[3]
    slices_values = not reads or reads[0].by_key
    whole_dim, sliced_dim = (key_dim, value_dim) if slices_values else (value_dim, key_dim)
    tile = ker.choose(
        *sweep_tiles(
            ker.target, whole_dim, sliced_dim, len(reads), recurrence.normalize or recurrence.dtype == dtypes.float16
        )
    )
    ker.launch(tile.warps, occupancy=tile.occupancy)
    sequences, whole = Sequences(ker, tokens.cu_seqlens, batches, length), tk.Span(0, padded(whole_dim))
    rows, slots = (sequences.count, 1) if recurrence.segment is None else sequences.slots(recurrence.segment)

    for row, slot, head, part in ker.work(rows, slots, heads, tk.blocks(sliced_dim, tile.width)):
        segment = segment_at(ker, sequences, row, slot, recurrence.segment)
        job = _Job(ker, recurrence, tile, tokens, segment, head, *((whole, part) if slices_values else (part, whole)))
        if states.starts is not None:
            with ker.when(segment.exists):
                job.load_state(states.starts[row, head, slot])
        elif states.initial is not None:
            job.load_state(states.initial[segment.sequence.number, head])
        job.run(reads, states.history, inverses_out)
        if states.final is not None:
            with ker.when(segment.is_first if recurrence.reverse else segment.is_last):
                job.store_state(states.final[segment.sequence.number, head])
        if states.summaries is not None:
            job.store_state(states.summaries[row, head, slot])
        if states.decays is not None:
            with ker.when(part.start == 0):
                states.decays[row, head, slot] = job.log_decay


class _Job:
    def __init__(
        self,
        ker: tk.Block,
        recurrence: Recurrence,
        tile: Tiles,
        tokens: Tokens,
        segment: Segment,
        head: Any,
        key_dims: tk.Span,
        value_dims: tk.Span,
    ) -> None:
        self._ker, self._recurrence, self._tile, self._tokens, self._segment = ker, recurrence, tile, tokens, segment
        self._head, self._key_dims, self._value_dims = head, key_dims, value_dims
        self._state, self._last_column = ker.zeros(key_dims.size, value_dims.size), ker.zeros(key_dims.size, 1)
        self.log_decay = ker.zeros(1, 1)
        self._decay = None if tokens.g is None else Decay(ker, tile.chunk)
        self._inverses, self._offsets = (
            None if x is None else ker.shared(tile.chunk, 1) for x in (tokens.inverses, tokens.offsets)
        )

    def load_state(self, source: tk.Global) -> None:
        value_dim = self._tokens.v.shape[3]
        self._state.assign(source[:, :value_dim][self._key_dims, self._value_dims])
        if self._recurrence.normalize:
            self._last_column.assign(source[self._key_dims, value_dim])

    def store_state(self, target: tk.Global) -> None:
        value_dim = self._tokens.v.shape[3]
        target[:, :value_dim][self._key_dims, self._value_dims] = self._state
        if self._recurrence.normalize:
            with self._ker.when(self._value_dims.start == 0):
                target[self._key_dims, value_dim] = self._last_column

    def run(self, reads: Sequence[Read], history: tk.Global | None, inverses_out: tk.Global | None) -> None:
        ker, tokens, recurrence, size = self._ker, self._tokens, self._recurrence, self._tile.chunk
        chunks = tk.blocks(self._segment.stop, size, self._segment.start)
        chunks, step = (chunks.reversed(), -size) if recurrence.reverse else (chunks, size)
        gates = None if tokens.g is None else Prefetched(ker, self._own(tokens.g), chunks[0], step, as_row=True)
        vectors = [
            (Prefetched(ker, self._own(source), chunks[0], step), shared)
            for source, shared in ((tokens.inverses, self._inverses), (tokens.offsets, self._offsets))
            if source is not None and shared is not None
        ]
        sources = [
            self._own(x)[:, self._key_dims if of_keys else self._value_dims].cast(recurrence.dtype)
            for x, of_keys in ((tokens.k, True), (tokens.v, False), *((read.queries, read.by_key) for read in reads))
        ]
        shares = bool(reads or vectors or gates)

        for chunk, (keys, values, *queries) in ker.pipeline(chunks, *sources, stages=self._tile.stages):
            if reads:  # before any product starts, or ptxas makes this wait for it
                self._narrowed = narrow(self._state, recurrence.dtype, by_row=False)
            if shares:
                ker.sync()  # every warp is done with what the last chunk shared
            scores = [ker.mma(x, (keys if read.by_key else values).T) for read, x in zip(reads, queries, strict=True)]
            if gates is not None and self._decay is not None:
                self.log_decay += self._decay.update(gates.values)
                gates.advance(chunk)
            for vector, shared in vectors:
                shared.store(vector.values)
                vector.advance(chunk)
            if reads:
                self._share_state()
            if shares:
                ker.sync()
            if history is not None:
                self._record(history, chunk)
            # The products are ordered so that masking, and then storing, overlap those that run in the background.
            outs = [
                ker.mma(x, self._shared_state if read.by_key else self._shared_state.T)
                for read, x in zip(reads, queries, strict=True)
            ]
            inverses_due = [
                self._read(out, x, pairs, values if read.by_key else keys, read.by_key)
                for read, out, x, pairs in zip(reads, outs, queries, scores, strict=True)
            ]
            self._write(keys, values)
            for read, out, inverses in zip(reads, outs, inverses_due, strict=True):
                if inverses_out is not None:
                    with ker.when(self._value_dims.start == 0):
                        self._own(inverses_out)[chunk] = inverses
                out *= recurrence.read_scale if inverses is None else inverses * recurrence.read_scale
                self._own(read.out)[chunk, self._value_dims if read.by_key else self._key_dims] = out

    def _own(self, x: tk.Global) -> tk.Global:
        return x[self._segment.sequence.batch, self._head, self._segment.sequence.tokens]

    def _share_state(self) -> None:
        dtype = self._recurrence.dtype
        self._shared_state = self._ker.shared(*self._state.shape, dtype)
        self._shared_state.store(self._narrowed.tile)
        if (
            self._recurrence.normalize
        ):  # rounded as the state is, so that the error cancels where the values are all alike
            self._shared_column = self._ker.shared(self._key_dims.size, 1)
            self._shared_column.store(self._last_column.cast(dtypes.float32 if dtype == dtypes.float16 else dtype))

    def _record(self, history: tk.Global, chunk: tk.Span) -> None:
        sequence = self._segment.sequence
        enters = (
            (chunk.stop % PERIOD == 0) | (chunk.stop >= sequence.length)
            if self._recurrence.reverse
            else chunk.start % PERIOD == 0
        )
        with self._ker.when(chunk.size == PERIOD or enters):
            self.store_state(
                history[
                    sequence.batch,
                    self._head,
                    first_slot(sequence, PERIOD, self._tokens.cu_seqlens) + chunk.start // PERIOD,
                ]
            )

    def _read(
        self,
        out: tk.RegisterTile,
        queries: tk.SharedTile,
        scores: tk.RegisterTile,
        written: tk.SharedTile,
        by_key: bool,
    ) -> Any:
        """Adds the chunk's own tokens to what was read from the state. Returns the inverse denominators that `out` still needs, if any."""
        ker, recurrence, decay, reverse = self._ker, self._recurrence, self._decay, self._recurrence.reverse
        offsets = None if by_key else self._offsets
        if offsets is not None:
            scores += offsets.T if reverse else offsets
        if decay is not None:
            scores = decay.between(scores, later_is_row=not reverse)
        position = tk.Span(0, self._tile.chunk).indices
        visible = position <= position.T if reverse else position >= position.T
        weights = narrow(tk.where(visible, self._weighted(scores), 0.0), recurrence.dtype)

        if self._narrowed.unit is not None:
            out *= self._narrowed.unit
        if offsets is not None:
            out.assign(
                tk.apply(
                    lambda x, column, offset: x + column * offset,
                    out,
                    self._shared_column.T,
                    1.0 if reverse else offsets,
                )
            )
        reaching = None if decay is None else (decay.to_end if reverse else decay.from_start).T
        if reaching is not None:
            out *= reaching
        weights.add_product(ker, written, out)

        if reverse or not recurrence.normalize:
            return None
        if not by_key:
            return self._inverses
        earlier = (ker.load(queries) * self._shared_column.T).sum(1)
        total = weights.restored(weights.tile.sum(1)) + (earlier if reaching is None else earlier * reaching)
        return 1 / (total * recurrence.read_scale + EPSILON)

    def _write(self, keys: tk.SharedTile, values: tk.SharedTile) -> None:
        ker, recurrence, decay = self._ker, self._recurrence, self._decay
        if decay is None and not recurrence.normalize and recurrence.write_scale == 1:
            ker.mma(keys.T, values, into=self._state)
            return
        weighted = self._weighted(ker.load(keys.T))
        if decay is not None:
            weighted = weighted * (decay.from_start if recurrence.reverse else decay.to_end)
            self._state *= decay.whole
            self._last_column *= decay.whole
        left = narrow(weighted, recurrence.dtype)
        if recurrence.normalize:
            terms = left.tile * self._offsets.T if recurrence.reverse and self._offsets is not None else left.tile
            self._last_column += left.restored(terms.sum(1))
        left.add_product(ker, values, self._state)

    def _weighted(self, tile: tk.RegisterTile) -> tk.RegisterTile:
        """Each column belongs to a token that writes, and is scaled as that token is."""
        if self._recurrence.reverse and self._inverses is not None:
            tile = tile * self._inverses.T
        return tile if self._recurrence.write_scale == 1 else tile * self._recurrence.write_scale
