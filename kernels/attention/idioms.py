"""Recognises how models spell causality and grouped heads, when tinygrad's attention has no word for them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import Ops, sint

import tinytk as tk

_BROADCASTS = (Ops.RESHAPE, Ops.EXPAND)


class _Triangle(NamedTuple):
    """A matrix that is `upper` from a diagonal on, and `lower` before it."""

    diagonal: sint
    upper: Any
    lower: Any


def causal_offset(mask: Tensor, queries: sint, keys: sint) -> sint | None:
    """The `q_offset` at which causality hides what `mask` does, if that is an unrealized triangle of constants."""
    found = _triangle(mask.uop, (queries, keys))
    hidden, shown = (False, True) if mask.dtype == dtypes.bool else (-math.inf, 0)
    return found.diagonal - 1 if found is not None and (found.upper, found.lower) == (hidden, shown) else None


def _triangle(u: UOp, shape: tuple[sint, sint]) -> _Triangle | None:
    if u.ndim < 2 or not all(
        x is y or (isinstance(x, int) and isinstance(y, int) and x == y)
        for x, y in zip(u.shape[-2:], shape, strict=True)
    ):
        return None
    if u.op in _BROADCASTS:  # but not CONTIGUOUS, whose buffer may be assigned to after TinyJit has captured it
        return _triangle(u.src[0], shape)
    if u.op is Ops.CAST and (found := _triangle(u.src[0], shape)):
        return _Triangle(found.diagonal, _converted(found.upper, u), _converted(found.lower, u))
    if u.op is Ops.WHERE and (found := _triangle(u.src[0], shape)):
        upper, lower = (_constant(u.src[1 if side else 2]) for side in (found.upper, found.lower))
        return None if None in (upper, lower) else _Triangle(found.diagonal, upper, lower)
    return _of_condition(u, shape) if u.device is None and u.dtype == dtypes.bool else None


def _of_condition(u: UOp, shape: tuple[sint, sint]) -> _Triangle | None:
    """Builds triu's own condition again, for each number in `u` that may be its diagonal."""
    terms = (x.src[1].base for x in u.toposort() if x.op is Ops.ADD and x.ndim == 2)
    for term in (term for term in terms if term.shape == () and dtypes.is_int(term.dtype)):
        diagonal: sint = int(term.val) if term.op is Ops.CONST else term
        if Tensor.full(shape, 1, buffer=False).triu(diagonal).uop.src[0].base is u:
            return _Triangle(diagonal, True, False)
    return None


def _constant(u: UOp) -> Any:
    """The value of all its elements, if it was filled with one. Otherwise None."""
    if u.op in (*_BROADCASTS, Ops.PERMUTE, Ops.CAST):
        value = _constant(u.src[0])
        return _converted(value, u) if u.op is Ops.CAST else value
    if u.op is Ops.AFTER and len(u.src) == 2 and u.src[1].op is Ops.STORE and u.src[1].src[0] is u.src[0]:
        return None if u.is_bound_var else _constant(u.src[1].src[1])
    return (u.val if u.dtype == dtypes.bool else float(u.val)) if u.op is Ops.CONST else None


def _converted(value: Any, cast: UOp) -> Any:
    if value is None or not (cast.dtype == dtypes.bool or dtypes.is_float(cast.dtype)):
        return None
    return bool(value) if cast.dtype == dtypes.bool else float(value)


def without_repeats(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """One head of each group, where both are views that repeat their heads."""
    heads = k.max_shape[1]
    for repeats in (n for n in range(heads, 1, -1) if heads % n == 0):
        if (keys := _first_of_each(k, repeats)) is not None and (values := _first_of_each(v, repeats)) is not None:
            return keys, values
    return k, v


def _first_of_each(x: Tensor, repeats: int) -> Tensor | None:
    """The heads are split where they were merged, beneath any transposes, so that the two reshapes cancel."""
    if x.uop.axis == 1 and isinstance(x.device, tuple):
        return None
    u, order = x.uop, list(range(4))
    while u.op is Ops.PERMUTE:
        u, order = u.src[0], [u.marg[axis] for axis in order]
    before, heads, after = u.shape[: order[1]], u.max_shape[order[1]], u.shape[order[1] + 1 :]
    split = Tensor(u).reshape(*before, heads // repeats, repeats, *after)
    if tk.placement(split).strides[order[1] + 1] != 0:
        return None
    return split.shrink_to(*before, heads // repeats, 1, *after).squeeze(order[1] + 1).permute(order)
