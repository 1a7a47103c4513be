"""When each tile is in use. A time is a statement's place in `walk`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ..ir.planned import Reserve
from ..ir.record import Record
from ..ir.statements import Declare, Loop, Statement, walk

Lifetimes = Mapping[Hashable, tuple[int, int]]


def lifetimes_in(statements: Sequence[Statement]) -> Lifetimes:
    """From a reservation or declaration to its last use, and over the whole of any loop that holds only one of them."""
    found: dict[Hashable, tuple[int, int]] = {}
    for time, statement in enumerate(statements):
        if isinstance(statement, Reserve | Declare):
            found[statement.owner if isinstance(statement, Reserve) else statement.tile] = time, time
        for tile in filter(found.__contains__, statement.reads + statement.writes):
            found[tile] = found[tile][0], time
    for start, loop in reversed(list(enumerate(statements))):
        if isinstance(loop, Loop):
            stop = start + sum(1 for _ in walk(loop.body))
            for owner, (born, dies) in found.items():
                if (start < born <= stop) != (start < dies <= stop):
                    found[owner] = min(born, start), max(dies, stop)
    return found


def peak_registers(record: Record, during: Hashable) -> int:
    """The most that a thread's tiles take at once, while `during` is in use. A result may take its operand's place."""
    statements = list(walk(record.body))
    lifetimes, words = lifetimes_in(statements), np.zeros(len(statements) + 1, int)
    for tile, form in record.formats.items():
        born, dies = lifetimes.get(tile, (0, 0))
        words[born + 1 : dies] += form.words
    start, stop = lifetimes[during]
    return int(words[start : stop + 1].max())
