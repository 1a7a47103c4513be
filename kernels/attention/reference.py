"""What flash_attention computes, as plainly as possible. `xp` is numpy or a library like it, which may also supply gradients."""

from __future__ import annotations

import itertools
import math
from typing import Any


def flash_attention(
    xp: Any,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    q_offset: Any = 0,
    window: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    cu_seqlens: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    kept: Any = 1.0,
) -> Any:
    """`kept` stands for dropout: it multiplies the weights."""
    key_head = xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    logits = q @ xp.swapaxes(k[:, key_head], -1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * xp.tanh(logits / softcap)
    position, key = (
        xp.arange(q.shape[2])[:, None] + (q_offset if isinstance(q_offset, int) else q_offset[:, None, None, None]),
        xp.arange(k.shape[2]),
    )
    left, right = window or (None, None)
    seen = (key <= position + (0 if is_causal else math.inf if right is None else right)) & (
        key >= position - (math.inf if left is None else left)
    )
    if cu_seqlens is not None:
        seen = seen & (
            sum(
                (key >= a) & (key < b) & ((position >= a) | (a == 0)) & (position < b)
                for a, b in itertools.pairwise(cu_seqlens)
            )
            > 0
        )
    if attn_mask is not None and "bool" in str(attn_mask.dtype):
        seen = seen & attn_mask
    elif attn_mask is not None:
        logits = logits + attn_mask
    logits = xp.where(seen & (logits > -math.inf), logits, -math.inf)
    if sinks is not None:
        logits = xp.concatenate([logits, sinks[:, None, None] + 0 * q[..., :1]], axis=-1)
    blind = xp.all(logits == -math.inf, axis=-1, keepdims=True)
    logits = xp.where(blind, 0.0, logits)
    peak = xp.amax(logits, axis=-1, keepdims=True)
    total = xp.sum(xp.exp(logits - peak), axis=-1, keepdims=True)
    o = (xp.exp(logits - peak) / total * ~blind)[..., : k.shape[2]] * kept @ v[:, key_head]
    return (o, xp.where(blind, -math.inf, peak + xp.log(total))[..., 0]) if return_lse else o
