"""key_backward.py's gradients with a gate per channel. The pairs of tokens go by the levels of channel_gates.py."""

from __future__ import annotations

from tinygrad import dtypes

import tinytk as tk

from ..factors import times
from ..matrices import square_indices
from ..segments import Timeline
from . import table
from .arguments import Inputs, Recurrence, chunk_kernel, heads_of
from .channel_gates import (
    GateGradient,
    Level,
    decay_over,
    from_start_intervals,
    gate_operand,
    level_units,
    levels,
    ones_at,
    to_end_intervals,
)
from .chunks import chunks_of
from .key_backward import Given, KeyGrads, value_sums
from .products import counted_in, in_units, unit_of
from .tiles import bounded_dtype, key_gradient_tiles


@chunk_kernel()
def delta_channel_backward(
    ker: tk.Block,
    grads: KeyGrads[tk.Global],
    inputs: Inputs[tk.Global],
    given: Given[tk.Global],
    tables: tk.Global,
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
) -> None:
    """At a level with the factors F, Q' = F * Q, and K' = F * K, times beta for the tokens that write:

        dQ' = dP K'        dK' = dA K' + dA^T K' + dP^T Q'        dg += I^T (Q' * dQ' + K' * dK')

    with dP and dA masked to the level's pairs. The state's own decay counts as a read by the last token.
    """
    assert inputs.g is not None and grads.g is not None
    size, dtype = recurrence.chunk, bounded_dtype(ker.target)
    key_dim = inputs.k.shape[3]
    tile = ker.choose(*key_gradient_tiles(ker.target, size, key_dim))
    ker.launch(tile.warps)
    row, col = square_indices(size)
    dg_has_two_parts = recurrence.two_parts or given.forward.states.dtype == dtypes.float16

    for chunk in chunks_of(ker, inputs.v, heads_of(inputs), timeline, size):
        q, k, g = chunk.of(inputs.q), chunk.of(inputs.k), chunk.of(inputs.g)
        beta_grads = ker.zeros(size, 1)
        for dims in ker.range(tk.blocks(key_dim, tile.key_width)):
            own_gates = gate_operand(ker, g[:, dims])
            sums = value_sums(ker, chunk, given, dims, tile, is_gated=True)
            with ker.fetch(q[:, dims], k[:, dims], tables[chunk.here]) as (queries, keys, numbers):
                gates = ker.share(own_gates)
                factors = table.rows_of(numbers)
                beta = ker.load(factors.beta.T)
                pair_grads = sums.pair_grads(factors)
                diagonal = tk.where(row == col, pair_grads[0], 0.0).sum(1)
                unit = unit_of(pair_grads, dtype)
                narrowed = [ker.share(in_units(each, unit).cast(dtype)) for each in pair_grads]
                dg = GateGradient(ker, size, dims.size, two_parts=dg_has_two_parts)

                # Through the state.
                ones = ones_at(ker, from_start_intervals(size))
                from_start = decay_over(ker, ones, gates)
                dq = sums.queries * from_start * factors.query_scales.T
                dk = sums.reading_grads(factors.key_scales.T) * from_start
                own_decay = tk.where(row == size - 1, from_start * sums.whole, 0.0)
                dg.add(dg.shared(ones), dq * queries + dk * keys + own_decay)
                ones = ones_at(ker, to_end_intervals(size))
                writing = sums.writing * decay_over(ker, ones, gates) * factors.key_scales.T
                dg.add(dg.shared(ones), writing * keys * beta)

                # A token reads its own write, undecayed.
                dq += keys * (diagonal * beta)
                writing += queries * diagonal
                dk += writing * beta
                writes = (writing * keys).sum(1, partial=True)

                # Through the other tokens.
                units = level_units(ker, queries, keys, recurrence)
                with counted_in(unit, dq, dk, writes, dg.total):
                    for level in levels(ker, size):
                        ones = ones_at(ker, level.intervals)
                        to_middle = decay_over(ker, ones, gates)
                        shared_ones = dg.shared(ones)
                        weights = tk.where(level.reads, 1.0, beta)
                        level_queries = in_units(to_middle * queries, units.queries)
                        level_keys = in_units(to_middle * keys * weights, units.keys)
                        level_dq, level_dk = _level_grads(ker, level, narrowed, level_queries, level_keys)
                        level_dq *= times(to_middle, units.keys)
                        level_dk *= times(to_middle, units.queries)
                        dq += level_dq
                        dk += level_dk * weights
                        key_terms = level_dk * keys
                        writes += tk.where(level.reads, 0.0, key_terms.sum(1, partial=True))
                        dg.add(shared_ones, level_dq * queries + key_terms * weights)

                chunk.of(grads.q)[:, dims] = dq
                chunk.of(grads.k)[:, dims] = dk
                chunk.of(grads.g)[:, dims] = dg.total
                beta_grads += writes.sum(1)
        if grads.beta is not None:
            chunk.of(grads.beta).store(beta_grads)


def _level_grads(
    ker: tk.Block,
    level: Level,
    pair_grads: list[tk.SharedTile],
    level_queries: tk.RegisterTile,
    level_keys: tk.RegisterTile,
) -> tuple[tk.RegisterTile, tk.RegisterTile]:
    """dQ' and dK'. `pair_grads` have the operands' dtype already."""
    dtype = pair_grads[0].dtype
    queries = ker.share(level_queries.cast(dtype))
    keys = ker.share(level_keys.cast(dtype))
    score_grads, *if_erasing = (ker.share(tk.where(level.pairs, each, 0.0).cast(dtype)) for each in pair_grads)
    dq = ker.mma(score_grads, keys)
    dk = ker.mma(score_grads.T, queries)
    for overlap_grads in if_erasing:
        ker.mma(overlap_grads, keys, into=dk)
        ker.mma(overlap_grads.T, keys, into=dk)
    return dq, dk
