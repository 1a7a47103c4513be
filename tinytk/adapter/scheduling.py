"""Lets a graph be rewritten after tinygrad has differentiated it and chosen its buffers, and before it is scheduled."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Protocol

from tinygrad import Context, UOp, schedule, tensor
from tinygrad.helpers import SCACHE
from tinygrad.uop.ops import KernelInfo, Ops, PatternMatcher, UPat, graph_rewrite

from . import deferred
from .graphs import needless_contiguous, written_in

HOLD_DATA_ONLY = ("DISK", "NPY", "PYTHON", "TINYFS")  # devices
_ALIGNMENT = 16  # in bytes, of every buffer that our kernels get
_KEPT_SCHEDULES = 512


class Rewriter(Hashable, Protocol):
    def circumstances(self) -> Hashable:
        """All but the graph on which a rewrite depends."""

    def scheduled(self, graph: UOp, is_aligned: bool) -> UOp:
        """The LINEAR for a SINK. Unless `is_aligned`, a parameter may be a pointer that our kernels cannot take."""


_rewriters: list[Rewriter] = []
_is_aligned = ContextVar("tinytk_is_aligned", default=True)


def install(rewriter: Rewriter) -> contextlib.ExitStack:
    """Closing the result undoes it. Of several rewriters, the newest acts."""
    undo = contextlib.ExitStack()
    _rewriters.append(rewriter)
    undo.callback(_rewriters.remove, rewriter)
    return undo


def schedule_as_is(graph: UOp) -> UOp:
    """tinygrad's cache is left out, since a rewritten graph has new buffers and never comes again."""
    with Context(SCACHE=0):
        linear = schedule.lower_sink_to_linear(graph_rewrite(graph, needless_contiguous))
    assert linear is not None
    return linear


def is_rewriting() -> bool:
    return bool(_rewriters)


def _is_active() -> bool:
    return is_rewriting() or deferred.were_made()


def _lower(graph: UOp) -> UOp | None:
    if isinstance(graph.arg, KernelInfo) or not _is_active():
        return None
    lowered = _lowered if SCACHE else _lowered.__wrapped__
    if not _rewriters:
        return lowered(graph, None, None, True)
    return lowered(graph, _rewriters[-1], _rewriters[-1].circumstances(), _is_aligned.get())


@functools.lru_cache(maxsize=_KEPT_SCHEDULES)
def _lowered(graph: UOp, rewriter: Rewriter | None, _: Hashable, is_aligned: bool) -> UOp | None:
    if rewriter is not None:
        return rewriter.scheduled(graph, is_aligned)
    swapped, swaps = deferred.swapped(graph)
    return schedule_as_is(deferred.without_copies(swapped)) if swaps else None


def _excess(argument: UOp) -> int:
    """tinygrad passes a contiguous slice as a pointer into its buffer. This is its distance past an aligned one."""
    view = argument.src[0] if argument.op is Ops.BITCAST else argument
    if view.op is not Ops.SHRINK or str(view.device).startswith(HOLD_DATA_ONLY):
        return 0
    return int(view.marg[0][0]) % (_ALIGNMENT // view.dtype.itemsize)


def _realigned(call: UOp) -> UOp:
    """Each unaligned slice that is only read is passed from an earlier start, and the graph copies what it wants."""
    graph, *arguments = call.src
    nodes = graph.toposort(enter_calls=False)
    written = written_in(nodes)
    copies = {}
    for param in (u for u in nodes if u.op is Ops.PARAM and u.arg.slot >= 0 and u not in written):
        if excess := _excess(argument := arguments[param.arg.slot]):
            view = argument.src[0] if argument.op is Ops.BITCAST else argument
            ((start, size),) = view.marg
            arguments[param.arg.slot] = longer = view.src[0][start - excess : start + size]
            copies[param] = longer.param_like(param.arg.slot)[excess:].contiguous().bitcast(param.dtype).contiguous()
    return call.replace(src=(graph.substitute(copies, walk=True), *arguments))


def _create_linear(big_sink: UOp) -> tuple[UOp, dict[str, int]]:
    if _is_active() and any(map(_excess, big_sink.src[1:])):
        big_sink = _realigned(big_sink)
    token = _is_aligned.set(not (_rewriters and any(map(_excess, big_sink.src[1:]))))
    try:
        return schedule.create_linear_with_vars(big_sink)
    finally:
        _is_aligned.reset(token)


tensor.create_linear_with_vars = _create_linear
schedule.pm_schedule = PatternMatcher([(UPat(Ops.SINK, name="graph"), _lower)]) + schedule.pm_schedule
