"""What flash_attention computes, as plainly as possible. `xp` is numpy or a library like it, which may also supply gradients."""
from __future__ import annotations

import math
from typing import Any


def flash_attention(xp: Any, q: Any, k: Any, v: Any, attn_mask: Any = None, is_causal: bool = False, *, scale: float | None = None) -> Any:
    key_head = xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    logits = q @ xp.swapaxes(k[:, key_head], -1, -2) * (q.shape[-1]**-0.5 if scale is None else scale)
    if attn_mask is not None:
        logits = xp.where(attn_mask, logits, -math.inf) if "bool" in str(attn_mask.dtype) else logits + attn_mask
    if is_causal:
        logits = xp.where(xp.arange(k.shape[2]) <= xp.arange(q.shape[2])[:, None], logits, -math.inf)
    blind = xp.all(logits == -math.inf, axis=-1, keepdims=True)
    logits = xp.where(blind, 0.0, logits)
    weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
    return xp.where(blind, 0.0, weights / xp.sum(weights, axis=-1, keepdims=True)) @ v[:, key_head]
