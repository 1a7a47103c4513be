"""The wait pass: starts products in the background, and waits where their memory is next touched.

It also places proxy fences. Background engines reach shared memory by another path than a warp's own loads and
stores, and the PTX manual ("Async Proxy") wants a fence between the two whenever one of them writes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..ir.planned import ProxyFence, StartProduct, WaitForProducts
from ..ir.record import Record
from ..ir.scalar import Scalar
from ..ir.statements import Branch, Copy, Loop, Open, Product, Release, Statement, Store, Sync, Take, walk
from ..ir.tiles import Registers, SharedWindow, Storage, storage_of
from .rewriter import Rewriter

_LEAST_STAGES = 3  # for a product to outlast its step: its own, the next one's, and one that is loading


def place_waits(record: Record, in_background: Callable[[Record, Product], bool]) -> Record:
    """For a target whose products and loads run in the background. `in_background` says which products can."""
    statements = list(walk(record.body))
    background = {each for each in statements if isinstance(each, Product) and in_background(record, each)}
    by_warps = (each for each in statements if each not in background and not isinstance(each, Open | Take | Release))
    touched = {tile for statement in by_warps for tile in statement.reads + statement.writes}
    return replace(record, body=_Waits(background, touched).rewrite(record.body))


def _only_sums(loop: Loop, background: set[Product]) -> bool:
    """Whether each step of a pipeline does nothing but add the product of its own tiles to a sum."""
    match loop.body:
        case [Take(queue=queue), Product(accumulate=True) as product, Release()] if loop.is_pipeline:
            is_of_slots = all(tile in queue.slots for tile in map(storage_of, (product.a, product.b)))
            return product in background and is_of_slots and queue.stages >= _LEAST_STAGES and loop.going is None
    return False


@dataclass(frozen=True, eq=False)
class _Running:
    result: Registers
    operands: list[Storage]
    depth: int  # of the loops and branches around its start


class _Waits(Rewriter):
    def __init__(self, background: set[Product], touched_by_warps: set[Storage]):
        super().__init__()
        self._background, self._touched_by_warps = background, touched_by_warps
        self._running: list[_Running] = []
        self._multiplied = {tile for product in background for tile in product.reads}

    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Product) and statement in self._background:
            self._start(statement)
            return
        if isinstance(statement, Loop) and _only_sums(statement, self._background):
            self._overlap_steps(statement)
            return
        if isinstance(statement, Sync):
            self._finish(lambda _: True)
        for tile in statement.reads:
            self._finish(lambda product: product.result is tile)
        for tile in statement.writes:
            self._finish(lambda product: product.result is tile or tile in product.operands)
        if isinstance(statement, Release) and self._touched_by_warps.intersection(statement.writes):
            self.add(ProxyFence())  # or the next load could overtake this warp's own reads
        super().visit(statement)
        is_store = isinstance(statement, Store | Copy) and isinstance(statement.target, SharedWindow)
        if is_store and statement.writes[0] in self._multiplied:
            self.add(ProxyFence())

    def end_body(self) -> None:
        """A loop's or branch's body finishes the products that it starts."""
        self._finish(lambda product: product.depth == self._depth)

    def _overlap_steps(self, loop: Loop) -> None:
        """Starts each step's product before it waits for the last one's, so that the tensor cores never run dry."""
        take, product, release = loop.body
        assert isinstance(product, Product) and isinstance(product.b, SharedWindow)
        self._finish(lambda _: True)
        start = StartProduct(product.result, product.a, product.b, True, (), where=product.where)
        release_last = Branch(Scalar(loop.index) > 0, body=[release], where=loop.where)
        self.add(WaitForProducts(0, (product.result,)))  # which settles the sum's registers
        self.add(replace(loop, body=[take, start, WaitForProducts(1, (), where=loop.where), release_last]))
        self.add(WaitForProducts(0, (product.result,)))
        self.add(Branch(Scalar(loop.index.src[0]) > 0, body=[replace(release)]))

    def _start(self, product: Product) -> None:
        assert isinstance(product.b, SharedWindow)
        settled = []
        if product.accumulate and not any(running.result is product.result for running in self._running):
            settled.append(product.result)
        if isinstance(product.a, Registers) and not any(product.a in running.operands for running in self._running):
            settled.append(product.a)
        self.add(StartProduct(product.result, product.a, product.b, product.accumulate, tuple(settled)))
        self._running.append(_Running(product.result, product.reads, self._depth))

    def _finish(self, is_needed: Callable[[_Running], bool]) -> None:
        """Products finish in the order started, so waiting for one is waiting for all before it."""
        if (last := next(filter(is_needed, reversed(self._running)), None)) is None:
            return
        while (outermost := self._running[0].depth) < last.depth:
            self._wait_for([running for running in self._running if running.depth == outermost][-1])
        self._wait_for(last)

    def _wait_for(self, last: _Running) -> None:
        """Outside any loop or branch entered since the product began: otherwise ptxas serializes all products."""
        count = self._running.index(last) + 1
        done, self._running = self._running[:count], self._running[count:]
        busy = {running.result for running in self._running}
        finished = dict.fromkeys(running.result for running in done if running.result not in busy)
        newer = sum(running.depth == last.depth for running in self._running)
        self.add(WaitForProducts(newer, tuple(finished)), last.depth)

    @property
    def _depth(self) -> int:
        return len(self.enclosing)
