"""Says what a store writes, and where."""

from __future__ import annotations

from typing import NamedTuple

from tinygrad import UOp
from tinygrad.helpers import all_int
from tinygrad.uop.ops import Ops

from .indices import Axis, Index, unravel
from .offsets import is_number, is_offset_slice, through_view
from .templates.limit import Limit
from .views import Element, is_static, size_of

_VIEWS = (Ops.RESHAPE, Ops.PERMUTE, Ops.SHRINK)


class Part(NamedTuple):
    """Where each of a value's elements goes, along the axis "kept". Beyond `limit` it goes nowhere."""

    at: Index
    limit: Limit[UOp] | None


def stored_value(u: UOp) -> UOp | None:
    """What a CONTIGUOUS stores, or an AFTER that overwrites all or part of its buffer. If symbolic, its twin."""
    if u.op is Ops.CONTIGUOUS:
        return u.src[0]
    if (store := _store_of(u)) is None:
        return None
    target, value = store.src[:2]
    if (part := stored_part(u)) is not None and part.limit is not None:
        value = value.src[0]
    is_whole = target.base is u.src[0] and target.has_buffer_identity(after_ok=True)
    shape = target.shape if part is None else target.max_shape
    is_alike = (
        all_int(value.shape) and shape == value.shape and value.device in (None, u.device) and value.dtype == u.dtype
    )
    return value if is_alike and (is_whole or part is not None) else None


def stored_part(u: UOp) -> Part | None:
    if (store := _store_of(u)) is None or not u.src[0].has_buffer_identity(after_ok=True):
        return None
    view, value = store.src[:2]
    if 0 in view.max_shape or view.has_buffer_identity(after_ok=True):
        return None
    element, limit = Element(view, Axis("kept", size_of(view)).value), None
    if not all_int(view.shape):
        if (limit := _limit_of(view, element.at)) is None or not _is_cut_twin(value):
            return None
        element = through_view(*element)
    while element.tensor is not u.src[0]:
        if (view := element.tensor).op not in _VIEWS or not (is_static(view) or is_offset_slice(view)):
            return None
        element = through_view(*element)
    return Part(element.at, limit)


def _store_of(u: UOp) -> UOp | None:
    return u.src[1] if u.op is Ops.AFTER and len(u.src) == 2 and u.src[1].op is Ops.STORE else None


def _limit_of(view: UOp, at: Index) -> Limit[UOp] | None:
    """Of a slice of one symbolic axis."""
    if view.op is not Ops.SHRINK or not isinstance(view.device, str) or not all_int(view.src[0].shape):
        return None
    places = zip(unravel(at, view.max_shape), view.shape, strict=True)
    (place, length), *others = ((place, size) for place, size in places if isinstance(size, UOp))
    is_known = all(is_number(x) for bounds in view.marg for x in bounds)
    return (
        Limit(place.terms[0][0], length, is_exact=True) if is_known and not others and len(place.terms) == 1 else None
    )


def _is_cut_twin(value: UOp) -> bool:
    if value.op is not Ops.SHRINK or not all_int(starts := [start for start, _ in value.marg]):
        return False
    return not any(starts) and all_int(value.src[0].shape) and value.src[0].shape == value.max_shape
