"""What the kernels compute, in plain tinygrad. Nothing runs it but a second derivative, or a check."""

from __future__ import annotations

import math

from tinygrad import Tensor, dtypes

from .scoring import Scoring
from .tensors import Inputs


def plain_attention(inputs: Inputs[Tensor], scoring: Scoring) -> Tensor:
    """For the options that tinygrad's own attention has."""
    q, k, v, mask, offset, seeds, *_ = inputs
    groups = q.max_shape[1] // k.max_shape[1]
    k, v = (x.float().repeat_interleave(groups, 1) if groups > 1 else x.float() for x in (k, v))
    query, key = _positions(q).unsqueeze(1), _positions(k)
    logits = q.float() @ k.transpose(2, 3) * scoring.scale
    if mask is not None:
        logits = mask.where(logits, -math.inf) if mask.dtype == dtypes.bool else logits + mask
    if scoring.right is not None:
        position = query if offset is None else query + offset.reshape(-1, 1, 1, 1)
        logits = (key <= position + scoring.right).where(logits, -math.inf)
    is_blind = logits.detach().max(3, keepdim=True) == -math.inf
    weights = is_blind.where(0, is_blind.where(0, logits).softmax(3))
    if seeds is not None:
        is_kept = _uniform(seeds.reshape(*seeds.shape, 1, 1), query, key) >= scoring.dropout
        weights = is_kept.where(weights * scoring.dropout_gain, 0)
    return (weights @ v).cast(q.dtype)


def _positions(x: Tensor) -> Tensor:
    """arange refuses a symbolic length that may be 0."""
    return Tensor.arange(x.max_shape[2]).shrink_to(x.shape[2])


def _uniform(seed: Tensor, row: Tensor, col: Tensor) -> Tensor:
    """The numbers that `tk.uniform` draws."""
    of_row = _mixed(_mixed(seed.detach().bitcast(dtypes.uint32)) ^ row.cast(dtypes.uint32))
    bits = _mixed(of_row + col.cast(dtypes.uint32) * 0x61C88647)
    return (bits >> 9 | 0x3F800000).bitcast(dtypes.float32) - 1


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = (bits ^ bits >> shift) * factor
    return bits
