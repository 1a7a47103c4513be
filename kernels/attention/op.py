"""flash_attention's entry point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor, UOp, dtypes
from tinygrad.helpers import TRAINING

import tinytk as tk

from ..checks import check_flags, scale_or_default, warn_if_swapped
from ..packing import check_cu_seqlens
from . import arguments, decode
from .forward import attention_forward, operand_copies
from .gradients import gradients
from .scores import Scoring, is_bias

attention_forward.gradient(gradients)
decode.attention_merge.gradient(gradients)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    q_offset: int | UOp | Tensor = 0,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
    head_first: bool = True,
) -> Any:
    """softmax(scale * q @ k.T + attn_mask) @ v, without ever holding the scores. With `return_lse`, also each row's log-sum-exp.

    q is [B, H, Tq, D], k is [B, Hk, Tk, D] and v is [B, Hk, Tk, Dv], where Hk divides H; the result is [B, H, Tq, Dv] in q's dtype.
    B may be left out, and `head_first=False` swaps heads and time. `attn_mask` broadcasts to [B, H, Tq, Tk], and is bool (True attends)
    or a float bias. Query i stands at position p = i + q_offset: `is_causal` shows it the keys up to p, and `window` those from
    p - left to p + right. A query that sees no key gives zeros. docs/attention.md has the rest.
    """
    check_flags(is_causal=is_causal, return_lse=return_lse, deterministic=deterministic, head_first=head_first)
    batched = getattr(q, "ndim", 4) == 4
    q, k, v = arguments.heads_first(q, k, v, head_first)
    batch, heads, length, dim = q.max_shape
    if length == k.max_shape[2]:
        warn_if_swapped(heads, length, head_first)
    left, right = arguments.window(window)
    dropout = arguments.dropout(dropout_p)
    scoring = Scoring(
        scale_or_default(scale, dim),
        left,
        0 if is_causal else right,
        arguments.softcap(softcap),
        dropout if TRAINING else 0.0,
        deterministic,
    )
    mask, offset = arguments.mask(attn_mask, q, k), arguments.q_offset(q_offset, q)
    bounds = check_cu_seqlens(cu_seqlens, batch, k.max_shape[2], q)
    seeds = arguments.seeds(q) if scoring.dropout else None

    per_query = tk.Output(q.shape[:3], dtypes.float32)
    call = (
        tk.Output.like(q, shape=(*q.shape[:3], v.shape[3])),
        per_query,
        per_query if is_bias(mask) else None,
        q,
        k,
        v,
        mask,
        arguments.sinks(sinks, heads),
        offset,
        bounds,
        seeds,
    )
    parts = decode.in_parts(q, k, v, mask, offset, scoring) if bounds is None and seeds is None else None
    if parts is None:
        results = attention_forward(*call, *operand_copies(q, k, v, scoring), scoring=scoring)
    else:
        results = decode.attention_merge(*call, *parts, scoring=scoring)
    o, lse = (x if head_first else x.transpose(1, 2) for x in results[:2])
    o, lse = (x if batched else x.squeeze(0) for x in (o, lse))
    return (o, lse) if return_lse else o
