"""The gate's gradient, and the history of states that the backward sweeps keep for it.

It is found for each chunk on its own, from the state that enters it and the gradient of the state that leaves it. A
running sum of q . dq - k . dk would need neither, but its rounding errors grow with the length.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from ..decay import ERASING, Decay
from ..factors import add_in_place
from ..matrices import below, sums_before, tril
from ..operands import narrow
from ..packing import Sequences
from ..segments import Timeline
from .arguments import Inputs, Recurrence, T, sweep_kernel
from .normalize import Denominators
from .state import State
from .sweep import Job
from .tiles import PERIOD, GateTiles, gate_tiles


class History(NamedTuple, Generic[T]):
    """Each is [batch, heads, slots, K, V], with a slot for each PERIOD tokens."""

    states: T  # S before those tokens
    state_grads: T  # dS after them


def record_state(job: Job, state: State, history: tk.Global, chunk: tk.Span) -> None:
    """Stores the state, if `chunk` is the first of its PERIOD tokens that the sweep meets."""
    sequence = job.segment.sequence
    enters: tk.Scalar | bool
    if chunk.size == PERIOD:
        enters = True
    elif job.recurrence.reverse:
        enters = (chunk.stop % PERIOD == 0) | (chunk.stop >= sequence.length)
    else:
        enters = chunk.start % PERIOD == 0
    slot = sequence.first_slot(PERIOD) + chunk.start // PERIOD
    with job.ker.when(enters):
        state.store(history[sequence.batch, job.head, slot])


class _Chunk(NamedTuple):
    """One job's windows: PERIOD tokens of one head, and their slot of the history."""

    queries: tk.Global
    keys: tk.Global
    values: tk.Global
    out_grads: tk.Global
    history: History[tk.Global]
    tile: GateTiles


class _QueryScales(NamedTuple):
    """What query i brings to its pairs is weights[i] * [do[i], offsets[i]]; without `normalize`, scale * do[i]."""

    offsets: tk.RegisterTile | None
    weights: tk.RegisterTile | float


@sweep_kernel()
def linear_gate_backward(
    ker: tk.Block,
    dg: tk.Global,
    inputs: Inputs[tk.Global],
    do: tk.Global,
    history: History[tk.Global],
    timeline: Timeline[tk.Global],
    denominators: Denominators[tk.Global] | None,
    *,
    recurrence: Recurrence,
) -> None:
    """Gate t decays every pair of a key j < t and a query i >= t, so dg[t] is the sum of those pairs' terms.

    They are of four kinds, by which of a pair's tokens are in t's chunk. With the decay factors of decay.py:

        both       pairs[i, j] = scale * between[i, j] * (q[i] . k[j]) * (do[i] . v[j])
        the query  as_query[i] = scale * from_start[i] * q[i]^T S do[i]
        the key    as_key[j]   = to_end[j] * k[j]^T dS v[j]
        neither    passing     = whole * sum(S * dS)

    All chunks run in parallel. Each streams S and dS in square blocks, and ends with cumulative sums.
    """
    q, k, v, g = inputs
    assert g is not None
    batches, heads, length, key_dim = k.shape
    tile = ker.choose(*gate_tiles(key_dim, v.shape[3]))
    sequences = Sequences(ker, timeline.cu_seqlens, batches, length)

    for row, slot, head in ker.work(*sequences.slots(PERIOD), heads):
        sequence, span = sequences.block_at(row, slot, PERIOD)

        def own(x: tk.Global) -> tk.Global:
            return x[sequence.batch, head, sequence.tokens][span]

        queries, keys, values, out_grads = (own(x).cast(recurrence.dtype) for x in (q, k, v, do))
        states = History(history.states[row, head, slot], history.state_grads[row, head, slot])
        chunk = _Chunk(queries, keys, values, out_grads, states, tile)
        with ker.when(span.start < sequence.length):
            decay = Decay(ker, PERIOD)
            ker.sync()  # every warp is done with what the last job shared
            decay.share(ker.load(own(g).T, wide=True))
            ker.sync()
            if denominators is None:
                scales = _QueryScales(None, recurrence.read_scale)
            else:
                offsets = ker.load(own(denominators.offsets))
                scales = _QueryScales(offsets, own(denominators.inverses) * recurrence.read_scale)
            total = _sum_over_pairs(ker, chunk, decay, scales)
            own(dg).store(tk.where(own(g) < ERASING, 0.0, total))


