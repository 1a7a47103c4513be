"""What path_attention computes, as plainly as possible. `xp` is numpy, or a library like it that supplies gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # of whichever library `xp` is


def path_attention(
    xp: ModuleType,
    q: Array,
    k: Array,
    v: Array,
    w: Array,
    beta: Array,
    g: Array | None = None,
    scale: float | None = None,
    cu_seqlens: Iterable[int] | None = None,
    use_cache: bool = False,
    *,
    deterministic: bool = False,
) -> tuple[Array, Array | None]:
    """Step t reflects every earlier key, adds its gate to theirs, appends its own key, then attends."""
    _, heads, length, dim = q.shape
    key_head = xp.arange(heads) // (heads // k.shape[1])
    scale = dim**-0.5 if scale is None else scale
    bounds = [0, length] if cu_seqlens is None else [int(n) for n in cu_seqlens]
    values = v[:, key_head]
    gates = q[..., 0] * 0 if g is None else g

    outputs, caches = [], []
    for start, stop in itertools.pairwise(bounds):
        keys = k[:, :, :0]
        gate_sums = gates[:, :, :0]
        for t in range(start, stop):
            normal = w[:, :, t : t + 1]
            gate = gates[:, :, t : t + 1]
            reflected = keys - (keys @ xp.swapaxes(normal, -1, -2)) @ (beta[:, :, t, None, None] * normal)
            keys = xp.concatenate([reflected, k[:, :, t : t + 1]], axis=2)
            gate_sums = xp.concatenate([gate_sums + gate, gate * 0], axis=2)
            logits = (q[:, :, t : t + 1] @ xp.swapaxes(keys[:, key_head], -1, -2) + gate_sums[:, :, None]) * scale
            weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
            outputs.append(weights / xp.sum(weights, axis=-1, keepdims=True) @ values[:, :, start : t + 1])
        caches.append(keys)

    padding = slice(bounds[-1], None)
    o = xp.concatenate([*outputs, xp.zeros_like(values[:, :, padding])], axis=2)
    if not use_cache:
        return o, None
    return o, xp.concatenate([*caches, xp.zeros_like(k[:, :, padding])], axis=2)
