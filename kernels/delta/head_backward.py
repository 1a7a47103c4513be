"""key_backward.py's gradients with a gate per head, or none. The decay is then a factor of each pair of tokens."""

from __future__ import annotations

import tinytk as tk

from ..decay import decayed_pairs
from ..segments import Timeline
from . import table
from .arguments import Inputs, Parts, Recurrence, chunk_kernel, heads_of
from .chunks import chunks_of
from .key_backward import Given, KeyGrads, value_sums
from .products import multiply, shared_parts, transposed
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
    tile = ker.choose(*key_gradient_tiles(ker.target, size, key_dim, per_channel=False))
    ker.launch(tile.warps)
    is_last = tk.Span(0, size).indices == size - 1

    for chunk in chunks_of(ker, inputs.v, heads_of(inputs), timeline, size):
        q, k = chunk.of(inputs.q).cast(dtype), chunk.of(inputs.k).cast(dtype)
        beta_grads, gate_grads = ker.zeros(1, size, wide=2), ker.zeros(1, size, wide=2)
        for dims in ker.range(tk.blocks(key_dim, tile.key_width)):
            sums = value_sums(ker, chunk, given, dims, tile, is_gated=grads.g is not None)
            with ker.fetch(q[:, dims], k[:, dims], tables[chunk.here]) as (queries, keys, numbers):
                factors = table.rows_of(numbers)
                log2_decays = factors.log2_decays
                to_end = tk.exp2(log2_decays[:, size - 1] - log2_decays.T)

                # Through the state.
                dq = sums.queries * factors.query_reads.T
                dk = sums.reading_grads(factors.key_reads.T)
                writing = sums.writing * (to_end * factors.key_scales.T)
                writes = (writing * keys).sum(1)
                if sums.whole is not None:
                    reads = (dq * queries + dk * keys).sum(1)
                    reads += tk.where(is_last, sums.whole.sum(1) * factors.whole[:, 0], 0.0)
                dk += writing * factors.beta.T

                # Through the other tokens.
                score_grads, overlap_grads = sums.pair_grads(factors)
                if grads.g is not None:
                    score_grads = decayed_pairs(score_grads, log2_decays)
                    overlap_grads = None if overlap_grads is None else decayed_pairs(overlap_grads, log2_decays)
                pairs = score_grads * ker.mma(queries, keys.T)
                written_scores = shared_parts(ker, score_grads * factors.beta, dtype)
                if overlap_grads is not None:
                    pairs += overlap_grads * ker.mma(keys, keys.T)
                    written_overlaps = shared_parts(ker, overlap_grads * factors.beta, dtype)
                multiply(ker, written_scores, Parts(keys), into=dq)
                ker.mma(written_scores.high.T, queries, into=dk)
                if overlap_grads is not None:
                    multiply(ker, written_overlaps, Parts(keys), into=dk)
                    multiply(ker, transposed(written_overlaps), Parts(keys), into=dk)
                chunk.of(grads.q)[:, dims] = dq
                chunk.of(grads.k)[:, dims] = dk

                own_writes = beta_grads.like(writes.T)
                as_writer = beta_grads.like(pairs.sum(0))
                beta_grads += own_writes + as_writer
                if grads.g is not None:
                    as_reader = beta_grads.like((reads + (pairs * factors.beta).sum(1)).T)
                    gate_grads += (as_reader - as_writer * factors.beta).cumsum(1, reverse=True)
                    gate_grads += _sums_before(own_writes * factors.beta)
        if grads.beta is not None:
            chunk.of(grads.beta).T.store(beta_grads)
        if grads.g is not None:
            chunk.of(grads.g).T.store(gate_grads)


def _sums_before(row: tk.RegisterTile) -> tk.RegisterTile:
    (sums,), _ = tk.scan(lambda a, b: (a[0] + b[0],), [row], identity=[0], axis=1, exclusive=True)
    return sums
