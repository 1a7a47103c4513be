"""The gate's gradient. Gate t decays every pair of a key j < t and a query i >= t, so dg[t] sums those pairs' terms.

From one token to the next, a pair starts to count at its key, and stops at its query:

    dg[t + 1] = dg[t] + as_key[t] - as_query[t]

The two sweeps find these terms. They are k . dk and q . dq, without the token's pair with itself, and before a pair's
weight is rounded, so that each pair within a chunk cancels exactly. Pairs that pass through the state do not, so the
running sum starts afresh every PERIOD tokens, from dg[t] = sum(S * dS) for the state before token t.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple

import tinytk as tk

from ..decay import ERASING
from ..packing import Sequences
from ..segments import Timeline
from ..sizes import power_of_two_from
from .arguments import T, sweep_kernel
from .state import State
from .sweep import Job
from .tiles import NARROWEST_SLICE, PERIOD

_STATE_ELEMENTS = 4096  # that are summed at a time


class GateTerms(NamedTuple, Generic[T]):
    """What one sweep leaves for the gate's gradient."""

    states: T  # [batch, heads, slots, K, V]: S or dS, before every PERIOD tokens
    tokens: T  # [batch, heads, time, slices]: as_query or as_key, in parts that add up over the key dim


def record_state(job: Job, state: State, terms: GateTerms[tk.Global], chunk: tk.Span) -> None:
    """`state` is the one before the chunk's first token."""
    sequence = job.segment.sequence
    slot = sequence.first_slot(PERIOD) + chunk.start // PERIOD
    with job.ker.when(chunk.start % PERIOD == 0):
        state.store(terms.states[sequence.batch, job.head, slot])


def pair_terms(
    pairs: tk.RegisterTile, through_state: tk.RegisterTile, is_partner: Callable[[tk.Tile, tk.Tile], tk.Tile]
) -> tk.RegisterTile:
    """For each token, the sum of its row of `through_state`, and of `pairs` with its partners in the chunk."""
    position = tk.Span(0, pairs.shape[0]).indices
    within = tk.where(is_partner(position, position.T), pairs, 0.0).sum(1, partial=True)
    beyond = through_state.sum(1, partial=True)
    return (within + beyond).sum(1) if within.shape == beyond.shape else within.sum(1) + beyond.sum(1)


def record_tokens(job: Job, column: tk.RegisterTile, terms: GateTerms[tk.Global], chunk: tk.Span) -> None:
    own = job.tokens_of(terms.tokens)[chunk]
    first = job.key_dims.start // NARROWEST_SLICE
    for number in range(job.key_dims.size // NARROWEST_SLICE):
        own[:, tk.Span(first + number, 1)] = column.like(0.0) if number else column


@sweep_kernel()
def linear_gate_backward(
    ker: tk.Block,
    dg: tk.Global,
    g: tk.Global,
    of_queries: GateTerms[tk.Global],
    of_keys: GateTerms[tk.Global],
    timeline: Timeline[tk.Global],
) -> None:
    """The running sum. A job is PERIOD tokens of one head."""
    batches, heads, length = g.shape
    sequences = Sequences(ker, timeline.cu_seqlens, batches, length)
    slices = tk.Span(0, power_of_two_from(of_keys.tokens.shape[3]))

    for row, slot, head in ker.work(*sequences.slots(PERIOD), heads, persistent=False):
        sequence, span = sequences.block_at(row, slot, PERIOD)

        def own(x: tk.Global) -> tk.Global:
            return x[sequence.batch, head, sequence.tokens][span]

        with ker.when(span.start < sequence.length):
            first = _inner_product(ker, of_queries.states[row, head, slot], of_keys.states[row, head, slot])
            as_key = ker.load(own(of_keys.tokens)[:, slices], wide=True)
            changes = (as_key - own(of_queries.tokens)[:, slices]).sum(1)
            (before,), _ = tk.scan(lambda a, b: (a[0] + b[0],), [changes], identity=[0], axis=0, exclusive=True)
            own(dg).store(tk.where(own(g) < ERASING, 0.0, before + first))


def _inner_product(ker: tk.Block, a: tk.Global, b: tk.Global) -> tk.RegisterTile:
    cols = tk.Span(0, power_of_two_from(a.shape[1]))
    total = ker.zeros(_STATE_ELEMENTS // cols.size, cols.size, wide=True)
    for rows in ker.range(tk.blocks(a.shape[0], total.shape[0])):
        total += ker.load(a[rows, cols], wide=True) * b[rows, cols]
    return total.sum(0).sum(1)
