"""Simulated memory, and what is remembered about each access so that a bad one can be caught."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from tinygrad.uop.ops import UOp

from ..errors import Location
from ..ir.program import Program
from .numbers import Array

SHARED_BASE = 1024  # not 0, so that an offset mistaken for an address shows
_MOST_AGENTS = 256


class Fault(Exception):
    """Becomes a SimulationError at the statement that was running."""


class Pointer(NamedTuple):
    memory: UOp
    offset: Array


def check_bounds(name: str, offsets: Array, width: int, size: int) -> None:
    if offsets.size and (offsets.min() < 0 or offsets.max() + width > size):
        culprit = offsets.min() if offsets.min() < 0 else offsets.max()
        raise Fault(f"out of bounds: byte {culprit} of {name}, which has {size}")
    if np.any(offsets % width):
        raise Fault(f"misaligned: a {width}-byte access to {name}")


class Accessor(NamedTuple):
    block: int
    warps: Array  # one for each offset, or one for all
    clocks: Clocks


class GlobalMemory:
    """A buffer in the CPU device's own memory. For an output it remembers who last stored each byte, and when."""

    def __init__(self, name: str, address: int, size: int, written: bool, fresh: bool):
        self.name, self.bytes = name, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        self._fresh, self._last_store = (
            fresh,
            np.zeros((3, size), np.int32) if written else None,
        )  # block + 1, warp, time
        if fresh:
            self.bytes[:] = 0xFF  # NaN in every float type, so that an element never stored shows in the result

    def _bytes_at(self, offsets: Array, width: int, by: Accessor, reading: bool) -> Array:
        check_bounds(self.name, offsets, width, self.bytes.size)
        where = offsets[:, None] + np.arange(width)
        if self._last_store is None:
            return where
        block, warp, time = self._last_store[:, where]
        if reading and self._fresh and not block.all():
            raise Fault(f"unwritten memory: {self.name} is read where nothing was stored")
        if ((block != 0) & (block != by.block + 1)).any():
            raise Fault(
                f"race: two blocks use the same part of {self.name}, and one stores there. Only atomics may share"
            )
        if (time > by.clocks.known[by.warps.reshape(-1, 1), warp]).any():
            raise Fault(f"race: a warp uses a part of {self.name} that another stored, with no sync() between")
        return where

    def read(self, offsets: Array, width: int, by: Accessor) -> Array:
        return self.bytes[self._bytes_at(offsets, width, by, reading=True)]

    def write(self, offsets: Array, data: Array, by: Accessor) -> None:
        where, warps = self._bytes_at(offsets, data.shape[1], by, reading=False), by.warps.reshape(-1, 1)
        assert self._last_store is not None
        self.bytes[where] = data
        block, warp, time = self._last_store
        block[where], warp[where], time[where] = by.block + 1, warps, by.clocks.known[warps, warps]

    def combine(self, function: np.ufunc, offsets: Array, values: Array, by: Accessor) -> None:
        self.read(offsets, values.itemsize, by)
        function.at(self.bytes.view(values.dtype), offsets // values.itemsize, values)


class Clocks:
    """Vector clocks. An agent is a warp or a background engine; a warp knows how far each has certainly got."""

    def __init__(self, warps: int, member: int = 0, cluster: int = 1):
        self._member = member
        self.known = np.zeros((warps, cluster * _MOST_AGENTS), np.int32)  # its own block's first, and then the next's
        self.known[range(warps), range(warps)] = 1
        self.warps, self.names = warps, [f"warp {warp}" for warp in range(warps)]
        self._engines: dict[Hashable, int] = {}

    def engine(self, name: str, key: Hashable) -> int:
        if (name, key) not in self._engines:
            self._engines[name, key] = len(self.names)
            self.names.append(name)
        return self._engines[name, key]

    def nothing(self) -> Array:
        return np.zeros_like(self.known[0])

    def translated(self, clock: Array, origin: Clocks) -> Array:
        """Another block's clock, with the agents numbered as this one does."""
        return np.roll(clock, (origin._member - self._member) * _MOST_AGENTS)

    def release(self, warps: Array, into: Array) -> None:
        np.maximum(into, self.known[warps].max(axis=0), out=into)
        self.known[warps, warps] += 1

    def acquire(self, warps: Array, clock: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clock)


class SharedMemory:
    """Background work takes effect here at once, but counts as done only for a warp that has waited for it."""

    def __init__(self, program: Program, clocks: Clocks):
        self._program, self._clocks = program, clocks
        self._cell = min(program.shared_itemsize, 2)  # the bytes that are tracked as one
        cells = -(-(SHARED_BASE + program.shared_bytes) // self._cell)
        self._tiles = [
            (SHARED_BASE + offset, SHARED_BASE + offset + memory.max_numel())
            for memory, offset in program.shared.items()
        ]
        self._cells = np.zeros(cells, f"u{self._cell}")
        self._writer, self._written_at = np.full(cells, -1, np.int16), np.zeros(cells, np.int32)
        self._unfenced = np.zeros(cells, np.int8)  # 1 + the warp that must fence, or 0
        self._unfenced_readers = np.zeros(cells, np.uint32)  # a bit for each warp that has read since its last fence
        self._read_at: dict[int, Array] = {}
        self._lines: dict[Location, int] = {}
        self._write_line, self._read_line = np.zeros(cells, np.int16), np.zeros(cells, np.int16)

    def address(self, memory: UOp, offsets: Array, width: int) -> Array:
        check_bounds("a shared tile", offsets, width, memory.max_numel())
        return offsets + (SHARED_BASE + self._program.shared[memory])

    def cells(self, addresses: Array, width: int) -> Array:
        """Those of each access, along a new last axis."""
        return addresses[..., None] // self._cell + np.arange(width // self._cell)

    def get(self, cells: Array) -> Array:
        """As bytes, like `put`."""
        return self._cells[cells].view(np.uint8)

    def put(self, cells: Array, data: Array | None) -> None:
        self._cells[cells] = 0 if data is None else data.view(self._cells.dtype)

    def check_one_tile(self, addresses: Array) -> None:
        first, last = addresses.min(), addresses.max()
        if not any(start <= first and last < stop for start, stop in self._tiles):
            raise Fault("out of bounds: an operand runs past the end of its shared tile")

    def read(
        self, cells: Array, warp: int, where: Location, engine: tuple[int, int] | None = None, needs_fence: bool = False
    ) -> None:
        """`engine` is the agent that reads on the warp's behalf, and the time at which it will be done."""
        if (self._writer[cells] < 0).any():
            raise Fault("unwritten memory: shared memory is read where nothing was stored")
        self._check_after_writes(cells, warp, self._clocks.known[warp], "reads")
        if needs_fence and self._unfenced[cells].any():
            raise Fault(
                "missing wait: a background instruction reads ordinary stores that no proxy fence has published"
            )
        if engine is None:
            self._unfenced_readers[cells] |= np.uint32(1 << int(warp))
        agent, time = engine or (warp, self._clocks.known[warp, warp])
        if agent not in self._read_at:
            self._read_at[agent] = np.zeros(len(self._cells), np.int32)
        self._read_at[agent][cells], self._read_line[cells] = time, self._line(where)

    def write(
        self,
        cells: Array,
        warp: int,
        where: Location,
        engine: tuple[int, int] | None = None,
        ordinary: bool = True,
        known: Array | None = None,
    ) -> None:
        """An `ordinary` write goes by the warps' own path. A proxy fence must stand between that and the engines'.

        A warp of another block gives what is `known` to it.
        """
        known = self._clocks.known[warp] if known is None else known
        self._check_after_writes(cells, warp, known, "writes")
        for agent, read_at in self._read_at.items():
            if (late := read_at[cells] > known[agent]).any():
                raise self._unordered(warp, "writes", agent, "read", self._read_line[cells][late][0])
        if not ordinary and self._unfenced_readers[cells].any():
            line = list(self._lines)[self._read_line[cells][self._unfenced_readers[cells] != 0][0]]
            raise Fault(
                f"missing wait: a background load overwrites what was read at {line}, with no proxy fence since"
            )
        self._writer[cells], self._written_at[cells] = engine or (warp, self._clocks.known[warp, warp])
        self._unfenced[cells], self._write_line[cells] = warp + 1 if ordinary else 0, self._line(where)

    def fence(self, warp: int) -> None:
        self._unfenced[self._unfenced == warp + 1] = 0
        self._unfenced_readers &= ~np.uint32(1 << int(warp))

    def _check_after_writes(self, cells: Array, warp: int, known: Array, verb: str) -> None:
        writers = self._writer[cells]
        if (late := self._written_at[cells] > known[writers]).any():
            raise self._unordered(warp, verb, writers[late][0], "wrote", self._write_line[cells][late][0])

    def _unordered(self, warp: int, verb: str, other: int, other_verb: str, line: int) -> Fault:
        kind = "race" if other < self._clocks.warps else "missing wait"
        return Fault(
            f"{kind}: warp {warp} {verb} shared memory without waiting for {self._clocks.names[other]}, "
            f"which {other_verb} it at {list(self._lines)[line]}"
        )

    def _line(self, where: Location) -> int:
        return self._lines.setdefault(where, len(self._lines))
