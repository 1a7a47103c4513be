"""What linear_attention computes, in its quadratic form.

`xp` is numpy or a library like it, which may also supply gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # one of xp's

_PIECE = 1024  # tokens taken at once, which bounds the quadratic part
_ERASING = -1000.0  # exp of this is 0 in float64, and sums of it stay finite


def linear_attention(
    xp: ModuleType,
    q: Array,
    k: Array,
    v: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    normalize: bool = False,
    head_first: bool = True,
    *,
    g: Array | None = None,
    cu_seqlens: Sequence[int] | None = None,
) -> tuple[Array, Array | None]:
    if not head_first:
        q, k, v = (xp.swapaxes(x, 1, 2) for x in (q, k, v))
        g = None if g is None else xp.swapaxes(g, 1, 2)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    if normalize:
        v = xp.concatenate([v, xp.ones_like(v[..., :1])], axis=-1)
    gates = xp.zeros_like(q[..., 0]) if g is None else xp.where(g < _ERASING, _ERASING, g)
    bounds = [0, q.shape[2]] if cu_seqlens is None else [int(n) for n in cu_seqlens]

    outputs, states = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if initial_state is None:
            state = xp.swapaxes(k[:, :, :0], -1, -2) @ v[:, :, :0]  # zeros
        else:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for first in range(start, stop, _PIECE):
            piece = slice(first, min(first + _PIECE, stop))
            o, state = _piece(xp, state, q[:, :, piece], k[:, :, piece], v[:, :, piece], gates[:, :, piece])
            outputs.append(o)
        states.append(state)

    padding = xp.zeros_like(v[:, :, bounds[-1] :])
    o = xp.concatenate([*outputs, padding], axis=2)
    if normalize:
        o = o[..., :-1] / (o[..., -1:] + 1e-10)
    final = xp.concatenate(states, axis=0) if output_final_state else None
    return o if head_first else xp.swapaxes(o, 1, 2), final


def _piece(xp: ModuleType, state: Array, q: Array, k: Array, v: Array, g: Array) -> tuple[Array, Array]:
    """The output, and the state after it."""
    position = xp.arange(q.shape[2])
    sums = xp.cumsum(g, 2)[..., None]
    total = sums[:, :, -1:]
    decay = xp.exp(xp.where(position <= position[:, None], sums - xp.swapaxes(sums, -1, -2), _ERASING))
    o = (q @ xp.swapaxes(k, -1, -2) * decay) @ v + q @ state * xp.exp(sums)
    return o, state * xp.exp(total) + xp.swapaxes(k * xp.exp(total - sums), -1, -2) @ v