def _sum_over_pairs(ker: tk.Block, chunk: _Chunk, decay: Decay, scales: _QueryScales) -> tk.RegisterTile:
    as_query, as_key, passing = _through_states(ker, chunk, scales.offsets)
    as_key *= decay.to_end.T

    scores = _pair_products(ker, chunk.queries, chunk.keys, chunk.tile)
    score_grads = _pair_products(ker, chunk.out_grads, chunk.values, chunk.tile)
    add_in_place(score_grads, scales.offsets)  # dO's last column, times V's
    pairs = below(decay.between(scores * score_grads) * scales.weights)

    # No term is added and then taken away again: under a steep gate, the rounding would be all that is left.
    across = tril(sums_before(pairs, axis=1)).sum(0).T
    from_queries = (as_query * decay.from_start.T * scales.weights).cumsum(0, reverse=True)
    return across + from_queries + sums_before(as_key, axis=0) + passing.sum(0) * decay.whole


def _through_states(
    ker: tk.Block, chunk: _Chunk, offsets: tk.RegisterTile | None
) -> tuple[tk.RegisterTile, tk.RegisterTile, tk.RegisterTile]:
    """q^T S do and k^T dS v for each token, and a column whose sum is sum(S * dS)."""
    width, stages = chunk.tile
    key_blocks = tk.blocks(chunk.keys.shape[1], width)
    value_blocks = tk.blocks(chunk.history.states.shape[1], width)

    def windows(step: tk.Scalar) -> tuple[tk.Global, ...]:
        key_dims = key_blocks[step // value_blocks.count]
        value_dims = value_blocks[step % value_blocks.count]
        return (
            chunk.queries[:, key_dims],
            chunk.keys[:, key_dims],
            chunk.out_grads[:, value_dims],
            chunk.values[:, value_dims],
            chunk.history.states[key_dims, value_dims],
            chunk.history.state_grads[key_dims, value_dims],
        )

    def widened(block: tk.SharedTile, step: tk.Scalar, last: tk.Tile | float | None) -> tk.Tile:
        """A block of do or v, with the last column that `normalize` gives it."""
        if offsets is None:
            return block
        column = value_blocks[step % value_blocks.count].indices.T
        return tk.where(column == chunk.values.shape[1], last, block)

    as_query = ker.zeros(PERIOD, 1)
    as_key = ker.zeros(PERIOD, 1)
    passing = ker.zeros(width, 1)
    for step, tiles in ker.pipeline(key_blocks.count * value_blocks.count, windows, stages=stages):
        queries, keys, out_grads, values, state, state_grad = tiles
        as_query += (_times_state(ker, queries, state) * widened(out_grads, step, offsets)).sum(1)
        as_key += (_times_state(ker, keys, state_grad) * widened(values, step, 1.0)).sum(1)
        passing += (ker.load(state) * state_grad).sum(1)
    return as_query, as_key, passing


def _times_state(ker: tk.Block, left: tk.SharedTile, state: tk.SharedTile) -> tk.RegisterTile:
    if state.dtype == left.dtype:
        return ker.mma(left, state)
    narrowed = narrow(ker.load(state), left.dtype, by_row=False)
    return narrowed.restored(ker.mma(left, narrowed.tile))


def _pair_products(ker: tk.Block, a: tk.Global, b: tk.Global, tile: GateTiles) -> tk.RegisterTile:
    """a @ b.T, summed over blocks of the head dim."""
    total = ker.zeros(PERIOD, PERIOD)
    for _, (left, right) in ker.pipeline(tk.blocks(a.shape[1], tile.width), a.T, b.T, stages=tile.stages):
        ker.mma(left.T, right, into=total)
    return total
