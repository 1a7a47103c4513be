"""The opt-in switch that sends tinygrad's own attention to flash_attention."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype
from tinygrad.helpers import TRAINING
from tinygrad.uop.ops import sint

import tinytk as tk
from tinytk.adapter.patches import replace_tensor_method

from ..checks import FLOATS, concrete, scale_or_default
from . import arguments
from .idioms import causal_offset
from .late import late_attention
from .scoring import FARTHEST, Scoring
from .tensors import Inputs

_tinygrads = Tensor.scaled_dot_product_attention


def replace_tinygrad_attention() -> contextlib.ExitStack:
    """From now on `Tensor.scaled_dot_product_attention` runs flash_attention.

    `close()` on the result, or leaving its `with`, undoes that. A call that flash_attention cannot take, such as a
    head dim over 256 or a device without a target, still runs tinygrad's.
    """
    return replace_attention("bfloat16")


def replace_attention(float32: str) -> contextlib.ExitStack:
    """`float32` is as in `accelerate`."""

    def attention(
        self: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Tensor:
        is_valid = 0 <= dropout_p <= 1 and not (is_causal and attn_mask is not None)
        scoring = None
        if is_valid and suits(self, key, value, attn_mask, enable_gqa):
            scoring = scoring_for(self, key, value, float32, scale_or_default(None, self.max_shape[-1]))
        if scoring is None:
            return _tinygrads(self, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        scoring = replace(scoring, right=0 if is_causal else None, dropout=float(dropout_p) if TRAINING else 0.0)
        q, k, v = (concrete(_with_four_axes(x)) for x in (self, key, value))
        out = attend(q, k, v, attn_mask, scoring)
        return out.reshape(*self.shape[:-1], value.shape[-1]).cast(least_upper_dtype(self.dtype, value.dtype))

    return replace_tensor_method("scaled_dot_product_attention", attention)


def scoring_for(q: Tensor, k: Tensor, v: Tensor, float32: str, scale: float) -> Scoring | None:
    """None if the kernels would round more than `float32` allows."""
    is_rounded = tk.target_for(q.device).is_gpu and not q.dtype == k.dtype == v.dtype != dtypes.float32
    return None if is_rounded and float32 == "exact" else Scoring(scale, tf32=is_rounded and float32 == "tf32")


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring, plain: Tensor | None = None
) -> Tensor:
    """Each has four axes. `plain` is the result in plain tinygrad, if the caller has that."""
    offset = None
    position = None if mask is None else causal_offset(mask, q.shape[2], k.shape[2])
    if position is not None and not (isinstance(position, int) and abs(position) > FARTHEST):
        mask, offset, scoring = None, _offset(position, q), replace(scoring, right=0)
    if offset is None:
        scoring = arguments.with_known_ends(scoring, q, k)
    seeds = arguments.seeds(q) if scoring.dropout else None
    return late_attention(Inputs(q, k, v, arguments.mask(mask, q, k), offset, seeds), scoring, plain)


def _offset(position: sint, q: Tensor) -> Tensor | None:
    """A graph that is being scheduled can take a constant, but no more data."""
    if isinstance(position, int):
        return Tensor.full((1, 1), position, dtype=dtypes.int32, buffer=False) if position else None
    return arguments.q_offset(position, q)


def _with_four_axes(x: Tensor) -> Tensor:
    if x.ndim == 4:
        return x
    heads = x.shape[-3] if x.ndim > 2 else 1
    return x.reshape(math.prod(x.shape[:-3]), heads, *x.shape[-2:])


def suits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    return (
        q.device is not None
        and _has_target(q)
        and 2 <= q.ndim == k.ndim == v.ndim
        and all(_suits_as_operand(x) for x in (q, k, v))
        and _shapes_agree(q, k, v, grouped)
        and (mask is None or _suits_as_mask(mask, q, k))
    )


def _has_target(x: Tensor) -> bool:
    try:
        tk.target_for(x.device)
    except tk.TargetError:
        return False
    return True


def _suits_as_operand(x: Tensor) -> bool:
    *outer, _, dim = x.shape
    only_length_varies = all(isinstance(size, int) for size in (*outer, dim))
    return only_length_varies and x.dtype in FLOATS and 1 <= x.max_shape[-1] <= 256 and not _shards_its_matrices(x)


def _shapes_agree(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        return False
    if q.ndim == 2:
        return True
    heads, key_heads = q.max_shape[-3], k.max_shape[-3]
    return 0 not in (heads, key_heads) and (key_heads in (1, heads) or (grouped and heads % key_heads == 0))


def _suits_as_mask(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    most_axes = q.ndim if q.ndim <= 4 else 3  # several batch axes are folded into one, which a mask cannot follow
    if mask.dtype not in (*FLOATS, dtypes.bool, dtypes.weakfloat) or mask.ndim > most_axes:
        return False
    scores = (*q.shape[:-1], k.shape[-2])
    broadcasts = all(size in (1, full) for size, full in zip(reversed(mask.shape), reversed(scores), strict=False))
    return broadcasts and not _shards_its_matrices(mask)


def _shards_its_matrices(x: Tensor) -> bool:
    return isinstance(x.device, tuple) and x.uop.axis is not None and x.uop.axis >= x.ndim - 2
