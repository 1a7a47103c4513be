"""A graph in which each REDUCE has a plan, or a reason to stay tinygrad's."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tinygrad import UOp
from tinygrad.uop.ops import GroupOp, Ops

import tinytk as tk

from ..adapter.graphs import arange_step
from .expressions import Unsupported, check_storable
from .indices import Axis
from .one_hot import plan_one_hot
from .plans import Plan, Reordered, Split
from .products import is_product, plan_product
from .reductions import plan_reduction
from .settings import Settings
from .simplify import with_cast_beneath_views
from .templates.elements import ELEMENTWISE
from .terms import Terms, in_parts, position, reordered
from .views import Element, is_static, moved, shape_of, size_of

Node = TypeVar("Node", bound=Hashable)
INLINED = frozenset((*ELEMENTWISE, *GroupOp.Movement, Ops.STACK))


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


def _order_read_in(reduce: UOp, readers: Mapping[UOp, Sequence[UOp]]) -> Reordered | None:
    """The gradient of w in x @ w is only ever read transposed. It can just as well be computed that way."""
    if not is_static(reduce) or len(long := [i for i, size in enumerate(shape_of(reduce)) if size > 1]) != 2:
        return None
    rows, cols = (Axis(f"dimension{i}", shape_of(reduce)[i]) for i in long)
    u, at = reduce, position([rows, cols])
    views = []
    while len(readers[u]) == 1 and readers[u][0].op in (Ops.CAST, Ops.RESHAPE, Ops.PERMUTE):
        views.append(u := readers[u][0])
    if any(reader.op is Ops.REDUCE for reader in readers[u]):
        return None
    element = Element(u, position([cols, rows]))
    for view in reversed(views):
        element = Element(view.src[0], element.at) if view.op is Ops.CAST else moved(view, element.at)
    return Reordered(tuple(reversed(range(reduce.ndim)))) if element.at == at else None


def target_of(u: UOp) -> tk.Target:
    if u.device is None:
        raise Unsupported("it is a constant")
    try:
        return tk.target_for(u.device)
    except tk.TargetError:
        raise Unsupported(f"tinytk has no target for {u.device}") from None


class Graph:
    def __init__(self, sink: UOp, settings: Settings):
        self.settings = settings
        self.plans: dict[UOp, Plan] = {}
        self.reasons: dict[UOp, str] = {}
        self._reaches: dict[UOp, int] = {}
        planned: dict[UOp, UOp] = {}
        order = inputs_first([sink], sources)
        readers = readers_in(order)
        for old in order:
            u = with_cast_beneath_views(with_sources(old, planned.__getitem__))
            if u.op is Ops.REDUCE and sources(u):
                u = self._planned(u, may_split=True, wanted_order=_order_read_in(old, readers))
            planned[old] = u
        self.sink = planned[sink]

    def reach(self, u: UOp) -> int:
        """The size of the largest tensor in memory from which `u` is computed, or its own if that is less."""

        def unknown(u: UOp) -> list[UOp]:
            return [source for source in sources(u) if source not in self._reaches] if u.op in INLINED else []

        for each in inputs_first([u], unknown):
            self._reaches[each] = min(size_of(each), self._reach_beneath(each))
        return self._reaches[u]

    def _reach_beneath(self, u: UOp) -> int:
        if u.op not in INLINED or not sources(u):
            return size_of(u)
        beneath = [self._reaches[source] for source in sources(u)]
        if u.op is Ops.PAD:  # padding repeats nothing
            return beneath[0] * size_of(u) // max(size_of(u.src[0]), 1)
        return sum(beneath) if u.op is Ops.STACK else max(beneath)

    def _planned(self, reduce: UOp, may_split: bool, wanted_order: Reordered | None = None) -> UOp:
        try:
            plan = self._plan(reduce, may_split)
        except Unsupported as reason:
            self.reasons[reduce] = str(reason)
            return reduce
        if wanted_order is not None and is_product(reduce):
            plan = wanted_order
        if isinstance(plan, Reordered):
            view = reordered(reduce, plan.order)
            return view.replace(src=(self._planned(view.src[0], may_split),))
        if not isinstance(plan, Split):
            self.plans[reduce] = plan
            return reduce
        over_parts = in_parts(reduce, plan.parts)
        self._planned(over_parts.src[0].base, may_split=False)
        return self._planned(over_parts, may_split=True)

    def _plan(self, reduce: UOp, may_split: bool) -> Plan | Split | Reordered:
        target = target_of(reduce)
        check_storable(reduce)
        terms = Terms(reduce)
        plan = plan_one_hot(reduce, terms) or plan_product(terms, target, self.settings.float32, may_split)
        kind = "reductions" if plan is None else "products" if isinstance(plan, Split | Reordered) else plan.kind
        if kind in self.settings.without:
            raise Unsupported(f"{kind} were left out")
        return plan or plan_reduction(reduce, terms, self.reach, may_split)
