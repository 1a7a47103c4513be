"""Gives each reservation its offset in the block's shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinygrad.helpers import round_up

from ..errors import DoesNotFit
from ..ir.planned import Reserve
from ..ir.record import Record
from ..ir.shared import Allocation
from ..ir.statements import walk
from .lifetimes import Lifetimes, lifetimes_in

_PER_BLOCK = 1024  # bytes that the hardware keeps for each block on a multiprocessor


def place(record: Record) -> Record:
    statements = list(walk(record.body))
    reserved = [statement for statement in statements if isinstance(statement, Reserve)]
    lifetimes = lifetimes_in(statements)
    placed = replace(
        record,
        allocations={each.owner: each.allocation for each in reserved},
        offsets=_first_fit(reserved, lifetimes),
    )
    budget = (record.target.shared_bytes + _PER_BLOCK) // record.occupancy - _PER_BLOCK
    if placed.shared_bytes <= budget:
        return placed
    sizes = (
        replace(record, offsets=_first_fit(reserved[: i + 1], lifetimes)).shared_bytes for i in range(len(reserved))
    )
    culprit, needed = next((last, size) for last, size in zip(reserved, sizes, strict=True) if size > budget)
    raise DoesNotFit(
        f"this brings shared memory to {needed} bytes, and a block has {budget} on {record.target.name}", culprit.where
    )


def _first_fit(reserved: Sequence[Reserve], lifetimes: Lifetimes) -> dict[Allocation, int]:
    """The most aligned go first, so nothing needs padding."""

    def coexist(a: Reserve, b: Reserve) -> bool:
        (a_born, a_dies), (b_born, b_dies) = lifetimes[a.owner], lifetimes[b.owner]
        return not (a.allocation.reusable and b.allocation.reusable) or (a_born <= b_dies and b_born <= a_dies)

    offsets: dict[Reserve, int] = {}
    for new in sorted(reserved, key=lambda each: (-each.allocation.alignment, -each.allocation.size)):
        offset = 0
        for other in sorted((other for other in offsets if coexist(new, other)), key=offsets.__getitem__):
            if offset + new.allocation.size > offsets[other]:
                offset = max(offset, round_up(offsets[other] + other.allocation.size, new.allocation.alignment))
        offsets[new] = offset
    return {each.allocation: offset for each, offset in offsets.items()}
