"""Follows an element of a tensor down through tinygrad's movement ops."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, cast

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType, Invalid
from tinygrad.helpers import all_int, argsort
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.graphs import has_shape
from .indices import Axis, Index, ravel, unravel

HALVES = (dtypes.float16, dtypes.bfloat16)
FLOATS = (*HALVES, dtypes.float32)
_VIEWS = frozenset(GroupOp.Movement - {Ops.PAD})


class Element(NamedTuple):
    """`at` counts through the tensor as if it were dense."""

    tensor: UOp
    at: Index

    def substituted(self, values: Mapping[Axis, Index]) -> Element:
        return Element(self.tensor, self.at.substituted(values))


def shape_of(u: UOp) -> tuple[int, ...]:
    """For a tensor that `is_static`."""
    return cast(tuple[int, ...], u.shape)


def size_of(u: UOp) -> int:
    return math.prod(shape if all_int(shape := u.shape) else u.max_shape)


def bytes_of(*tensors: UOp) -> int:
    return sum(size_of(u) * u.dtype.itemsize for u in tensors)


def is_static(u: UOp) -> bool:
    """Whether it has elements, and neither its shape nor where it cuts its source is symbolic."""
    if not has_shape(u) or not all_int(u.shape) or 0 in u.shape:
        return False
    if u.op in (Ops.SHRINK, Ops.PAD) and not all_int([start for start, _ in u.marg]):
        return False
    return u.op not in (*GroupOp.Movement, Ops.REDUCE) or (all_int(u.src[0].shape) and 0 not in u.src[0].shape)


def widens(source: DType, target: DType) -> bool:
    return source in HALVES and target == dtypes.float32


def operand(u: UOp, source: UOp, at: Index) -> Element:
    """The element of `source` that broadcasting pairs with one of `u`."""
    if size_of(source) == size_of(u):
        return Element(source, at)
    if size_of(source) == 1:
        return Element(source, Index())
    return Element(source, ravel(unravel(at, shape_of(u))[u.ndim - source.ndim :], shape_of(source)))


def moved(u: UOp, at: Index) -> Element:
    """The element that a movement op shows at a position. In padding, the answer means nothing."""
    source = u.src[0]
    if u.op in (Ops.RESHAPE, Ops.EXPAND):
        return operand(u, source, at)
    coordinates = unravel(at, shape_of(u))
    if u.op is Ops.PERMUTE:
        coordinates = [coordinates[axis] for axis in argsort(u.marg)]
    elif u.op is Ops.FLIP:
        axes = zip(coordinates, u.marg, shape_of(u), strict=True)
        coordinates = [x * -1 + (size - 1) if is_flipped else x for x, is_flipped, size in axes]
    else:
        sign = 1 if u.op is Ops.SHRINK else -1
        coordinates = [x + sign * start for x, (start, _) in zip(coordinates, u.marg, strict=True)]
    return Element(source, ravel(coordinates, shape_of(source)))


def followed(element: Element, views: Collection[Ops] = _VIEWS) -> Element:
    """The same value, beneath views and casts that lose nothing."""
    u, at = element
    while is_static(u):
        if u.op in views:
            u, at = moved(u, at)
        elif u.op is Ops.CAST and widens(u.src[0].dtype, u.dtype):
            u = u.src[0]
        else:
            break
    return Element(u, at)


def constant(element: Element) -> float | None:
    """Its value, if that is a constant, or the reciprocal of one. The rounding of casts between floats is ignored."""
    u, at = followed(element)
    if u.op not in (Ops.CAST, Ops.RECIPROCAL):
        return float(u.val) if u.op is Ops.CONST and u.val is not Invalid else None
    value = constant(Element(u.src[0], at))
    if u.op is Ops.RECIPROCAL:
        return 1 / value if value else None
    return value if value in (0, 1) or dtypes.is_float(u.dtype) else None
