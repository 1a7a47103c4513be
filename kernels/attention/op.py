"""flash_attention's entry point: its checks, and the layouts it takes."""
from __future__ import annotations

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..checks import check_flags, check_head_dim, check_tensors, concrete, scale_or_default, shape_of, warn_if_swapped
from .backward import gradients
from .forward import attention_forward
from .scores import Scoring

attention_forward.gradient(gradients)


def flash_attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, *,
                    scale: float | None = None, head_first: bool = True) -> Tensor:
    """softmax(scale * q @ k.T + attn_mask) @ v, without ever holding the scores.

    q is [B, H, Tq, D], k is [B, Hk, Tk, D] and v is [B, Hk, Tk, Dv], where Hk divides H; the result is [B, H, Tq, Dv] in q's dtype.
    B may be left out, and `head_first=False` swaps heads and time in all four. `attn_mask` broadcasts to [B, H, Tq, Tk], and is bool
    (True attends) or a float bias. With `is_causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    """
    check_tensors(q=q, k=k, v=v)
    check_flags(is_causal=is_causal, head_first=head_first)
    given = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim:
        raise ValueError(f"q, k and v must all have 4 axes, or all 3 (no batch); {given}")
    batched = q.ndim == 4
    q, k, v = (concrete(x if batched else x.unsqueeze(0)) for x in (q, k, v))
    if not head_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    _check_shapes(q, k, v, f"{given}, read as {'[batch, heads, time, dim]' if head_first else '[batch, time, heads, dim]'}")
    batch, heads, length, dim = shape_of(q)
    if length == k.shape[2]:
        warn_if_swapped(heads, length, head_first)
    mask = None if attn_mask is None else _mask(attn_mask, (batch, heads, length, shape_of(k)[2]))

    has_bias = mask is not None and mask.dtype != dtypes.bool
    per_query = tk.Output((batch, heads, length), dtypes.float32)
    o = attention_forward(tk.Output.like(q, shape=(batch, heads, length, v.shape[3])), per_query, per_query if has_bias else None,
                          q, k, v, mask, scoring=Scoring(scale_or_default(scale, dim), is_causal))[0]
    o = o if head_first else o.transpose(1, 2)
    return o if batched else o.squeeze(0)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, given: str) -> None:
    (batch, heads, _, dim), (key_batch, key_heads, _, key_dim) = shape_of(q), shape_of(k)
    if key_batch != batch:
        raise ValueError(f"k must have q's batch size; {given}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's batch size, heads and length; {given}")
    if key_dim != dim:
        raise ValueError(f"k must have q's head dim; {given}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k's heads must divide q's; {given}")
    check_head_dim("q", dim)
    check_head_dim("v", shape_of(v)[3])


def _mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    check_tensors(attn_mask=mask, bool_allowed=True)
    shape = (1,) * (4 - mask.ndim) + shape_of(mask)
    if mask.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to [batch, heads, queries, keys] = {scores}, got {mask.shape}")
    return concrete(mask).reshape(shape)
