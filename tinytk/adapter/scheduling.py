"""Lets a graph be rewritten after tinygrad has differentiated it and chosen its buffers, and before it is scheduled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Protocol

from tinygrad import Context, UOp, schedule, tensor
from tinygrad.helpers import SCACHE
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, UPat

from . import deferred

_ALIGNMENT = 16  # in bytes, of every buffer that our kernels get
_KEPT_SCHEDULES = 512


class Rewriter(Hashable, Protocol):
    def circumstances(self) -> Hashable:
        """All but the graph on which a rewrite depends."""

    def scheduled(self, graph: UOp, unaligned: frozenset[int]) -> UOp:
        """The LINEAR for a SINK. `unaligned` has the slots of the parameters that point into the middle of a buffer."""


_rewriters: list[Rewriter] = []
_call: ContextVar[UOp | None] = ContextVar("tinytk_scheduled_call", default=None)


def install(rewriter: Rewriter) -> contextlib.ExitStack:
    """Closing the result undoes it. Of several rewriters, the newest acts."""
    undo = contextlib.ExitStack()
    _rewriters.append(rewriter)
    undo.callback(_rewriters.remove, rewriter)
    return undo


def schedule_as_is(graph: UOp) -> UOp:
    """tinygrad's cache is left out, since a rewritten graph has new buffers and never comes again."""
    with Context(SCACHE=0):
        linear = schedule.lower_sink_to_linear(graph)
    assert linear is not None
    return linear


def _lower(graph: UOp) -> UOp | None:
    if isinstance(graph.arg, KernelInfo) or not (_rewriters or deferred.were_made()):
        return None
    lowered = _lowered if SCACHE else _lowered.__wrapped__
    if not _rewriters:
        return lowered(graph, None, None, frozenset())
    return lowered(graph, _rewriters[-1], _rewriters[-1].circumstances(), _unaligned_slots(graph))


@functools.lru_cache(maxsize=_KEPT_SCHEDULES)
def _lowered(graph: UOp, rewriter: Rewriter | None, _: Hashable, unaligned: frozenset[int]) -> UOp | None:
    if rewriter is not None:
        return rewriter.scheduled(graph, unaligned)
    swapped, swaps = deferred.swapped(graph)
    return schedule_as_is(deferred.without_copies(swapped)) if swaps else None


def _unaligned_slots(graph: UOp) -> frozenset[int]:
    """A nested graph's arguments are not known yet, so they count as unaligned wherever one of the outer's is."""
    if (call := _call.get()) is None:
        return frozenset()
    slots = _slots_of_slices(call.src[1:])
    if not slots or graph is call.src[0]:
        return slots
    return frozenset(u.arg.slot for u in graph.toposort(enter_calls=False) if u.op is Ops.PARAM)


def _slots_of_slices(arguments: Sequence[UOp]) -> frozenset[int]:
    def is_unaligned(u: UOp) -> bool:
        view = u.src[0] if u.op is Ops.BITCAST else u
        return view.op is Ops.SHRINK and view.marg[0][0] * view.dtype.itemsize % _ALIGNMENT != 0

    return frozenset(slot for slot, u in enumerate(arguments) if is_unaligned(u) and not tensor.disk_like(u))


def _create_linear(big_sink: UOp) -> tuple[UOp, dict[str, int]]:
    token = _call.set(big_sink)
    try:
        return schedule.create_linear_with_vars(big_sink)
    finally:
        _call.reset(token)


tensor.create_linear_with_vars = _create_linear
schedule.pm_schedule = PatternMatcher([(UPat(Ops.SINK, name="graph"), _lower)]) + schedule.pm_schedule
