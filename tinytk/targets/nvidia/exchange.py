"""A cluster's all-to-all, through distributed shared memory.

Each block has an inbox, with room for a share from every block. A thread stores its registers there, and the same
thread of the receiver loads them. One mbarrier counts the bytes that arrive, and another says that all were read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.helpers import round_up

from ...ir import uops
from ...ir.layout import Format
from ...ir.planned import Reserve
from ...ir.record import Record
from ...ir.scalar import Int, Scalar, scalar, uop
from ...ir.shared import Allocation
from ...ir.statements import Exchange
from ...ir.tiles import Registers
from ...ir.variables import member_index
from ...lowering.emitter import Held
from . import ptx
from .hopper_emitter import HopperEmitter
from .lowering import reserve_mbarriers

_WIDEST = 4  # words of one access


class _Room(NamedTuple):
    """A tile's part of a share. Of the threads that hold the same elements, only the first sends them."""

    form: Format
    start: int  # in bytes

    @property
    def width(self) -> int:
        return math.gcd(self.form.words, _WIDEST)

    @property
    def senders(self) -> int:
        return math.prod(size for size, _ in self._thread_digits)

    @property
    def bytes(self) -> int:
        return 4 * self.form.words * self.senders

    def sends(self, thread: Scalar) -> Scalar:
        return sum((thread // stride % size * stride for size, stride in self._thread_digits), scalar(0)) == thread

    def offset(self, thread: Scalar, word: int) -> Scalar:
        sender = scalar(0)
        for size, stride in self._thread_digits:
            sender = sender * size + thread // stride % size
        return self.start + 4 * (word * self.senders + sender * self.width)

    @property
    def _thread_digits(self) -> list[tuple[int, int]]:
        """From the slowest, so that neighbouring threads use neighbouring banks."""
        digits = (*self.form.layout.rows.digits, *self.form.layout.cols.digits)
        return sorted(((size, stride) for size, stride in digits if stride), key=lambda digit: -digit[1])


def reservations(record: Record, statement: Exchange) -> Iterator[Reserve]:
    yield Reserve((statement, "inbox"), Allocation(record.cluster * _rooms(record, statement)[1], 16))
    yield reserve_mbarriers((statement, "full"), 1)
    yield reserve_mbarriers((statement, "free"), 1)


def exchange(code: HopperEmitter, statement: Exchange) -> None:
    record, blocks = code.record, code.record.cluster
    rooms, share_bytes = _rooms(record, statement)
    inbox, lap = record.allocations[statement, "inbox"].memory, code.counter("exchanges", statement, 2)
    full, free = code.mbarrier((statement, "full"), 0), code.mbarrier((statement, "free"), 0)
    code.initialise_mbarriers((statement, "full"), 1)
    code.initialise_mbarriers((statement, "free"), blocks * record.warps)

    def runs(room: _Room, tile: Held, sender: Int) -> Iterator[tuple[UOp, list[UOp]]]:
        """Each access's place in the inbox, and its registers."""
        for first in range(0, room.form.words, room.width):
            place = uops.pointer(inbox, uop(room.offset(code.thread, first) + sender * share_bytes))
            yield place, [uops.pointer(tile.buffer, uop(first + i)) for i in range(room.width)]

    code.add(ptx.MBARRIER_TRY_WAIT(free, uop(1 - lap.value)))
    with code.only_if(code.warp == 0):
        code.add(ptx.MBARRIER_EXPECT(full, uop(blocks * sum(room.bytes for room in rooms))))
    for receiver, room, tile in _by_block(code, statement.tiles, rooms):
        with code.only_if(scalar(room.senders == code.computing_threads) | room.sends(code.thread)):
            for place, cells in runs(room, tile, member_index(blocks)):
                words = (uops.bitcast(uops.load(cell, tile.buffer.dtype)[0], dtypes.uint32) for cell in cells)
                code.add(ptx.remote_store(room.width)(place, full, uop(receiver), *words))

    code.add(ptx.MBARRIER_TRY_WAIT(full, uop(lap.value)))
    for sender, room, tile in _by_block(code, statement.results, rooms):
        for place, cells in runs(room, tile, sender):
            words_there = uops.load(place, tile.buffer.dtype, room.width)
            code.add(uops.together([uops.store(cell, [word]) for cell, word in zip(cells, words_there, strict=True)]))
    code.arrive_in_every_block(free)
    lap.advance()


def _rooms(record: Record, statement: Exchange) -> tuple[list[_Room], int]:
    """Those of one share, and its size."""
    rooms, end = [], 0
    for tile in statement.results[: len(statement.results) // record.cluster]:
        rooms.append(_Room(record.formats[tile], end))
        end += round_up(rooms[-1].bytes, 16)
    return rooms, end


def _by_block(
    code: HopperEmitter, tiles: Sequence[Registers], rooms: Sequence[_Room]
) -> Iterator[tuple[int, _Room, Held]]:
    return ((i // len(rooms), rooms[i % len(rooms)], code.tiles[tile]) for i, tile in enumerate(tiles))
