"""Walks over a graph's tensors."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from tinygrad import UOp
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.graphs import arange_step

Node = TypeVar("Node", bound=Hashable)


def inputs_first(starts: Iterable[Node], inputs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """All that can be reached from `starts`, each after its inputs. A model's graph is too deep for recursion."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node, bool]] = [(node, False) for node in reversed(list(starts))]
    while stack:
        node, is_due = stack.pop()
        if is_due:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(list(inputs(node))))]
    return order


def sources(u: UOp) -> tuple[UOp, ...]:
    """Its tensors, without its shapes or its body."""
    if u.op in (Ops.PARAM, Ops.BUFFER) or arange_step(u) is not None:
        return ()
    if u.op in (Ops.CALL, Ops.FUNCTION):
        return u.src[1:]
    return u.src[:1] if u.op in GroupOp.Movement else u.src


def with_sources(u: UOp, replacement: Callable[[UOp], UOp]) -> UOp:
    old = sources(u)
    start = int(u.op in (Ops.CALL, Ops.FUNCTION))
    return u.replace(src=(*u.src[:start], *map(replacement, old), *u.src[start + len(old) :]))


def readers_in(nodes: Iterable[UOp]) -> dict[UOp, list[UOp]]:
    readers = collections.defaultdict(list)
    for u in nodes:
        for source in sources(u):
            readers[source].append(u)
    return readers
