"""The opt-in switch that sends tinygrad's own attention to flash_attention."""

from __future__ import annotations

import contextlib
import math
import warnings
from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype

import tinytk as tk

from ..checks import FLOATS
from .op import flash_attention

_NAME = "scaled_dot_product_attention"


def replace_tinygrad_attention() -> contextlib.ExitStack:
    """From now on `Tensor.scaled_dot_product_attention` runs flash_attention. `close()` on the result, or leaving its `with`, undoes it.

    A call that flash_attention cannot take, such as a head dim over 256 or a device without a target, still runs tinygrad's.
    """
    original, own = getattr(Tensor, _NAME), vars(Tensor).get(_NAME)

    def attention(
        self: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Any:
        if not _suits(self, key, value, attn_mask, enable_gqa) or (is_causal and attn_mask is not None):
            return original(self, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        q, k, v = (_with_four_axes(x) for x in (self, key, value))
        with warnings.catch_warnings(action="ignore"):  # the layout is tinygrad's own, however it looks
            out = flash_attention(q, k, v, attn_mask, bool(is_causal), dropout_p=dropout_p)
        return out.reshape(*self.shape[:-1], value.shape[-1]).cast(least_upper_dtype(self.dtype, value.dtype))

    setattr(Tensor, _NAME, attention)
    undo = contextlib.ExitStack()
    undo.callback(lambda: delattr(Tensor, _NAME) if own is None else setattr(Tensor, _NAME, own))
    return undo


def _with_four_axes(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.reshape(math.prod(x.shape[:-3]), *(1, *x.shape)[-3:])


def _suits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    try:
        tk.target_for(q.device)
    except tk.TargetError:
        return False
    if not 2 <= q.ndim == k.ndim == v.ndim or any(
        x.dtype not in FLOATS or not 1 <= x.max_shape[-1] <= 256 for x in (q, k, v)
    ):
        return False
    if any(
        isinstance(x.device, tuple) and x.uop.axis is not None and x.uop.axis >= x.ndim - 2
        for x in (q, k, v, mask)
        if x is not None
    ):
        return False
    heads_agree = q.ndim == 2 or k.shape[-3] in (1, q.shape[-3]) or (grouped and q.max_shape[-3] % k.max_shape[-3] == 0)
    scores = (*q.shape[:-1], k.shape[-2])
    mask_fits = mask is None or (
        mask.dtype in (*FLOATS, dtypes.bool, dtypes.weakfloat)
        and mask.ndim <= (q.ndim if q.ndim <= 4 else 3)
        and all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    static = all(isinstance(size, int) for x in (q, k, v) for size in (*x.shape[:-2], x.shape[-1]))
    return bool(static and heads_agree and mask_fits and q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1])
