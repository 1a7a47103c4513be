"""Checks flash_attention's arguments, and puts each in the one form that the kernels take."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace

from tinygrad import Tensor, UOp, dtypes

from ..checks import as_int32, check_head_dim, check_shape, check_tensors, concrete, int_tensor
from .scores import FARTHEST, Scoring


def heads_first(q: Tensor, k: Tensor, v: Tensor, head_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    check_tensors(q=q, k=k, v=v)
    given = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim:
        raise ValueError(f"q, k and v must all have 4 axes, or all 3 (no batch); {given}")
    q, k, v = (concrete(x if x.ndim == 4 else x.unsqueeze(0)) for x in (q, k, v))
    if not head_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    given += f", read as {'[batch, heads, time, dim]' if head_first else '[batch, time, heads, dim]'}"
    if not all(isinstance(x.shape[axis], int) for x in (q, k, v) for axis in (0, 1, 3)):
        raise ValueError(f"only the lengths of q, k and v may be symbolic; {given}")
    batch, heads, _, dim = q.max_shape
    key_batch, key_heads, _, key_dim = k.max_shape
    if key_batch != batch:
        raise ValueError(f"k must have q's batch size; {given}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's batch size, heads and length; {given}")
    if key_dim != dim:
        raise ValueError(f"k must have q's head dim; {given}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k's heads must divide q's; {given}")
    check_head_dim("q", dim)
    check_head_dim("v", v.max_shape[3])
    return q, k, v


def mask(given: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if given is None:
        return None
    check_tensors(attn_mask=given, bool_allowed=True)
    shape = (1,) * (4 - given.ndim) + given.shape
    scores = (*q.shape[:3], k.shape[2])
    if given.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to [batch, heads, queries, keys] = {scores}, got {given.shape}")
    return concrete(given).reshape(shape)


def q_offset(given: object, q: Tensor) -> Tensor | None:
    """[batch or 1, 1]. Any offset but 0 is a run-time value, so that a growing cache never recompiles."""
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if abs(int(given)) > FARTHEST:
            raise ValueError(f"q_offset must be within {FARTHEST} of 0, got {given}")
        return int_tensor([[int(given)]], q) if given else None
    if not isinstance(given, UOp | Tensor) or not dtypes.is_int(given.dtype):
        kind = getattr(given, "dtype", type(given).__name__)
        raise TypeError(f"q_offset must be an int, a bound Variable or an int Tensor, got {kind}")
    if given.shape not in ((), (1,), q.shape[:1]):
        raise ValueError(
            f"q_offset must have one entry, or one for each of the batch's {q.shape[0]}; got shape {given.shape}"
        )
    offsets = Tensor(given) if isinstance(given, UOp) else given
    return as_int32(offsets).reshape(given.numel(), 1)


def window(given: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    if given is None:
        return None, None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or not all(side is None or isinstance(side, numbers.Integral) for side in given):
        raise TypeError(f"window must be (left, right), each an int or None, got {given!r}")
    if any(side is not None and side < 0 for side in given):
        raise ValueError(f"window's sides must be at least 0, and None for no limit; got {given!r}")
    left, right = (None if side is None or side > FARTHEST else int(side) for side in given)
    return left, right


def with_known_ends(scoring: Scoring, q: Tensor, k: Tensor) -> Scoring:
    """For one sequence whose first query stands at position 0."""
    if scoring.right is None:
        return replace(scoring, sees_last_key=True)
    excess = scoring.right + (0 if q.shape[2] is k.shape[2] else q.shape[2] - k.shape[2])
    if not isinstance(excess, int):
        return scoring
    return replace(scoring, sees_last_key=excess >= 0, ends_on_diagonal=excess == 0)


def _number(name: str, given: object) -> float:
    if not isinstance(given, numbers.Real) or isinstance(given, bool):
        raise TypeError(f"{name} must be a Python number, got {type(given).__name__}")
    return float(given)


def softcap(given: float | None) -> float | None:
    if given is not None and not 0 < _number("softcap", given) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap; got {given}")
    return None if given is None else float(given)


def dropout(given: float) -> float:
    if not 0 <= _number("dropout_p", given) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {given}")
    return float(given)


def seeds(q: Tensor) -> Tensor:
    """[batch, heads], from tinygrad's own generator, so that manual_seed and TinyJit treat them as any other."""
    if isinstance(q.device, tuple):
        return Tensor.rand(*q.shape[:2], device=q.device[0], dtype=dtypes.float32).to(q.device)
    return Tensor.rand(*q.shape[:2], device=q.device, dtype=dtypes.float32)


def sinks(given: Tensor | None, heads: int) -> Tensor | None:
    if given is None:
        return None
    check_tensors(sinks=given)
    check_shape("sinks", given, (heads,), "[heads]")
    return concrete(given).reshape(1, heads)
