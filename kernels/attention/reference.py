"""What flash_attention computes, as plainly as possible.

`xp` is numpy or a library like it, which may also supply gradients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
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
    cu_seqlens_k: Sequence[int] | None = None,
    score_mod: Callable[..., Array] | None = None,
    mask_mod: Callable[..., Array] | None = None,
) -> Array:
    """`kept` stands for dropout: it multiplies the weights. The hooks get arrays that broadcast to the scores."""
    key_head = xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    logits = q @ xp.swapaxes(k[:, key_head], -1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * xp.tanh(logits / softcap)

    batch, row, col, seen = _places(xp, logits.shape, q_offset, cu_seqlens, cu_seqlens_k)
    places = batch, xp.arange(q.shape[1])[:, None, None], row, col
    left, right = window or (None, None)
    right = 0 if is_causal else right
    seen = (
        seen
        & (col >= row - (math.inf if left is None else left))
        & (col <= row + (math.inf if right is None else right))
    )
    if mask_mod is not None:
        seen = seen & mask_mod(*places)
    if attn_mask is not None and "bool" in str(attn_mask.dtype):
        seen = seen & attn_mask
    elif attn_mask is not None:
        logits = logits + attn_mask
    seen = seen & (logits > -math.inf)
    if score_mod is not None:
        logits = score_mod(xp.where(seen, logits, 0.0), *places)
    logits = xp.where(seen, logits, -math.inf)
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


def _places(
    xp: ModuleType,
    shape: Sequence[int],
    q_offset: Array | int,
    cu_seqlens: Sequence[int] | None,
    cu_seqlens_k: Sequence[int] | None,
) -> tuple[Array, Array, Array, Array]:
    """Each score's sequence, its query's and key's positions there, and whether those two are in one sequence."""
    query, key = xp.arange(shape[2])[:, None], xp.arange(shape[3])
    if cu_seqlens_k is None:
        query = query + (q_offset if isinstance(q_offset, int) else q_offset[:, None, None, None])
    if cu_seqlens is None:
        return xp.arange(shape[0])[:, None, None, None], query, key, True
    number, row, col, together = 0 * query, query, key, False
    spans = zip(
        *map(itertools.pairwise, (cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)), strict=True
    )
    for n, ((start, stop), (first_key, key_stop)) in enumerate(spans):
        offset = 0 if cu_seqlens_k is None else q_offset if isinstance(q_offset, int) else q_offset[n % len(q_offset)]
        has_query = ((query >= start) | (start == 0)) & (query < stop)  # a negative position is in the first
        has_key = (key >= first_key) & (key < key_stop)
        number, row = xp.where(has_query, n, number), xp.where(has_query, query - start + offset, row)
        col, together = xp.where(has_key, key - first_key, col), together | (has_query & has_key)
    return number, row, col, together
