"""Joins roots into pieces, wherever that needs no value before it is known, and overwrites none before it is read."""

from __future__ import annotations

import collections
import contextlib
import graphlib
from collections.abc import Iterable, Mapping, Sequence

from tinygrad import UOp
from tinygrad.uop.ops import GroupOp, Ops

from .expressions import Misfit, Unsupported
from .pieces import Piece
from .plans import Matvec, Product, Reduction
from .roots import Roots
from .templates.sweep import Sweep
from .views import size_of

_MOST_STEPS, _MOST_LOADS, _MOST_MEMBERS = 400, 24, 24  # of a piece
_MOST_LOADS_AFTER_PRODUCT = 4


class Refused(Exception):
    """Roots that turned out to be beyond our kernels, each with the reason. The graph is planned again without them."""

    def __init__(self, reasons: Mapping[UOp, str]):
        self.reasons = reasons


class Precedence:
    """Which values come before which, as groups of roots become single launches. A set of values is a bit mask."""

    def __init__(self, roots: Roots):
        edges = _with_overwrites({u: roots.inputs(u) for u in roots.live}, roots)
        try:
            order = list(graphlib.TopologicalSorter(edges).static_order())
        except graphlib.CycleError:
            raise Unsupported("it reads a buffer both before and after an update") from None
        self.ranks = {u: rank for rank, u in enumerate(order)}
        self._direct = {u: edges[u] for u in roots.reads}
        watched = {*roots.reads, *(x for inputs in self._direct.values() for x in inputs)}
        before: dict[UOp, int] = {}
        for u in order:
            before[u] = 1 << self.ranks[u] if u in roots.reads else 0
            for x in edges[u]:
                before[u] |= before[x]
        self._before = {u: before[u] for u in order if u in watched}  # itself included

    def allows(self, members: Sequence[UOp]) -> bool:
        """Whether no path leaves these roots and returns."""
        mask, inside = self._mask(members), set(members)
        return not any(self._before[x] & mask for u in members for x in self._direct[u] if x not in inside)

    def are_independent(self, first: Sequence[UOp], second: Sequence[UOp]) -> bool:
        pairs = ((first, self._mask(second)), (second, self._mask(first)))
        return not any(self._before[u] & mask for members, mask in pairs for u in members)

    def join(self, members: Sequence[UOp]) -> None:
        mask, before = self._mask(members), 0
        for u in members:
            before |= self._before[u]
        for u, own in self._before.items():
            if own & mask:
                self._before[u] = own | before

    def _mask(self, members: Iterable[UOp]) -> int:
        return sum(1 << self.ranks[u] for u in members)


def _with_overwrites(edges: dict[UOp, list[UOp]], roots: Roots) -> dict[UOp, list[UOp]]:
    """An update also comes after all that reads the buffer as it was."""
    updates = collections.defaultdict(list)
    for u in edges:
        if u.op is Ops.AFTER:
            updates[u.src[0]].append(u)
    readers = [u for u in edges if u in roots.reads or u.op not in (Ops.AFTER, Ops.SINK, *GroupOp.Movement)]
    found = {u: list(inputs) for u, inputs in edges.items()}
    for reader in readers:
        for update in (update for x in edges[reader] for update in updates.get(x.base, ())):
            if update is not reader:
                found[update].append(reader)
    return found


def fused(roots: Roots, precedence: Precedence) -> list[Piece]:
    """Each root in turn joins the pieces that compute its inputs, the latest first, and reductions of the same."""
    pieces = _alone(roots)
    last_reductions: dict[tuple[UOp, Sweep], UOp] = {}  # of each tensor
    for root in sorted(roots.reads, key=precedence.ranks.__getitem__):
        producers = sorted((x for x in roots.reads[root] if x in pieces), key=precedence.ranks.__getitem__)
        neighbours = sorted(reversed(producers), key=lambda x: not isinstance(pieces[x].anchor, Product))
        if isinstance(plan := roots.graph.plans.get(root), Reduction):
            keys = [(x, plan.space) for x in roots.inputs(root) if size_of(x) == size_of(plan.term.tensor)]
            neighbours += [last_reductions[key] for key in keys if key in last_reductions]
            last_reductions.update(dict.fromkeys(keys, root))
        for producer in (x for x in neighbours if not _has_sibling(pieces[x], [pieces[y] for y in producers])):
            joined = _joined(pieces[producer], pieces[root], roots, precedence)
            if joined is not None:
                precedence.join(joined.members)
                pieces.update(dict.fromkeys(joined.members, joined))
    return list(dict.fromkeys(pieces.values()))


def _has_sibling(piece: Piece, others: Sequence[Piece]) -> bool:
    """Products of the same vectors can share a launch, so long as neither's epilogue waits for the other."""
    siblings = (other.anchor for other in others if other is not piece)
    return isinstance(plan := piece.anchor, Matvec) and any(isinstance(x, Matvec) and x.a == plan.a for x in siblings)


def _alone(roots: Roots) -> dict[UOp, Piece]:
    pieces, reasons = {}, {}
    for root in roots.reads:
        try:
            pieces[root] = Piece([root], roots)
        except Misfit:
            reasons[root] = "it overwrites a buffer that it reads elsewhere"
        except Unsupported as reason:
            reasons[root] = str(reason)
    if reasons:
        raise Refused(reasons)
    return pieces


def _joined(producer: Piece, reader: Piece, roots: Roots, precedence: Precedence) -> Piece | None:
    """Tensor cores would idle through any work but what follows from their result."""
    has_product = isinstance(producer.anchor, Product)
    if producer is reader or isinstance(reader.anchor, Product) or (has_product and len(reader.members) > 1):
        return None
    members = sorted(producer.members + reader.members, key=precedence.ranks.__getitem__)
    if not precedence.allows(members):
        return None
    with contextlib.suppress(Misfit):
        piece = Piece(members, roots)
        most_loads = _MOST_LOADS_AFTER_PRODUCT if has_product else _MOST_LOADS
        if (
            len(piece.expressions.steps) <= _MOST_STEPS
            and len(piece.loads) <= most_loads
            and len(members) <= _MOST_MEMBERS
        ):
            return piece
    return None
