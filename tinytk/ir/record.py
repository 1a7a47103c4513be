"""A kernel as tile-level statements: what the language writes, and what each pass takes and returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tinygrad import UOp

from .grid import Grid
from .layout import Format
from .scalar import Scalar, scalar
from .shared import Allocation, Arrangement, SharedView
from .statements import Statement
from .target import Target
from .tensors import Parameter
from .tiles import Queue, Registers, SharedBuffer, SharedWindow
from .variables import warp_index


@dataclass(frozen=True)
class Record:
    name: str
    target: Target
    parameters: tuple[Parameter, ...]
    numbers: tuple[UOp, ...] = ()  # that a launch can pass
    body: list[Statement] = field(default_factory=list)
    warps: int = 1  # that compute
    occupancy: int = 1
    is_early: bool = False  # it may start before the kernel that precedes it has ended

    # The cluster pass adds, for each stream that has any, which of its windows all of a cluster's blocks load alike:
    multicast: Mapping[Queue, tuple[bool, ...]] = field(default_factory=dict)
    # The grid pass adds all of this but the cluster's size:
    grid: Grid = Grid()
    persistent: bool = False
    # The layout pass adds:
    formats: Mapping[Registers, Format] = field(default_factory=dict)
    arrangements: Mapping[SharedBuffer, Arrangement] = field(default_factory=dict)
    # The shared memory pass adds:
    allocations: Mapping[Hashable, Allocation] = field(default_factory=dict)
    offsets: Mapping[Allocation, int] = field(default_factory=dict)

    @property
    def cluster(self) -> int:
        """The blocks that run each job together."""
        return self.grid.cluster

    @property
    def blocks(self) -> int:
        """The most that a launch has."""
        return self.grid.blocks * self.cluster

    @property
    def shared_bytes(self) -> int:
        return max((offset + allocation.size for allocation, offset in self.offsets.items()), default=0)

    def view(self, window: SharedWindow) -> SharedView:
        """Once shared memory is placed."""
        arrangement, allocation = self.arrangements[window.buffer], self.allocations[window.buffer]
        base = group_index(window.buffer.warps, self.warps) * (arrangement.bytes * allocation.copies)
        if allocation.copies > 1:
            base += window.copy * arrangement.bytes
        if not arrangement.transposed:
            return SharedView(allocation.memory, base, arrangement, window.corner, window.size, window.transposed)
        (row, col), (rows, cols) = window.corner, window.size
        return SharedView(allocation.memory, base, arrangement, (col, row), (cols, rows), not window.transposed)


def group_index(warps: int, block_warps: int) -> Scalar:
    """Which of the block's groups of `warps` warps this is."""
    return warp_index(block_warps) // warps if warps < block_warps else scalar(0)
