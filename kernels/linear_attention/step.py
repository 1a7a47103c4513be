"""One token, as in decoding."""

from __future__ import annotations

from tinygrad.helpers import round_up

import tinytk as tk

from .arguments import Inputs, Outputs, Recurrence
from .normalize import EPSILON


@tk.kernel(independent=2, runtime=(0,))
def linear_step(
    ker: tk.Block,
    outputs: Outputs[tk.Global],
    inputs: Inputs[tk.Global],
    initial: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    """The recurrent form: S = exp(g) S + k v^T, and o = scale q^T S.

    A block takes some columns of one head's state, which it reads once and writes once. All is in float32.
    """
    q, k, v, g = inputs
    batches, heads, _, key_dim = k.shape
    value_dim = v.shape[3]
    key_dims = tk.Span(0, round_up(key_dim, 32))
    width = min(round_up(value_dim, 8), 64 if key_dims.size <= 128 else 32)

    for batch, head, value_dims in ker.work(batches, heads, tk.blocks(value_dim, width), persistent=False):
        query = q[batch, head, 0, key_dims]
        key = k[batch, head, 0, key_dims]

        def updated(columns: slice, part: tk.Span, values: tk.Tile | float) -> tk.RegisterTile:
            """`part` of these columns of the new state."""
            state = ker.zeros(key_dims.size, part.size, wide=True)
            if initial is not None:
                state.assign(initial[batch, head, :, columns][key_dims, part])
                if g is not None:
                    state *= tk.exp(g[batch, head, 0])
            return state.assign(tk.apply(lambda s, key, value: s + key * value, state, key, values))

        state = updated(slice(value_dim), value_dims, v[batch, head, :, value_dims])
        if outputs.final is not None:
            outputs.final[batch, head, :, :value_dim][key_dims, value_dims] = state
        out = (state * query).sum(0) * recurrence.read_scale
        if outputs.inverses is not None:
            key_sums = updated(slice(value_dim, None), tk.Span(0, 1), 1.0)
            inverse = 1 / ((key_sums * query).sum(0) * recurrence.read_scale + EPSILON)
            out *= inverse
            with ker.when(value_dims.start == 0):
                outputs.inverses[batch, head, 0] = inverse
                if outputs.final is not None:
                    outputs.final[batch, head, key_dims, value_dim] = key_sums
        outputs.o[batch, head, :, value_dims] = out
