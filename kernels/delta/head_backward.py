"""key_backward.py's gradients with a gate per head, or none. The decay is then a factor of each pair of tokens."""

from __future__ import annotations

import tinytk as tk

from ..decay import decayed_pairs
from ..matrices import sums_before
from ..segments import Timeline
from . import table
from .arguments import Inputs, Parts, Recurrence, chunk_kernel, heads_of
from .chunks import chunks_of
from .key_backward import Given, KeyGrads, value_sums
from .products import counted_in, in_units, multiply, shared_parts, transposed, unit_of
from .tiles import key_gradient_tiles


@chunk_kernel()
def delta_key_backward(
    ker: tk.Block,
    grads: KeyGrads[tk.Global],
    inputs: Inputs[tk.Global],
    given: Given[tk.Global],
    tables: tk.Global,
    timeline: Timeline[tk.Global],
    *,
    recurrence: Recurrence,
) -> None:
    """With pairs = dP * Q K^T + dA * K K^T, and reads and writes each token's terms through the state:

        dbeta[j] = writes[j] + sum over i of pairs[i, j]
        dg[t]    = sum over i >= t of reads[i] + sum over j < t of beta[j] (writes[j] + sum over i >= t of pairs[i, j])

    The state's own decay, whole * sum(S * dS), counts as a read by the last token.
    """
    size, dtype = recurrence.chunk, given.forward.states.dtype
    key_dim = inputs.k.shape[3]
    tile = ker.choose(*key_gradient_tiles(ker.target, size, key_dim))
    ker.launch(tile.warps)
    is_last = tk.Span(0, size).indices == size - 1

    for chunk in chunks_of(ker, inputs.v, heads_of(inputs), timeline, size):
        q, k = chunk.of(inputs.q).cast(dtype), chunk.of(inputs.k).cast(dtype)
        beta_grads, gate_grads = ker.zeros(1, size, wide=2), ker.zeros(1, size, wide=2)
        for dims in ker.range(tk.blocks(key_dim, tile.key_width)):
            sums = value_sums(ker, chunk, given, dims, tile, is_gated=grads.g is not None)
            whole_grad = None if sums.whole is None else sums.whole.sum(1)
            with ker.fetch(q[:, dims], k[:, dims], tables[chunk.here]) as (queries, keys, numbers):
                factors = table.rows_of(numbers)
                log2_decays = factors.log2_decays

                # The pairs of tokens come first, since sharing them frees their registers.
                pair_grads = sums.pair_grads(factors)
                if grads.g is not None:
                    pair_grads = [decayed_pairs(each, log2_decays) for each in pair_grads]
                written = [each * factors.beta for each in pair_grads]
                unit = unit_of(written, dtype)
                score_grads, *if_erasing = (shared_parts(ker, in_units(each, unit), dtype) for each in written)
                pairs = pair_grads[0] * ker.mma(queries, keys.T)
                if if_erasing:
                    pairs += pair_grads[1] * ker.mma(keys, keys.T)
                as_writer = beta_grads.like(pairs.sum(0))
                if grads.g is not None:
                    as_reader = (pairs * factors.beta).sum(1)

                # Through the state.
                to_end = tk.exp2(log2_decays[:, size - 1] - log2_decays.T)
                dq = sums.queries * factors.query_reads.T
                dk = sums.reading_grads(factors.key_reads.T)
                writing = sums.writing * (to_end * factors.key_scales.T)
                writes = beta_grads.like((writing * keys).sum(1).T)
                beta_grads += writes + as_writer
                if whole_grad is not None:
                    reads = (dq * queries + dk * keys).sum(1)
                    reads += tk.where(is_last, whole_grad * factors.whole[:, 0], 0.0)
                    spanning = beta_grads.like((reads + as_reader).T) - as_writer * factors.beta
                    gate_grads += spanning.cumsum(1, reverse=True) + sums_before(writes * factors.beta, axis=1)
                dk += writing * factors.beta.T

                # Through the other tokens.
                with counted_in(unit, dq, dk):
                    multiply(ker, score_grads, Parts(keys), into=dq)
                    ker.mma(score_grads.high.T, queries, into=dk)
                    for overlap_grads in if_erasing:
                        multiply(ker, overlap_grads, Parts(keys), into=dk)
                        multiply(ker, transposed(overlap_grads), Parts(keys), into=dk)
                chunk.of(grads.q)[:, dims] = dq
                chunk.of(grads.k)[:, dims] = dk
        if grads.beta is not None:
            chunk.of(grads.beta).T.store(beta_grads)
        if grads.g is not None:
            chunk.of(grads.g).T.store(gate_grads)
