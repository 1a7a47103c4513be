"""flash_attention's entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from tinygrad import Tensor, UOp
from tinygrad.helpers import TRAINING

from ..checks import check_flags, scale_or_default, warn_if_swapped
from . import arguments
from .block_mask import BlockMask
from .passes import attention
from .scoring import Scoring
from .tensors import Descales, Inputs


class _Options(TypedDict, total=False):
    """The keywords that leave the result's type alone."""

    scale: float | None
    q_offset: int | UOp | Tensor
    window: tuple[int | None, int | None] | None
    softcap: float | None
    sinks: Tensor | None
    cu_seqlens: Tensor | Sequence[int] | None
    dropout_p: float
    deterministic: bool
    head_first: bool
    block_table: Tensor | None
    cu_seqlens_k: Tensor | Sequence[int] | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | BlockMask | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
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
    block_table: Tensor | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | BlockMask | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.T + attn_mask) @ v, without ever holding the scores.

    q is [B, H, Tq, D], k is [B, Hk, Tk, D] and v is [B, Hk, Tk, Dv], where Hk divides H. The result is [B, H, Tq, Dv]
    in q's dtype; with `return_lse`, each row's log-sum-exp follows it. B may be left out, and `head_first=False` swaps
    heads and time. `attn_mask` broadcasts to [B, H, Tq, Tk], and is bool (True attends) or a float bias.

    Query i stands at position p = i + q_offset: `is_causal` shows it the keys up to p, and `window` those from
    p - left to p + right. A query that sees no key gives zeros.

    `score_mod(score, batch, head, row, col)` changes each score, and `mask_mod(batch, head, row, col)` says whether it
    is seen. Both are inlined, and may index Tensors that they close over.

    With `block_table`, int [B, P], k and v are [pages, Hk, page, dim]: sequence b's key j is row j % page of page
    block_table[b, j // page]. That has no gradient, and nor have fp8 inputs, or keys of 513 to 576 dims.
    docs/attention.md has the rest.
    """
    check_flags(is_causal=is_causal, return_lse=return_lse, deterministic=deterministic, head_first=head_first)
    batched = getattr(q, "ndim", 4) == 4
    as_given = q, k, v
    q, k, v = arguments.heads_first(q, k, v, head_first, paged=block_table is not None)
    table = arguments.block_table(block_table, q, k, cu_seqlens)
    _, heads, length, dim = q.max_shape
    if table is None and length == k.max_shape[2]:
        warn_if_swapped(heads, length, head_first)
    left, right = arguments.window(window)
    dropout = arguments.dropout(dropout_p)
    sorted_mask, mask_function = (mask_mod._sorted, None) if isinstance(mask_mod, BlockMask) else (None, mask_mod)  # noqa: SLF001
    inlined_score, inlined_mask, closed = arguments.hooks(score_mod, mask_function)
    if sorted_mask is not None:
        inlined_mask, closed = sorted_mask.function, sorted_mask.with_tensors(closed)
    scoring = Scoring(
        scale=scale_or_default(scale, dim),
        left=left,
        right=0 if is_causal else right,
        softcap=arguments.softcap(softcap),
        score_mod=inlined_score,
        mask_mod=inlined_mask,
        dropout=dropout if TRAINING else 0.0,
        deterministic=deterministic,
        values_in_keys=arguments.values_in_keys(*as_given),
    )
    arguments.check_heads_fit(q, k, v, scoring)
    mask = arguments.mask(attn_mask, q, k, table)
    bounds, key_bounds = arguments.packing(cu_seqlens, cu_seqlens_k, q, k)
    offset = arguments.q_offset(q_offset, q, key_bounds)
    if bounds is None and offset is None and table is None:
        scoring = arguments.with_known_ends(scoring, q, k)
    seeds = arguments.seeds(q) if scoring.dropout else None

    numbering = arguments.numbering(q, k, v) if inlined_score or inlined_mask else None
    inputs = Inputs(q, k, v, mask, offset, seeds, key_bounds, closed, numbering)
    inputs = inputs._replace(descales=arguments.descales(inputs, Descales(q_descale, k_descale, v_descale)))
    if sorted_mask is not None and bounds is None and table is None:
        inputs = sorted_mask.with_lists(inputs, scoring)
    results = attention(inputs, arguments.sinks(sinks, heads), bounds, table, scoring=scoring, with_lse=return_lse)

    def laid_out_as_given(x: Tensor) -> Tensor:
        x = x if head_first else x.transpose(1, 2)
        return x if batched else x.squeeze(0)

    o = laid_out_as_given(results.o)
    return o if results.lse is None else (o, laid_out_as_given(results.lse))
