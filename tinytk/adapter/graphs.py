"""What the rewrite needs to know of tinygrad's graphs, beyond their UOps."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import cast

from tinygrad import Context, UOp, dtypes
from tinygrad.helpers import all_int
from tinygrad.schedule.multi import multi_pm
from tinygrad.schedule.rangeify import earliest_rewrites, expand_bitcast, fix_store_hazard, pm_mops
from tinygrad.uop.movement import mop_cleanup
from tinygrad.uop.ops import Ops, PatternMatcher, UPat, graph_rewrite

# tinygrad drops these before the rewrite runs, and would copy for any that are made later.
needless_contiguous = PatternMatcher(
    [(UPat(Ops.CONTIGUOUS, src=(UPat.var("x"),)), lambda x: x if x.has_buffer_identity(after_ok=True) else None)]
)
# That rule takes quadratic time, and tinygrad applies it later to each store that it is left with.
_LATER = (fix_store_hazard, expand_bitcast)
_earliest = pm_mops + PatternMatcher([rule for rule in earliest_rewrites.patterns if rule[1] not in _LATER])


def inlined_by_device(graph: UOp) -> UOp:
    """tinygrad's own first steps: functions are inlined, and each value is one device's part."""
    graph = graph_rewrite(graph, multi_pm)
    with Context(SPLIT_REDUCEOP=0):
        graph = graph_rewrite(graph, _earliest, bottom_up=True)
        nodes = graph.toposort(enter_calls=False)
        if not any(map(_changes_size, nodes)):
            return graph
        return graph_rewrite(graph, _expanding + _earliest, ctx=written_in(nodes), bottom_up=True)


def written_in(nodes: Iterable[UOp]) -> set[UOp]:
    return {u.buf_uop for u in nodes if u.op is Ops.AFTER}


def is_reinterpreted_input(u: UOp) -> bool:
    """Whether it is all of a parameter's bytes as elements of another size. Kernels can read those where they lie."""
    return _changes_size(u) and u.src[0].base.op is Ops.PARAM and u.src[0].has_buffer_identity()


def _changes_size(u: UOp) -> bool:
    return u.op is Ops.BITCAST and u.dtype.itemsize != u.src[0].dtype.itemsize


def _expanded(ctx: set[UOp], cast: UOp) -> UOp | None:
    return None if is_reinterpreted_input(cast) and cast.src[0].base not in ctx else expand_bitcast(cast)


_expanding = PatternMatcher([(UPat(Ops.BITCAST, name="cast"), _expanded)])


def has_shape(u: UOp) -> bool:
    return u._shape is not None


def reduced(u: UOp, op: Ops, axis: int) -> UOp:
    return u._rop(op, (axis,))


def arange_step(u: UOp) -> float | None:
    """tinygrad writes `arange` as the running sum of a constant. If `u` is that sum, this is the constant."""
    if u.op is not Ops.REDUCE or u.device is not None or u.ndim != 1 or not all_int(u.src[0].shape):
        return None
    term = u.src[0].base
    while term.op is Ops.CAST:
        term = term.src[0].base
    if term.op is not Ops.CONST:
        return None
    return cast(float, term.val) if u in _running_sums(term.val, u.max_shape[0]) else None


@functools.lru_cache(maxsize=256, typed=True)
def _running_sums(step: float, length: int) -> list[UOp]:
    kinds = (dtypes.float16, dtypes.bfloat16, dtypes.float32) if isinstance(step, float) else dtypes.ints
    sums = (UOp.full((length,), step, dtype=dtype, buffer=False)._cumalu(0, Ops.ADD) for dtype in kinds)
    cleaned = (graph_rewrite(total, mop_cleanup, bottom_up=True) for total in sums)
    return [u for total in cleaned for u in total.toposort() if u.op is Ops.REDUCE]
