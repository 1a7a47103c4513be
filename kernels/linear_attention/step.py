"""One token: a step of the recurrence in float32, which reads the state once and writes it once."""

from __future__ import annotations

import tinytk as tk

from ..checks import round_up
from .sweep import EPSILON, Recurrence


@tk.kernel(independent=2)
def linear_step(
    ker: tk.Block,
    o: tk.Global,
    final: tk.Global | None,
    inverses: tk.Global | None,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    g: tk.Global | None,
    initial: tk.Global | None,
    *,
    recurrence: Recurrence,
) -> None:
    (batches, heads, _, key_dim), value_dim = k.shape, v.shape[3]
    key_dims = tk.Span(0, round_up(key_dim, 32))
    width = min(round_up(value_dim, 8), 64 if key_dims.size <= 128 else 32)

    for batch, head, value_dims in ker.work(batches, heads, tk.blocks(value_dim, width), persistent=False):
        query, key = q[batch, head, 0, key_dims], k[batch, head, 0, key_dims]

        def advance(columns: slice, part: tk.Span, values: tk.Tile | float) -> tk.RegisterTile:
            state = ker.zeros(key_dims.size, part.size, wide=True)
            if initial is not None:
                state.assign(initial[batch, head, :, columns][key_dims, part])
                if g is not None:
                    state *= tk.exp(g[batch, head, 0])
            return state.assign(tk.apply(lambda s, key, value: s + key * value, state, key, values))

        state = advance(slice(value_dim), value_dims, v[batch, head, :, value_dims])
        if final is not None:
            final[batch, head, :, :value_dim][key_dims, value_dims] = state
        out = (state * query).sum(0) * recurrence.read_scale
        if inverses is not None:
            key_sums = advance(slice(value_dim, None), tk.Span(0, 1), 1.0)
            inverse = 1 / ((key_sums * query).sum(0) * recurrence.read_scale + EPSILON)
            out *= inverse
            with ker.when(value_dims.start == 0):
                inverses[batch, head, 0] = inverse
                if final is not None:
                    final[batch, head, key_dims, value_dim] = key_sums
        o[batch, head, :, value_dims] = out
