"""What delta_rule computes, one token at a time.

`xp` is numpy or a library like it, which may also supply gradients.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # one of xp's


def delta_rule(
    xp: ModuleType,
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    g: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    *,
    normalize_qk: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    head_first: bool = True,
) -> tuple[Array, Array | None]:
    if not head_first:
        q, k, v, beta = (xp.swapaxes(x, 1, 2) for x in (q, k, v, beta))
        g = None if g is None else xp.swapaxes(g, 1, 2)
    batch, heads, length, value_dim = v.shape
    key_dim = k.shape[3]
    if normalize_qk:
        q, k = (x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    key_heads = xp.arange(heads) // (heads // k.shape[1])
    q = q[:, key_heads] * (key_dim**-0.5 if scale is None else scale)
    k = k[:, key_heads]
    decay = xp.ones(beta.shape) if g is None else xp.exp(g)
    if decay.ndim == 3:
        decay = decay[..., None]
    bounds = [0, length] if cu_seqlens is None else [int(n) for n in cu_seqlens]

    outputs, states = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if initial_state is None:
            state = xp.zeros((batch, heads, key_dim, value_dim))
        else:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for t in range(start, stop):
            key = k[:, :, t, None]
            state = state * decay[:, :, t, :, None]
            error = v[:, :, t, None] - key @ state
            state = state + xp.swapaxes(key, -1, -2) * (beta[:, :, t, None, None] * error)
            outputs.append(q[:, :, t, None] @ state)
        states.append(state)

    padding = xp.zeros((batch, heads, length - bounds[-1], value_dim))
    o = xp.concatenate([*outputs, padding], axis=2)
    final = xp.concatenate(states, axis=0) if output_final_state else None
    return o if head_first else xp.swapaxes(o, 1, 2), final
