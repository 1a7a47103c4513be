"""Brings a graph into the one form in which the rewrite looks for work."""

from __future__ import annotations

from tinygrad import UOp, dtypes
from tinygrad.helpers import all_int
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UPat, graph_rewrite

from ..adapter.graphs import inlined_by_device
from .terms import axes_of, position
from .views import Element, followed, is_static, widens

_REARRANGING = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND)
_DEEPEST_FACTOR = 4


def simplified(graph: UOp) -> UOp:
    """Its functions are inlined, each value is one device's part, and casts lie beneath views."""
    return graph_rewrite(inlined_by_device(graph), _rules)


def with_cast_beneath_views(u: UOp) -> UOp:
    """For a value whose source has become a view since `simplified`."""
    if u.op is not Ops.CAST or u.src[0].op not in _REARRANGING or (view := _beneath_view(u, u.src[0])) is None:
        return u
    return view.replace(src=(with_cast_beneath_views(view.src[0]), *view.src[1:]))


def _beneath_view(cast: UOp, view: UOp) -> UOp | None:
    if view.is_virtual or cast.dtype in dtypes.weaks:
        return None
    return view.replace(dtype=cast.dtype, src=(view.src[0].cast(cast.dtype), *view.src[1:]))


def _after_widening(cast: UOp, wide: UOp) -> UOp | None:
    return wide.src[0].cast(cast.dtype) if widens(wide.src[0].dtype, wide.dtype) and not cast.is_virtual else None


def _from_the_start(shrink: UOp) -> UOp | None:
    """Each device takes its own part of a value that is not sharded. Along a broadcast axis all parts are the same."""
    source = shrink.src[0]
    if all_int(source.shape) and all_int(shrink.shape) and shrink.shape == source.shape:
        return source
    if is_static(shrink) or not is_static(source) or not all_int(shrink.shape):
        return None
    axes = axes_of(source)
    varies = followed(Element(source, position(axes))).at.axes
    starts = [start if axis in varies else 0 for axis, (start, _) in zip(axes, shrink.marg, strict=True)]
    if not all_int(starts):
        return None
    return source.shrink(tuple((start, start + size) for start, size in zip(starts, shrink.shape, strict=True)))


def _unpadded(shrink: UOp, pad: UOp) -> UOp | None:
    starts = [start for start, _ in (*shrink.marg, *pad.marg)]
    is_same = all(x is y or (all_int((x, y)) and x == y) for x, y in zip(shrink.shape, pad.src[0].shape, strict=True))
    return pad.src[0] if is_same and all_int(starts) and not any(starts) else None


def _after_itself(buffer: UOp, view: UOp) -> UOp | None:
    """`assign` to a slice leaves the buffer waiting for a view of its own update."""
    return view.base if view.base.op is Ops.AFTER and view.base.src[0] is buffer else None


def _plus_zero(total: UOp, other: UOp, zero: UOp) -> UOp | None:
    """A loss without label smoothing still has its term, times zero, and `cat` pads even an empty part."""
    is_like_total = (other.dtype, other.device) == (total.dtype, total.device) and 0 not in total.max_shape
    return other.expand(total.shape) if is_like_total and _is_zero(zero, _DEEPEST_FACTOR) else None


def _is_zero(u: UOp, depth: int) -> bool:
    while u.op in (*_REARRANGING, Ops.PAD, Ops.CAST):
        u = u.src[0]
    if u.op is Ops.MUL and depth:
        return any(_is_zero(factor, depth - 1) for factor in u.src)
    return u.op is Ops.CONST and u.val == 0


_rules = PatternMatcher(
    [
        (UPat(Ops.CAST, src=(UPat(_REARRANGING, name="view"),), name="cast"), _beneath_view),
        (UPat(Ops.CAST, src=(UPat(Ops.CAST, name="wide"),), name="cast"), _after_widening),
        (UPat(Ops.SHRINK, name="shrink"), _from_the_start),
        (UPat(Ops.PAD, name="pad").f(Ops.SHRINK, name="shrink", allow_any_len=True), _unpadded),
        (UPat(Ops.AFTER, src=(UPat(name="buffer"), UPat(GroupOp.Movement, name="view"))), _after_itself),
        (UPat(Ops.ADD, src=[UPat(name="other"), UPat(name="zero")], name="total"), _plus_zero),
    ]
)
