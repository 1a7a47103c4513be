"""Brings a graph into the one form in which the rewrite looks for work."""

from __future__ import annotations

from tinygrad import Context, UOp, dtypes
from tinygrad.schedule.multi import multi_pm
from tinygrad.schedule.rangeify import earliest_rewrites, pm_mops
from tinygrad.uop.ops import Ops, PatternMatcher, UPat, graph_rewrite

from .views import is_static, widens

_REARRANGING = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND)


def simplified(graph: UOp) -> UOp:
    """Its functions are inlined, each value is one device's part, and casts lie beneath views."""
    graph = graph_rewrite(graph, multi_pm)
    with Context(SPLIT_REDUCEOP=0):
        graph = graph_rewrite(graph, pm_mops + earliest_rewrites, bottom_up=True)
    return graph_rewrite(graph, _casts)  # type: ignore[no-any-return]


def _beneath_view(cast: UOp, view: UOp) -> UOp | None:
    if view.is_virtual or cast.dtype in dtypes.weaks:
        return None
    return view.replace(dtype=cast.dtype, src=(view.src[0].cast(cast.dtype), *view.src[1:]))


def _after_widening(cast: UOp, wide: UOp) -> UOp | None:
    return wide.src[0].cast(cast.dtype) if widens(wide.src[0].dtype, wide.dtype) and not cast.is_virtual else None


def _times_zero(product: UOp, zero: UOp) -> UOp | None:
    """tinygrad drops the other factor, even if that is not finite, and gradients rely on it."""
    is_zero = zero.base.op is Ops.CONST and zero.base.val == 0 and zero.op is not Ops.PAD
    return product.const_like(0) if is_zero and is_static(product) and not product.is_virtual else None


_casts = PatternMatcher(
    [
        (UPat(Ops.CAST, src=(UPat(_REARRANGING, name="view"),), name="cast"), _beneath_view),
        (UPat(Ops.CAST, src=(UPat(Ops.CAST, name="wide"),), name="cast"), _after_widening),
        (UPat(Ops.MUL, src=[UPat(), UPat(name="zero")], name="product"), _times_zero),
    ]
)
