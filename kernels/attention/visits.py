"""Reading a list of the blocks that masks leave. skipping.py makes it.

A list starts with its count. Each entry is twice a block's number, plus 1 if some of the block is hidden.
"""

from __future__ import annotations

from dataclasses import dataclass

import tinytk as tk

from ..sizes import ceildiv, clamped
from .scoring import FARTHEST
from .sweeps import Listed

LISTED_BLOCK = 128  # queries or keys. Every tile of a kernel with masks divides it
_BEYOND = 2 * (FARTHEST // LISTED_BLOCK) + 1  # an entry past every key


@dataclass(frozen=True, eq=False)
class Visit(tk.Span):
    is_partial: tk.Scalar


def listed(
    ker: tk.Block, entries: tk.Global, size: int, split: tk.Int = 0, splits: tk.Int = 1, *, at_least_one: bool = False
) -> Listed:
    """One share of the list, in steps of `size`."""
    parts = LISTED_BLOCK // size
    total = clamped(entries[0].item(), 0, _BEYOND) * parts
    share = ceildiv(total, splits)
    first = ker.let(tk.minimum(share * split, total))
    count = ker.let(clamped(total - first, 0, share))

    def visit(step: tk.Int) -> Visit:
        entry = clamped(entries[1 + (first + step) // parts].item(), 0, _BEYOND)
        entry = ker.let(tk.where(step < count, entry, _BEYOND) if at_least_one else entry)
        return Visit((entry // 2 * parts + (first + step) % parts) * size, size, entry % 2 == 1)

    return Listed(tk.maximum(count, 1) if at_least_one else count, visit)
