"""The shared memory pass: reserves memory for each tile, with the barriers that sharing needs, and places it all.

It tries the fastest plan first, and thriftier ones until the kernel fits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..errors import DoesNotFit
from ..ir.planned import Alternate, Barrier, Reserve
from ..ir.record import Record
from ..ir.shared import Allocation
from ..ir.statements import Allocate, Loop, Open, Publish, Share, Statement, Store, Sync, Take, walk
from ..ir.tiles import Queue, SharedBuffer
from .hardware import Hardware
from .placement import place
from .rewriter import Rewriter


@dataclass(frozen=True)
class Plan:
    frugal: bool = False  # temporary tiles have one copy each, and share bytes
    staged: bool = True  # stores may pass through shared memory, which only buys speed


def plan_shared_memory(record: Record, hardware: Hardware, add_targets_own: Callable[[Record, Plan], Record]) -> Record:
    """`add_targets_own` reserves what the target itself keeps there, such as barriers."""

    def attempt(plan: Plan) -> Record:
        reserved = replace(record, body=_Reserving(record, hardware, plan.frugal).rewrite(record.body))
        return place(add_targets_own(reserved, plan))

    for plan in (Plan(), Plan(frugal=True)):
        try:
            return attempt(plan)
        except DoesNotFit:
            continue
    return attempt(Plan(frugal=True, staged=False))


class _Reserving(Rewriter):
    def __init__(self, record: Record, hardware: Hardware, frugal: bool):
        super().__init__()
        self._record, self._hardware, self._frugal = record, hardware, frugal

    def visit(self, statement: Statement) -> None:
        match statement:
            case Allocate():
                self._reserve(statement.buffer)
            case Share():
                self._share(statement)
            case Publish(board=board):
                self.add(Reserve(board.tensor, Allocation(board.memory.max_numel(), 16, named=board.memory)))
                self.add(statement)
            case Open(queue=queue) if self._is_brief(queue):
                self.add(statement)
            case Take(queue=queue) if self._is_brief(queue):
                for slot in queue.slots:
                    self._reserve(slot, reusable=self._frugal)
                self.add(statement)
            case Open(queue=queue):
                # Loading warps run ahead of the barriers, so nothing else may use their slots.
                reusable = self._frugal and not self._hardware.has_loader
                for slot in queue.slots:
                    self._reserve(slot, queue.stages, reusable)
                if reusable and self._record.target.is_gpu:  # the first step is written with no barrier of its own
                    self.add(Barrier(self._record.warps))
                self.add(statement)
            case _:
                super().visit(statement)

    def _is_brief(self, queue: Queue) -> bool:
        """Whether its slots are in use only from its one Take to the Release."""
        if not self._hardware.loads_through_registers or queue.stages > 1:
            return False
        return sum(isinstance(each, Take) and each.queue is queue for each in walk(self._record.body)) == 1

    def _reserve(self, buffer: SharedBuffer, copies: int = 1, reusable: bool = False) -> None:
        arrangement, groups = self._record.arrangements[buffer], self._record.warps // buffer.warps
        self.add(
            Reserve(buffer, Allocation(arrangement.bytes * copies * groups, arrangement.alignment, copies, reusable))
        )

    def _share(self, share: Share) -> None:
        """One barrier publishes the tile. Another must first keep it from those still reading the last one there."""
        buffer = share.target.buffer
        repeats = any(isinstance(statement, Loop) for statement in self.enclosing)
        alternates = repeats and self._record.target.is_gpu and not self._frugal  # then one barrier does for both
        self._reserve(buffer, 2 if alternates else 1, reusable=self._frugal and buffer.warps == self._record.warps)
        if alternates:
            self.add(Alternate(share.target.copy))
        elif repeats or self._frugal:
            self.add(Sync(buffer.warps, orders_global=False))
        self.add(Store(share.target, share.tile))
        self.add(Barrier(buffer.warps))
