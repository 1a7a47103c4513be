"""key_backward.py's gradients with a gate per channel. The pairs of tokens go by the levels of channel_gates.py."""

from __future__ import annotations

from tinygrad import dtypes

import tinytk as tk

from ..factors import times
from ..matrices import square_indices
from ..segments import Timeline
from . import table
from .arguments import Inputs, Recurrence, chunk_kernel, heads_of
from .channel_gates import ChannelGates, GateGradient, Level, from_start_intervals, levels, to_end_intervals
from .chunks import chunks_of
from .key_backward import Given, KeyGrads, value_sums
from .products import in_units, unit_of
from .tiles import key_gradient_tiles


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
    size, dtype = recurrence.chunk, recurrence.dtype
    key_dim = inputs.k.shape[3]
    tile = ker.choose(*key_gradient_tiles(ker.target, size, key_dim, per_channel=True))
    ker.launch(tile.warps)
    row, col = square_indices(size)

    for chunk in chunks_of(ker, inputs.v, heads_of(inputs), timeline, size):
        q, k, g = chunk.of(inputs.q), chunk.of(inputs.k), chunk.of(inputs.g)
        beta_grads = ker.zeros(size, 1)
        for dims in ker.range(tk.blocks(key_dim, tile.key_width)):
            sums = value_sums(ker, chunk, given, dims, tile, is_gated=True)
            with ker.fetch(q[:, dims], k[:, dims], g[:, dims], tables[chunk.here]) as tiles:
                query_tile, key_tile, log_gates, numbers = tiles
                queries, keys = ker.load(query_tile), ker.load(key_tile)
                gates = ChannelGates(ker, log_gates)
                factors = table.rows_of(numbers)
                beta = ker.load(factors.beta.T)
                dg = GateGradient(ker, size, dims.size, two_parts=given.forward.states.dtype == dtypes.float16)

                # Through the state.
                from_start = gates.decay_over(from_start_intervals(size))
                dq = sums.queries * from_start * factors.query_scales.T
                dk = sums.reading_grads(factors.key_scales.T) * from_start
                own_decay = tk.where(row == size - 1, from_start * sums.whole, 0.0)
                dg.add(from_start_intervals(size), dq * queries + dk * keys + own_decay)
                writing = sums.writing * gates.decay_over(to_end_intervals(size)) * factors.key_scales.T
                dg.add(to_end_intervals(size), writing * keys * beta)

                # A token reads its own write, undecayed.
                pair_grads = sums.pair_grads(factors)
                diagonal = tk.where(row == col, pair_grads[0], 0.0).sum(1)
                dq += keys * (diagonal * beta)
                writing += queries * diagonal

                # Through the other tokens.
                unit = unit_of(pair_grads, dtype)
                narrowed = [in_units(each, unit).cast(dtype) for each in pair_grads]
                for level in levels(ker, size):
                    to_middle = gates.decay_over(level.intervals)
                    level_queries = to_middle * queries
                    level_keys = to_middle * keys * tk.where(level.reads, 1.0, beta)
                    level_dq, level_dk = _level_grads(ker, level, narrowed, unit, level_queries, level_keys)
                    dq += to_middle * level_dq
                    dk += tk.where(level.reads, to_middle * level_dk, 0.0)
                    writing += tk.where(level.reads, 0.0, to_middle * level_dk)
                    dg.add(level.intervals, level_queries * level_dq + level_keys * level_dk)

                chunk.of(grads.q)[:, dims] = dq
                chunk.of(grads.k)[:, dims] = dk + writing * beta
                chunk.of(grads.g)[:, dims] = dg.total
                beta_grads += (writing * keys).sum(1)
        if grads.beta is not None:
            chunk.of(grads.beta).store(beta_grads)


def _level_grads(
    ker: tk.Block,
    level: Level,
    pair_grads: list[tk.RegisterTile],
    unit: tk.RegisterTile | None,
    level_queries: tk.RegisterTile,
    level_keys: tk.RegisterTile,
) -> tuple[tk.RegisterTile, tk.RegisterTile]:
    """dQ' and dK'. `pair_grads` are operands already, in this unit."""
    dtype = pair_grads[0].dtype
    score_grads, *if_erasing = (ker.share(tk.where(level.pairs, each, 0.0).cast(dtype)) for each in pair_grads)
    queries = ker.share(level_queries.cast(dtype))
    keys = ker.share(level_keys.cast(dtype))
    dq = ker.mma(score_grads, keys)
    dk = ker.mma(score_grads.T, queries)
    for overlap_grads in if_erasing:
        ker.mma(overlap_grads, keys, into=dk)
        ker.mma(overlap_grads.T, keys, into=dk)
    return times(dq, unit), times(dk, unit)
