"""Chooses the *roots*: the values that our kernels compute once each. All between them is inlined into its readers."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import GroupOp, Ops

from .expressions import INLINED, Unsupported, check_inlined, check_storable, is_stored
from .graph import Graph, target_of
from .plans import Product
from .stores import stored_part, stored_value
from .traversal import inputs_first, sources
from .views import FLOATS, is_static, size_of, widens

COPY = "it only fills or copies memory"
FOLLOWS = "tinygrad computes it in the kernel of a reduction that was left"

_TABLE = "it is a table of constants"
_MOST_OPS, _MOST_READS = 160, 16  # of a value that is inlined
_MOST_BROADCAST_OPS = 8  # that are computed again for each element to which they are broadcast
_MOST_REREAD = 1.25  # bytes that each reader of a value takes in to compute it again, over the value's own
_LARGEST_GROWTH = 4  # of a root over what it is computed from
_COSTLY = (Ops.SIN, Ops.POW, Ops.EXP2, Ops.LOG2)


class Inlining(NamedTuple):
    """What a value's reader takes on."""

    reads: frozenset[UOp]
    ops: frozenset[int]  # one for each op, and for each view through which it is reached


class Roots:
    """`reads` has each root, with what it reads from memory. `left` has each value that is tinygrad's, and why."""

    def __init__(self, graph: Graph, refused: Mapping[UOp, str]):
        self.graph = graph
        self.reads: dict[UOp, frozenset[UOp]] = {}
        self.left: dict[UOp, str] = {**graph.reasons, **refused}
        order = inputs_first([graph.sink], self._all_operands)
        self._readers = self._find_readers(order)
        self._required = {u for u in order if self._is_required(u)}
        self._factors = {x for plan in graph.plans.values() if isinstance(plan, Product) for x in plan.operands}
        self._owners = self._find_owners(order)
        self._inlinings: dict[UOp, Inlining] = {}
        for u in order:
            try:
                self._visit(u)
            except Unsupported as reason:
                self.left[u] = str(reason)
        self._drop_unneeded()

    def operands(self, u: UOp) -> tuple[UOp, ...]:
        """The values from which we would compute it."""
        if u in self.graph.plans:
            return self.graph.plans[u].operands
        return sources(u) if (value := stored_value(u)) is None else (value,)

    def inputs(self, u: UOp) -> list[UOp]:
        """What must be there before it is computed, by us or by tinygrad."""
        if u not in self.reads:
            return list(sources(u))
        overwritten = u.src[:1] if u.op is Ops.AFTER else ()
        return [*sorted(self.reads[u], key=self._ranks.__getitem__), *overwritten]

    def is_read(self, u: UOp) -> bool:
        return u in self.reads or u in self.left or is_stored(u)

    def _all_operands(self, u: UOp) -> tuple[UOp, ...]:
        return self.operands(u) + sources(u)

    def _find_readers(self, order: list[UOp]) -> dict[UOp, list[UOp]]:
        self._ranks = {u: rank for rank, u in enumerate(order)}
        readers = collections.defaultdict(list)
        live = {self.graph.sink}
        for u in reversed(order):
            for operand in dict.fromkeys(self.operands(u) + u.src[:1] * (u.op is Ops.AFTER)) if u in live else ():
                readers[operand].append(u)
                live.add(operand)
        self._stores = collections.Counter(x for u in order if u.op is Ops.AFTER for x in u.src[1:])
        return readers

    def _users(self, u: UOp) -> Iterator[UOp]:
        """Its readers, beyond views and casts that lose nothing."""
        for reader in self._readers[u]:
            is_same = reader.op in GroupOp.Movement or (reader.op is Ops.CAST and widens(u.dtype, reader.dtype))
            yield from self._users(reader) if is_same else [reader]

    def _is_required(self, u: UOp) -> bool:
        """Whether it is a root even if only tinygrad reads it."""
        if u in self.graph.plans or stored_value(u) is not None:
            return True
        if u.op not in INLINED or is_stored(u) or u.op in GroupOp.Movement or u.is_virtual or u.dtype not in FLOATS:
            return False
        if u.op is Ops.CAST:
            return u.src[0] in self.graph.plans and u.dtype.itemsize < u.src[0].dtype.itemsize
        # A maximum's gradient looks for the terms that equal it, so both must see the same bits.
        users = list(self._users(u))
        return any(x.op is Ops.CMPNE for x in users) and any(x.op is Ops.REDUCE and x.arg[0] is Ops.MAX for x in users)

    def _find_owners(self, order: list[UOp]) -> dict[UOp, int]:
        """For each value, a bit for every place into which it would be inlined."""
        owners: dict[UOp, int] = {}
        for u in reversed(order):
            owners[u] = 0
            for reader in self._readers[u]:
                owners[u] |= self._owners_through(reader, owners)
        return owners

    def _owners_through(self, reader: UOp, owners: Mapping[UOp, int]) -> int:
        is_inlined = reader.op in INLINED and reader not in self._required and reader not in self._factors
        return owners[reader] if is_inlined else 1 << self._ranks[reader]

    def _visit(self, u: UOp) -> None:
        if u in self.left or u.dtype == dtypes.void or (is_stored(u) and u not in self._required):
            return
        if u not in self._required or u.op in INLINED:
            check_inlined(u)
        if self._is_table(u):
            raise Unsupported(_TABLE)
        parts = [self._inlining_of(operand) for operand in self.operands(u)]
        reads = frozenset().union(*(part.reads for part in parts))
        ops = frozenset().union(*(part.ops for part in parts))
        if u.op in GroupOp.Movement and u.op is not Ops.PAD:
            ops = ops if u.op is Ops.RESHAPE else frozenset(hash((u, op)) for op in ops)
        elif parts:
            ops |= {hash(u)}
        if u in self._required or u in self._factors or self._is_worth_storing(u, Inlining(reads, ops)):
            self._check_root(u, reads)
            self.reads[u] = reads
        else:
            self._inlinings[u] = Inlining(reads, ops)

    def _inlining_of(self, u: UOp) -> Inlining:
        if u in self._inlinings:
            return self._inlinings[u]
        try:
            check_storable(u)
        except Unsupported as reason:
            raise Unsupported(self.left.get(u, reason)) from None
        is_refused = u in self.left and self.left[u] != _TABLE
        if is_refused and u.op in INLINED and size_of(u) > _LARGEST_GROWTH * self.graph.reach(u):
            raise Unsupported(self.left[u])  # it is a broadcast, which must not be stored
        return Inlining(frozenset([u]), frozenset())

    def _is_worth_storing(self, u: UOp, inlining: Inlining) -> bool:
        if u.op in GroupOp.Movement or u.is_virtual or size_of(u) > _LARGEST_GROWTH * self.graph.reach(u):
            return False
        if len(inlining.ops) > _MOST_OPS or len(inlining.reads) > _MOST_READS:
            return True
        if len(inlining.ops) > _MOST_BROADCAST_OPS and self._is_broadcast(u):
            return True
        if any(self._owners_through(user, self._owners) == self._owners[u] for user in self._users(u)):
            return False  # its readers part ways later, if at all
        taken_in = sum(min(size_of(x), size_of(u)) * x.dtype.itemsize for x in inlining.reads)
        return taken_in > _MOST_REREAD * size_of(u) * u.dtype.itemsize

    def _is_table(self, u: UOp) -> bool:
        """A constant that is costly to compute again for each element that it is broadcast to, as RoPE's angles are."""
        if u.device is not None or u.dtype not in FLOATS or u.op in GroupOp.Movement or not is_static(u):
            return False
        return self._is_broadcast(u) and any(x.op in _COSTLY and size_of(x) > 1 for x in inputs_first([u], sources))

    def _is_broadcast(self, u: UOp) -> bool:
        users = (user for user in self._users(u) if user.op in INLINED)
        return any(size_of(user) > _LARGEST_GROWTH * size_of(u) for user in users)

    def _check_root(self, u: UOp, reads: frozenset[UOp]) -> None:
        check_storable(u)
        target_of(u)
        if any(x.device not in (None, u.device) for x in reads):
            raise Unsupported("it reads from another device")
        if len(reads) > 3 * _MOST_READS:
            raise Unsupported("it reads too many tensors for one kernel")
        if u in self.graph.plans:
            return
        if "elementwise" in self.graph.settings.without:
            raise Unsupported("elementwise was left out")
        if u.op is Ops.AFTER and self._stores[u.src[1]] > 1:
            raise Unsupported("several buffers share its store")
        value = stored_value(u)
        while value is not None and value.op is Ops.RESHAPE:
            value = value.src[0]
        is_copy = value is not None and is_stored(value) and value not in self.reads
        is_symbolic = (
            part := stored_part(u)
        ) is not None and part.limit is not None  # tinygrad copies those very slowly
        if not reads or (is_copy and not is_symbolic):
            raise Unsupported(COPY)
        for x in (x for x in reads if x in self.left and not is_stored(x)):
            if self._owners[x].bit_count() == 1 and _LARGEST_GROWTH * size_of(x) >= size_of(u):
                raise Unsupported(FOLLOWS if x.op is Ops.REDUCE else self.left[x])

    def _drop_unneeded(self) -> None:
        """A value that is merely worth storing stays a root only if one of our kernels reads it."""
        needed: set[UOp] = set()

        def inputs(u: UOp) -> list[UOp]:
            return self.inputs(u) if u in needed or u in self._required else list(sources(u))

        while True:
            live = inputs_first([self.graph.sink], inputs)
            found = {x for u in live if u in self.reads and (u in needed or u in self._required) for x in self.reads[u]}
            for x in inputs_first(found - needed, lambda u: self.reads.get(u, ())):
                found.add(x)
            if found <= needed:
                break
            needed |= found
        self.reads = {u: self.reads[u] for u in live if u in self.reads and (u in needed or u in self._required)}
        self.live = live
