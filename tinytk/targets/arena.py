"""Places a block's shared allocations."""
from __future__ import annotations

from dataclasses import dataclass

from tinygrad.uop.ops import UOp

from ..errors import Location
from ..trace import Trace


@dataclass(frozen=True)
class Allocation:
    memory: UOp
    alignment: int
    where: Location
    reusable: bool  # every write to it follows a barrier of the whole block, so others may use its bytes outside its lifetime

    @property
    def size(self) -> int:
        return self.memory.max_numel()


def place(allocations: list[Allocation], trace: Trace) -> dict[UOp, int]:
    """First fit. The most aligned go first, so nothing needs padding."""
    def coexist(a: Allocation, b: Allocation) -> bool:
        (a_born, a_dies), (b_born, b_dies) = trace.lifetime(a.memory), trace.lifetime(b.memory)
        return not (a.reusable and b.reusable) or (a_born <= b_dies and b_born <= a_dies)

    offsets: dict[Allocation, int] = {}
    for allocation in sorted(allocations, key=lambda a: (-a.alignment, -a.size)):
        offset = 0
        for other in sorted((other for other in offsets if coexist(allocation, other)), key=offsets.__getitem__):
            if offset + allocation.size > offsets[other]:
                offset = max(offset, -(-(offsets[other] + other.size) // allocation.alignment) * allocation.alignment)
        offsets[allocation] = offset
    return {allocation.memory: offset for allocation, offset in offsets.items()}


def extent(offsets: dict[UOp, int]) -> int:
    return max((offset + memory.max_numel() for memory, offset in offsets.items()), default=0)
