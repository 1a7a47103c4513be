"""A graph in which each REDUCE has a plan, or a reason to stay tinygrad's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

import tinytk as tk

from .expressions import INLINED, Unsupported, check_storable
from .indices import Axis
from .one_hot import plan_one_hot
from .padding import Padding
from .plans import Gather, Matvec, PackedProduct, Plan, Reordered, Rewritten, Split
from .products import is_product, plan_product
from .reductions import plan_reduction
from .settings import Settings
from .simplify import with_cast_beneath_views
from .terms import Terms, in_parts, position, reordered
from .traversal import inputs_first, readers_in, sources, with_sources
from .views import Element, is_static, moved, shape_of, size_of
from .weight_products import plan_weight_product
from .weights import packed_tensors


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
        self._planned_as: dict[UOp, UOp] = {}
        padding = Padding(sink)
        self.sink = self._with_plans(padding.sink)
        # tinygrad is faster at a symbolic shape than at its largest.
        left = {
            u: self.reasons[x]
            for u, twin in padding.reductions.items()
            if (x := self._planned_as.get(twin)) in self.reasons
        }
        if left:
            self.sink = self._with_plans(Padding(sink, without=left).sink)

    def _with_plans(self, top: UOp) -> UOp:
        done = self._planned_as
        done.update({u: u for u in (*self.plans, *self.reasons)})
        order = inputs_first([top], lambda u: () if u in done else sources(u))
        readers = readers_in(order)
        for old in (old for old in order if old not in done):
            u = with_cast_beneath_views(with_sources(old, done.__getitem__))
            if u.op is Ops.REDUCE and sources(u):
                u = self._planned(u, may_split=True, wanted_order=_order_read_in(old, readers))
            done[old] = u
            done.setdefault(u, u)
        return done[top]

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
        if isinstance(plan, Rewritten):
            return self._with_plans(plan.value)
        if wanted_order is not None and is_product(reduce) and not isinstance(plan, Matvec | PackedProduct):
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

    def _plan(self, reduce: UOp, may_split: bool) -> Plan | Split | Reordered | Rewritten:
        target = target_of(reduce)
        check_storable(reduce)
        terms = Terms(reduce)
        precision = self.settings.float32
        plan = (
            plan_one_hot(reduce, terms)
            or plan_weight_product(terms, target, precision, self.plans)
            or plan_product(terms, target, precision, may_split)
        )
        if isinstance(plan, Gather):
            plan = replace(plan, packed=packed_tensors(plan.value.tensor, self.plans))
        kind = (
            "reductions"
            if plan is None
            else "products"
            if isinstance(plan, Split | Reordered | Rewritten)
            else plan.kind
        )
        if kind in self.settings.without:
            raise Unsupported(f"{kind} were left out")
        return plan or plan_reduction(reduce, terms, self.reach, may_split)
