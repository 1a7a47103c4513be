"""Values that are plain tinygrad for as long as they may be differentiated, and become kernels when they are scheduled.

Each passes through an identity FUNCTION, which also holds the arguments of the kernels that will replace it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tinygrad import UOp
from tinygrad.schedule.rangeify import pm_mops, resolve_function
from tinygrad.uop.movement import mop_cleanup
from tinygrad.uop.ops import Ops, PatternMatcher, UPat, graph_rewrite

from .graphs import needless_contiguous

_tidying = needless_contiguous + mop_cleanup + pm_mops
_NAME = "tinytk_deferred"
_were_made = False


class Swap(Protocol):
    """It is hashable, and its repr tells it from any other."""

    def __call__(self, arguments: Sequence[UOp], shared: dict[Any, Any]) -> UOp | None:
        """The value from kernels, if they fit. A graph's swaps all get the same `shared`, to spare each other work."""


class Swapped(NamedTuple):
    swap: Swap
    arguments: tuple[UOp, ...]
    plain: UOp
    value: UOp | None  # None if the plain one was kept


def defer(plain: UOp, swap: Swap, arguments: Sequence[UOp], grad_fxn: Callable[..., Any] | None = None) -> UOp:
    """Without a `grad_fxn`, its gradient goes to the plain value."""
    global _were_made
    _were_made = True
    padded = plain.pad_to(plain.max_shape)  # a bound Variable in the body would defeat the schedule cache
    function = padded.param_like(0).call(padded, *arguments, grad_fxn=grad_fxn, name=f"{_NAME} {swap!r}", aux=swap)
    return function.gettuple(0).shrink_to(plain.shape)


def arguments_of(function: UOp) -> tuple[UOp, ...]:
    return function.src[2:]


def were_made() -> bool:
    return _were_made


def swapped(graph: UOp) -> tuple[UOp, list[Swapped]]:
    if not _were_made or not any(map(_is_deferred, graph.toposort())):
        return graph, []
    found: list[Swapped] = []
    graph = graph_rewrite(graph, _inlining, ctx=(found, {}))
    return graph, found


def without_copies(graph: UOp) -> UOp:
    """Where the graph's own buffer is only copied whole into a caller's, kernels write the caller's instead."""
    graph = graph_rewrite(graph, _tidying)
    nodes = graph.toposort(enter_calls=False)
    readers = collections.defaultdict(set)
    for u in nodes:
        for source in u.src if u.op is not Ops.RESHAPE else ():
            readers[source.base].add(u)
    replaced: dict[UOp, UOp] = {}
    for after in nodes:
        if after.op is not Ops.AFTER or (store := after.src[-1]).op is not Ops.STORE or len(after.src) != 2:
            continue
        target, value = store.src[:2]
        if not (target.has_buffer_identity() and value.has_buffer_identity(after_ok=True)):
            continue
        own, callers = value.buf_uop, target.base
        is_fresh = callers.op is Ops.PARAM and readers[callers] == {after, store} and after.src[0] is callers
        is_last = not any(
            u.op is Ops.AFTER and u.src[0] is state for state in (value.base, after) for u in readers[state]
        )
        if is_fresh and is_last and own.op is Ops.BUFFER and own not in replaced and own.device == callers.device:
            replaced |= {own: callers, after: value.base} if own.shape == callers.shape else {}
    return graph.substitute(replaced)


def _is_deferred(u: UOp) -> bool:
    return u.op is Ops.FUNCTION and u.arg.aux is not None and (u.arg.name or "").startswith(_NAME)


def _inlined(ctx: tuple[list[Swapped], dict[Any, Any]], function: UOp) -> UOp | None:
    if not _is_deferred(function):
        return resolve_function(function)
    found, shared = ctx
    swap, arguments = function.arg.aux, arguments_of(function)
    value = swap(arguments, shared)
    padded = None if value is None else value.pad_to(value.max_shape)
    found.append(Swapped(swap, arguments, function.src[1], padded))
    return UOp.maketuple(function.src[1] if padded is None else padded)


_inlining = PatternMatcher(
    [
        (UPat(Ops.FUNCTION, name="function"), _inlined),
        (UPat(Ops.GETTUPLE, src=(UPat(Ops.TUPLE, name="all_"),), name="one"), lambda all_, one: all_.src[one.arg]),
    ]
)
