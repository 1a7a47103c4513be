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
_CHANNEL_PIECE = 16  # the same with a gate per channel, where each pair of tokens has a row of decays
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
    gates = xp.zeros_like(k[..., 0]) if g is None else xp.where(g < _ERASING, _ERASING, g)
    take_piece, piece_size = (_piece, _PIECE) if gates.ndim == 3 else (_piece_with_channel_gates, _CHANNEL_PIECE)
    group = q.shape[1] // max(k.shape[1], 1)
    if group > 1:  # each query head gets its own copy of the rest
        k, v, gates = (xp.repeat(x, group, axis=1) for x in (k, v, gates))
        initial_state = None if initial_state is None else xp.repeat(initial_state, group, axis=1)
    bounds = [0, q.shape[2]] if cu_seqlens is None else [int(n) for n in cu_seqlens]

    outputs, states = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if initial_state is None:
            state = xp.swapaxes(k[:, :, :0], -1, -2) @ v[:, :, :0]  # zeros
        else:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for first in range(start, stop, piece_size):
            piece = slice(first, min(first + piece_size, stop))
            o, state = take_piece(xp, state, q[:, :, piece], k[:, :, piece], v[:, :, piece], gates[:, :, piece])
            outputs.append(o)
        states.append(state[:, ::group] if group > 1 else state)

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


def _piece_with_channel_gates(
    xp: ModuleType, state: Array, q: Array, k: Array, v: Array, g: Array
) -> tuple[Array, Array]:
    position = xp.arange(q.shape[2])
    sums = xp.cumsum(g, 2)
    total = sums[:, :, -1:]
    is_seen = (position <= position[:, None])[..., None]
    exponents = (sums[:, :, :, None] - sums[:, :, None]) * is_seen
    scores = xp.sum(q[:, :, :, None] * k[:, :, None] * xp.exp(exponents) * is_seen, axis=-1)
    o = scores @ v + (q * xp.exp(sums)) @ state
    return o, state * xp.exp(xp.swapaxes(total, -1, -2)) + xp.swapaxes(k * xp.exp(total - sums), -1, -2) @ v
