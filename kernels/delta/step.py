"""One token, as in decoding."""

from __future__ import annotations

import tinytk as tk

from ..sizes import power_of_two_from
from .arguments import EPSILON, Inputs, Recurrence, has_channel_gates, key_head_of
from .passes import Swept

_WIDTH = 32  # value dims in a job


@tk.kernel(independent=2, runtime=(0,))
def delta_step(
    ker: tk.Block,
    results: Swept[tk.Global],
    inputs: Inputs[tk.Global],
    initial: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    """The recurrent form: S = exp(g) S, then S += beta k (v - S^T k)^T, and o = scale S^T q.

    A block takes some columns of one head's state, which it reads once and writes once. All is in float32.
    """
    assert results.tokens is not None
    q, k, v, beta, g = inputs
    batches, heads, _, value_dim = v.shape
    key_dims = tk.Span(0, max(power_of_two_from(k.shape[3]), 16))

    for batch, head, value_dims in ker.work(batches, heads, tk.blocks(value_dim, _WIDTH), persistent=False):
        key_head = key_head_of(head, inputs)
        state = ker.zeros(key_dims.size, value_dims.size, wide=4)
        query = q[batch, key_head, 0, key_dims]
        key = k[batch, key_head, 0, key_dims]
        query_scale, key_scale = recurrence.scale, 1.0
        if recurrence.normalize:
            query_scale = _inverse_length(ker, query) * recurrence.scale
            key_scale = _inverse_length(ker, key)
        if initial is not None:
            state.assign(initial[batch, head, key_dims, value_dims])
            if g is not None:
                gates = g[batch, head, 0, key_dims] if has_channel_gates(inputs) else g[batch, head, 0]
                state.assign(tk.apply(lambda s, gate: s * tk.exp(gate), state, gates))

        error = v[batch, head, :, value_dims] - (state * key).sum(0) * key_scale
        written = error * beta[batch, head, 0] * key_scale
        state.assign(tk.apply(lambda s, key, value: s + key * value, state, key, written))
        if results.state is not None:
            results.state[batch, head, key_dims, value_dims] = state
        results.tokens[batch, head, :, value_dims] = (state * query).sum(0) * query_scale


def _inverse_length(ker: tk.Block, column: tk.Global) -> tk.RegisterTile:
    row = ker.load(column.T, wide=True)
    inverse: tk.RegisterTile = tk.rsqrt((row * row).sum(1) + EPSILON)
    return inverse
