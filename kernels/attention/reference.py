"""What flash_attention computes, as plainly as possible.

`xp` is numpy or a library like it, which may also supply gradients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any


def flash_attention(
    xp: ModuleType,
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    q_offset: Array | int = 0,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    cu_seqlens: Sequence[int] | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    kept: Array | float = 1.0,
) -> Array:
    """`kept` stands for dropout: it multiplies the weights."""
    key_head = xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    logits = q @ xp.swapaxes(k[:, key_head], -1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * xp.tanh(logits / softcap)

    offset = q_offset if isinstance(q_offset, int) else q_offset[:, None, None, None]
    position = xp.arange(q.shape[2])[:, None] + offset
    left, right = window or (None, None)
    seen = _seen(position, xp.arange(k.shape[2]), left, 0 if is_causal else right, cu_seqlens)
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
    weights = xp.exp(logits - peak) / total * ~blind
    o = weights[..., : k.shape[2]] * kept @ v[:, key_head]
    lse = xp.where(blind, -math.inf, peak + xp.log(total))[..., 0]
    return (o, lse) if return_lse else o


def _seen(position: Array, key: Array, left: int | None, right: int | None, cu_seqlens: Sequence[int] | None) -> Array:
    first = position - (math.inf if left is None else left)
    last = position + (math.inf if right is None else right)
    in_window = (key >= first) & (key <= last)
    if cu_seqlens is None:
        return in_window
    in_one_sequence = False
    for start, stop in itertools.pairwise(cu_seqlens):
        has_query = ((position >= start) | (start == 0)) & (position < stop)  # a negative position is in the first
        in_one_sequence = in_one_sequence | (has_query & (key >= start) & (key < stop))
    return in_window & in_one_sequence
