"""One token, as in decoding."""

from __future__ import annotations

import tinytk as tk

from ..sizes import power_of_two_from
from .arguments import EPSILON, Inputs, Recurrence, group_size, has_channel_gates, head_in, heads_of
from .passes import Swept
from .sharing import store_once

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
    batches, _, _, value_dim = v.shape
    heads = heads_of(inputs)
    key_dims = tk.Span(0, max(power_of_two_from(k.shape[3]), 16))

    for batch, head, value_dims in ker.work(batches, heads, tk.blocks(value_dim, _WIDTH), persistent=False):

        def own(x: tk.Global) -> tk.Global:
            return x[batch, head_in(x, head, heads)]

        state = ker.zeros(key_dims.size, value_dims.size, wide=4)
        if initial is not None:
            state.assign(own(initial)[key_dims, value_dims])
            if g is not None:
                gates = own(g)[0, key_dims] if has_channel_gates(inputs) else own(g)[0]
                state.assign(tk.apply(lambda s, gate: s * tk.exp(gate), state, gates))
        query, key = own(q)[0, key_dims], own(k)[0, key_dims]
        query_scale = _inverse_length(ker, query) if recurrence.normalize else 1.0
        key_scale = _inverse_length(ker, key) if recurrence.normalize else 1.0

        written: tk.Tile = own(v)[:, value_dims]
        if beta is not None:
            error = written - (state * key).sum(0) * key_scale
            written = error * own(beta)[0] * key_scale
        state.assign(tk.apply(lambda s, key, value: s + key * value, state, key, written))
        if results.state is not None:
            group = group_size(results.state, heads)
            store_once(ker, own(results.state)[key_dims, value_dims], state, head, group, recurrence)
        own(results.tokens)[:, value_dims] = (state * query).sum(0) * query_scale * recurrence.scale


def _inverse_length(ker: tk.Block, column: tk.Global) -> tk.RegisterTile:
    row = ker.load(column.T, wide=True)
    inverse: tk.RegisterTile = tk.rsqrt((row * row).sum(1) + EPSILON)
    return inverse
