"""Slices of a static shape that start at a Variable, as a cache's and a position table's do.

Such a start is one more axis of the positions that pass through the slice. Its value is given at the launch.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import all_int
from tinygrad.uop.ops import GroupOp, Ops, sint

from .indices import Axis, Index, ravel, unravel
from .views import Element, is_static, moved, shape_of

_ARITHMETIC = (Ops.PARAM, Ops.CONST, Ops.CAST, *GroupOp.ALU)
_starts: weakref.WeakValueDictionary[Axis, UOp] = weakref.WeakValueDictionary()


def is_number(u: sint) -> bool:
    """Whether the host can work it out from the Variables."""
    if not isinstance(u, UOp):
        return True
    nodes = u.toposort(lambda x: x.op is not Ops.PARAM)
    return u.device is None and u.vmin >= 0 and all(x.op in _ARITHMETIC for x in nodes)


def is_variable(u: UOp) -> bool:
    return (
        u.op is Ops.PARAM
        and u.addrspace is AddrSpace.ALU
        and u.dtype in (*dtypes.ints, dtypes.weakint)
        and is_number(u)
    )


def is_offset_slice(u: UOp) -> bool:
    if u.op is not Ops.SHRINK or not isinstance(u.device, str) or not all_int(shapes := (*u.shape, *u.src[0].shape)):
        return False
    starts = [start for start, _ in u.marg]
    return not all_int(starts) and 0 not in shapes and all(map(is_number, starts))


def through_view(u: UOp, at: Index) -> Element:
    """`moved`, for such a slice too. One of a symbolic size is taken at its largest."""
    if is_static(u):
        return moved(u, at)
    coordinates = [x + as_index(start) for x, (start, _) in zip(unravel(at, u.max_shape), u.marg, strict=True)]
    return Element(u.src[0], ravel(coordinates, shape_of(u.src[0])))


def offsets_in(positions: Iterable[Index]) -> dict[Axis, UOp]:
    return {axis: _starts[axis] for at in positions for axis in sorted(at.axes) if axis in _starts}


def as_index(start: sint) -> Index:
    if not isinstance(start, UOp):
        return Index((), start)
    _starts[axis := Axis(f"offset{start.key.hex()[:16]}", int(start.vmax) + 1)] = start
    return axis.value
