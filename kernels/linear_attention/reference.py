"""What linear_attention computes, in its quadratic form. `xp` is numpy or a library like it, which may also supply gradients."""

from __future__ import annotations

import itertools
from typing import Any

_PIECE = 1024  # tokens taken at once, which bounds the quadratic part


def linear_attention(
    xp: Any,
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = False,
    head_first: bool = True,
    *,
    g: Any = None,
    cu_seqlens: Any = None,
) -> tuple[Any, Any]:
    if not head_first:
        q, k, v, g = (None if x is None else xp.swapaxes(x, 1, 2) for x in (q, k, v, g))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    v = xp.concatenate([v, xp.ones_like(v[..., :1])], axis=-1) if normalize else v
    g = (
        xp.zeros_like(q[..., 0]) if g is None else xp.where(g < -1000, -1000.0, g)
    )  # exp(-1000) is 0 in float64, and sums stay finite
    bounds = [0, q.shape[2]] if cu_seqlens is None else [int(n) for n in cu_seqlens]
    outputs, states = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        state = xp.swapaxes(k[:, :, :0], -1, -2) @ v[:, :, :0]
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for first in range(start, stop, _PIECE):
            o, state = _piece(xp, state, *(x[:, :, first : min(first + _PIECE, stop)] for x in (q, k, v, g)))
            outputs.append(o)
        states.append(state)
    o = xp.concatenate([*outputs, xp.zeros_like(v[:, :, bounds[-1] :])], axis=2)
    o = o[..., :-1] / (o[..., -1:] + 1e-10) if normalize else o
    return o if head_first else xp.swapaxes(o, 1, 2), xp.concatenate(states, axis=0) if output_final_state else None


def _piece(xp: Any, state: Any, q: Any, k: Any, v: Any, g: Any) -> tuple[Any, Any]:
    position, sums = xp.arange(q.shape[2]), xp.cumsum(g, 2)[..., None]
    decay = xp.exp(xp.where(position <= position[:, None], sums - xp.swapaxes(sums, -1, -2), -1000.0))
    o = (q @ xp.swapaxes(k, -1, -2) * decay) @ v + q @ state * xp.exp(sums)
    return o, state * xp.exp(sums[:, :, -1:]) + xp.swapaxes(k * xp.exp(sums[:, :, -1:] - sums), -1, -2) @ v
