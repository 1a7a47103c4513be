"""A *piece* is a set of roots that one kernel computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from .expressions import Expressions, Misfit
from .indices import Axis, Index
from .offsets import offsets_in
from .plans import Gather, PackedProduct, Product, Reduction, Scatter
from .roots import Roots
from .settings import Kind
from .stores import Part, stored_part, stored_value
from .templates.sweep import Sweep
from .views import Element, size_of


class Piece:
    """Its members come in an order in which they can be computed. Raises Misfit if they cannot share a kernel.

    The *anchor* is the plan that decides the kernel's axes. Every member lies along those, so each thread hands its
    own elements from one member to the next.
    """

    def __init__(self, members: Sequence[UOp], roots: Roots):
        self.members = tuple(members)
        self._plans = roots.graph.plans
        self.anchor = self._find_anchor()
        if len(members) > 1 and any(map(stored_part, members)):
            raise Misfit
        self.expressions = Expressions(roots.is_read, self._plans)
        self.key: int | None = None  # a scatter's step
        for member in members:
            at = self._place(member)
            self.expressions.results[member] = at, self.expressions.cast(self._computed(member, at), member.dtype)
        self._check_updates()
        if isinstance(self.anchor, Product):
            self._check_strided(self.anchor)

    @property
    def kind(self) -> Kind:
        plans = (self._plans[member] for member in self.members if member in self._plans)
        plan = self.anchor or next(plans, None)
        return "elementwise" if plan is None else plan.kind

    @property
    def space(self) -> Sweep:
        """Of any piece but a product's."""
        if isinstance(self.anchor, Reduction):
            return self.anchor.space
        kept = self.anchor.kept if isinstance(self.anchor, Scatter) else Axis("kept", _computed_size(self.members[0]))
        return Sweep(kept, Axis("summed", 1))

    @property
    def loads(self) -> list[Element]:
        return [step.argument for step in self.expressions.steps if step.op is Ops.LOAD]

    @property
    def offsets(self) -> dict[Axis, UOp]:
        steps = self.expressions.steps
        places: list[Element | Part] = [*self.loads, *filter(None, map(stored_part, self.members))]
        return offsets_in([*(place.at for place in places), *(step.argument for step in steps if step.op is Ops.RANGE)])

    @property
    def read(self) -> list[UOp]:
        return [
            *(load.tensor for load in self.loads),
            *(self.anchor.operands if isinstance(self.anchor, Product) else ()),
        ]

    def stored(self, readers: Mapping[UOp, set[UOp]]) -> list[UOp]:
        """The members that reach memory: updates, and those that something outside the piece reads."""
        return [u for u in self.members if u.op is Ops.AFTER or not readers[u].issubset(self.members)]

    def _find_anchor(self) -> Product | Reduction | Scatter | None:
        plans = [self._plans[member] for member in self.members if member in self._plans]
        anchors = [plan for plan in plans if not isinstance(plan, Gather)]
        if not anchors:
            return None
        first, *others = anchors
        if isinstance(first, Scatter) and len(self.members) > 1:
            raise Misfit
        for other in others:
            if not (isinstance(first, Reduction) and isinstance(other, Reduction)):
                raise Misfit
            if (first.space, first.term.at) != (other.space, other.term.at):
                raise Misfit
        return first

    def _place(self, member: UOp) -> Index:
        anchor, size = self.anchor, _computed_size(member)
        if isinstance(anchor, Scatter) or (isinstance(anchor, Product) and size == size_of(self.members[0])):
            return anchor.at
        if not isinstance(anchor, Product) and size == self.space.kept.size:
            return self.space.kept.value
        if isinstance(anchor, Reduction) and size == size_of(anchor.term.tensor) and not self._is_anchor(member):
            return anchor.term.at
        raise Misfit

    def _is_anchor(self, member: UOp) -> bool:
        return isinstance(self._plans.get(member), Reduction | Product)

    def _computed(self, member: UOp, at: Index) -> int:
        plan, expressions = self._plans.get(member), self.expressions
        if isinstance(plan, Product):
            if member is not self.members[0]:
                raise Misfit
            return expressions.add(Ops.WMMA, dtypes.float32)
        if isinstance(plan, Reduction):
            return expressions.add(Ops.REDUCE, member.dtype, expressions.value(plan.term), argument=member.arg[0])
        if isinstance(plan, Scatter):
            self.key = expressions.value(plan.key)
            return expressions.value(plan.value)
        stored = stored_value(member)
        return expressions.inlined(Element(member, at)) if stored is None else expressions.value(Element(stored, at))

    def _check_updates(self) -> None:
        """Where a kernel overwrites what it reads, the thread that reads an element must be the one to write it."""
        updates = {member.buf_uop: member for member in self.members if member.op is Ops.AFTER}
        if len(updates) < sum(member.op is Ops.AFTER for member in self.members):
            raise Misfit
        factors = [Element(u, Index()) for u in self.anchor.operands] if isinstance(self.anchor, Product) else []
        for load in self.loads + factors:
            update = updates.get(load.tensor.buf_uop) if load.tensor.op in (Ops.AFTER, Ops.PARAM, Ops.BUFFER) else None
            if update is not None and (
                self.anchor or stored_part(update) or load != (update.src[0], self.expressions.results[update][0])
            ):
                raise Misfit

    def _check_strided(self, product: Product) -> None:
        is_scattered = isinstance(product, PackedProduct) and product.groups is not None
        refused = (Ops.INDEX, Ops.LOAD, Ops.RANGE) if is_scattered else (Ops.INDEX,)
        if self.offsets or any(step.op in refused for step in self.expressions.steps):
            raise Misfit
        for tensor, at in self.loads:
            if at.strides(product.axes) is None or at.bounds[0] < 0 or at.bounds[1] >= size_of(tensor):
                raise Misfit


def _computed_size(member: UOp) -> int:
    value = stored_value(member)
    return size_of(member if value is None else value)
