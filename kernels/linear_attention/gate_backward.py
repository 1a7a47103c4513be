"""The gate's gradient: the sum over every pair of a key before the gate and a query at or after it.

Each chunk is done on its own, from the state that enters it and the gradient of the state that leaves it. A running sum of
q . dq - k . dk would need neither, but its rounding errors grow with the length.
"""

from __future__ import annotations

from typing import Any

from tinygrad.dtype import DType

import tinytk as tk

from ..packing import Sequences
from .gates import ERASING, Decay
from .operands import narrow
from .tiles import PERIOD


@tk.kernel(independent=2, whole=["cu_seqlens"])
def linear_gate_backward(
    ker: tk.Block,
    dg: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    do: tk.Global,
    g: tk.Global,
    states: tk.Global,
    state_grads: tk.Global,
    cu_seqlens: tk.Global | None,
    inverses: tk.Global | None,
    offsets: tk.Global | None,
    *,
    scale: float,
    dtype: DType,
) -> None:
    (batches, heads, length, key_dim), value_dim = k.shape, v.shape[3]
    width, stages = ker.choose(*[(64, 2)] * (max(key_dim, value_dim) > 32), (32, 2), (32, 1), (16, 1))
    sequences, key_blocks, columns = (
        Sequences(ker, cu_seqlens, batches, length),
        tk.blocks(key_dim, width),
        tk.blocks(states.shape[4], width),
    )

    for row, slot, head in ker.work(*sequences.slots(PERIOD), heads):
        sequence, chunk = sequences.block_at(row, slot, PERIOD)

        def own(x: tk.Global) -> tk.Global:
            return x[sequence.batch, head, sequence.tokens][chunk]

        def pair_products(a: tk.Global, b: tk.Global) -> tk.RegisterTile:
            total, transposed = ker.zeros(PERIOD, PERIOD), (own(x).T.cast(dtype) for x in (a, b))
            for _, (left, right) in ker.pipeline(tk.blocks(a.shape[3], width), *transposed, stages=stages):
                ker.mma(left.T, right, into=total)
            return total

        def windows(index: Any) -> tuple[tk.Global, ...]:
            key_dims, value_dims = key_blocks[index // columns.count], columns[index % columns.count]
            return (
                *(
                    own(x)[:, dims].cast(dtype)
                    for x, dims in ((q, key_dims), (k, key_dims), (do, value_dims), (v, value_dims))
                ),
                *(x[row, head, slot, key_dims, value_dims] for x in (states, state_grads)),
            )

        def through(
            left: tk.SharedTile, state: tk.SharedTile, right: tk.SharedTile, index: Any, last_column: Any
        ) -> tk.RegisterTile:
            """left[t] @ state @ right[t] for each token."""
            if state.dtype == dtype:
                product = ker.mma(left, state)
            else:
                narrowed = narrow(ker.load(state), dtype, by_row=False)
                product = narrowed.restored(ker.mma(left, narrowed.tile))
            if offsets is None:
                return (product * right).sum(1)
            column = columns[index % columns.count].indices.T
            return (product * tk.where(column == value_dim, last_column, right)).sum(1)

        with ker.when(chunk.start < sequence.length):
            decay = Decay(ker, PERIOD)
            ker.sync()
            decay.update(ker.load(own(g).T, wide=True))
            ker.sync()
            offset, weight = (
                (0.0, scale) if offsets is None or inverses is None else (ker.load(own(offsets)), own(inverses) * scale)
            )
            as_query, as_key, passing = ker.zeros(PERIOD, 1), ker.zeros(PERIOD, 1), ker.zeros(width, 1)
            steps = key_blocks.count * columns.count
            for index, (queries, keys, out_grads, values, state, state_grad) in ker.pipeline(
                steps, windows, stages=stages
            ):
                as_query += through(queries, state, out_grads, index, offset)
                as_key += through(keys, state_grad, values, index, 1.0)
                passing += (ker.load(state) * state_grad).sum(1)
            as_key *= decay.to_end.T
            position = tk.Span(0, PERIOD).indices
            pairs = tk.where(
                position > position.T,
                decay.between(pair_products(q, k) * (pair_products(do, v) + offset)) * weight,
                0.0,
            )
            # Walking back through the chunk, a token's pairs start to count where it is the query, and stop where it is the key.
            change = as_query * decay.from_start.T * weight + pairs.sum(1) - as_key - pairs.sum(0).T
            total = change.cumsum(0, reverse=True) + (as_key.sum(0) + passing.sum(0) * decay.whole)
            own(dg).store(tk.where(own(g) < ERASING, 0.0, total))
