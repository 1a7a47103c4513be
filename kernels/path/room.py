"""The sizes of one call's intermediates. With a symbolic length they have room for the largest."""

from __future__ import annotations

from tinygrad import Tensor
from tinygrad.helpers import ceildiv

from ..packing import slot_count
from ..sizes import Size, largest
from .tree import Extent, Plan

_FEWEST_PLANES = 2  # a size of 1 would be a kernel of its own


class Room:
    def __init__(self, plan: Plan, cu_seqlens: Tensor | None, length: Size):
        self.plan, self.extent = plan, Extent(cu_seqlens, length)
        self.packed = cu_seqlens is not None
        self.slots = 2 * slot_count(largest(length), plan.pair, cu_seqlens)
        self.tokens = self.slots * plan.block  # of all the slots
        self.real_tokens: Size = slot_count(length, plan.pair, cu_seqlens) * plan.pair  # all that need be zeroed
        self.query_tokens = self.tokens // 2  # the most at one level
        self._levels = (2 * slot_count(largest(length), plan.pair, None) - 1).bit_length()

    def planes(self, lowest: int = 0) -> int:
        """For the levels from `lowest` up."""
        return max(self._levels - lowest, _FEWEST_PLANES)

    @property
    def key_tokens(self) -> int:
        """The most keys at one level. A left child is whole however short its sibling is, so this can exceed half."""
        if self.packed:
            return self.tokens
        sizes = [2**level for level in range(self._levels)]
        most: int = max(ceildiv(self.slots, size) // 2 * size for size in sizes)
        return self.plan.block * most
