"""What path_attention computes, as plainly as possible. `xp` is numpy or a library like it, which may also supply gradients."""

from __future__ import annotations

import itertools
from typing import Any


def path_attention(
    xp: Any,
    q: Any,
    k: Any,
    v: Any,
    w: Any,
    beta: Any,
    g: Any = None,
    scale: float | None = None,
    cu_seqlens: Any = None,
    use_cache: bool = False,
    *,
    deterministic: bool = False,
) -> tuple[Any, Any]:
    """Step t reflects every earlier key, adds its gate to theirs, appends its own key, then attends."""
    length, key_head = q.shape[2], xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    bounds = [0, length] if cu_seqlens is None else [int(n) for n in cu_seqlens]
    values, gates = v[:, key_head], q[..., 0] * 0 if g is None else g
    outputs, caches = [], []
    for start, stop in itertools.pairwise(bounds):
        keys, gate_sums = k[:, :, :0], gates[:, :, :0]
        for t in range(start, stop):
            normal, gate = w[:, :, t : t + 1], gates[:, :, t : t + 1]
            reflected = keys - (keys @ xp.swapaxes(normal, -1, -2)) @ (beta[:, :, t, None, None] * normal)
            keys, gate_sums = (
                xp.concatenate([reflected, k[:, :, t : t + 1]], axis=2),
                xp.concatenate([gate_sums + gate, gate * 0], axis=2),
            )
            logits = (q[:, :, t : t + 1] @ xp.swapaxes(keys[:, key_head], -1, -2) + gate_sums[:, :, None]) * scale
            weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
            outputs.append(weights / xp.sum(weights, axis=-1, keepdims=True) @ values[:, :, start : t + 1])
        caches.append(keys)
    o = xp.concatenate([*outputs, xp.zeros_like(values[:, :, bounds[-1] :])], axis=2)
    return o, xp.concatenate([*caches, xp.zeros_like(k[:, :, bounds[-1] :])], axis=2) if use_cache else None
