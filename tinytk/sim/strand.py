"""A few warps that run steps in lockstep, with numpy across their lanes.

A value is an array whose last axis is the threads, or 1 where they agree. Each enclosing UPCAST loop adds an axis in
front.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, Ops, UOp

from ..adapter.tensor_maps import Fields
from ..errors import Location, SimulationError
from ..ir.program import Program, Step
from .memory import Accessor, Clocks, Fault, GlobalMemory, Pointer, SharedMemory
from .numbers import ARITHMETIC, NUMPY, Array

Ready: TypeAlias = Callable[[], bool]

MODELS: dict[str, Callable[..., Any]] = {}


def model(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `function(strand, *params, *operands)` for the instruction of its name. To block, it yields a test."""
    MODELS[function.__name__] = function
    return function


@dataclass
class Barrier:
    clock: Array
    arrived: int = 0
    done: bool = False


@dataclass
class RunningBlock:
    program: Program
    index: int
    lanes: int
    buffers: dict[UOp, GlobalMemory]
    maps: list[tuple[UOp, Fields]]  # each with its tensor
    cluster: list[RunningBlock] = field(default_factory=list)
    has_ended: bool = False
    barriers: dict[int, Barrier] = field(default_factory=dict)
    objects: dict[Any, Any] = field(default_factory=dict)  # opaque things in memory: mbarriers

    def __post_init__(self) -> None:
        size = self.program.grid.cluster
        self.clocks = Clocks(self.program.threads // self.lanes, self.index % size, size)
        self.shared = SharedMemory(self.program, self.clocks)

    def by(self, warps: Array | int) -> Accessor:
        return Accessor(self.index, np.asarray(warps), self.clocks)


class Strand:
    def __init__(self, block: RunningBlock, threads: range, constants: dict[UOp, Any]):
        self.block, self.threads = block, np.array(threads, np.int32)
        self.columns, self.warp_of = np.arange(len(threads)), self.threads // block.lanes
        self.where = Location("", 0)
        self.mask: Array | None = None
        self.registers: dict[UOp, Array] = {}
        self.busy: dict[
            UOp, tuple[int, bool]
        ] = {}  # registers lent to a background product: its group, and whether it writes them
        self.changed: set[UOp] = set()  # since the last fence
        self.commits: defaultdict[tuple[str, int], int] = defaultdict(int)
        self.at_exit: dict[int, Callable[..., None]] = {}
        self._constants, self._indices, self._values, self._axes = constants, dict[UOp, Array](), dict[UOp, Any](), 0

    def run(self) -> Iterator[Ready]:
        try:
            yield from self._run(self.block.program.steps)
            for check in self.at_exit.values():
                check()
        except Fault as fault:
            raise SimulationError(
                f"{fault}\n  in block {self.block.index} of {self.block.program.name}", self.where
            ) from None

    # ---- steps ----

    def _run(self, steps: list[Step]) -> Iterator[Ready]:
        for step in steps:
            u, self.where, self._values = step.uop, step.where, {}
            if u.op is Ops.BUFFER:
                self.registers[u] = np.full((u.max_numel(), len(self.threads)), -1).astype(NUMPY[u.dtype])
                if self.registers[u].dtype == np.float32:
                    self.registers[u][:] = np.nan
            elif u.op is Ops.IF:
                yield from self._run_where(self.value(u.src[0]), step.body)
            elif u.op is Ops.RANGE:
                yield from self._loop(u, step.body, step.going)
            elif u.op is Ops.BARRIER:
                yield from self.wait_at(0, self.block.program.threads)
            elif u.op is Ops.CUSTOM:
                if u.arg.name != "hint":
                    yield from self._instruction(u) or ()
            else:
                stores = [
                    [self.value(source) for source in store.src] for store in (u.src if u.op is Ops.GROUP else (u,))
                ]
                for target, *values in stores:
                    self.store(target, values)

    def _run_where(self, condition: Array, body: list[Step]) -> Iterator[Ready]:
        outer = self.mask
        if not condition.all():
            self.mask = condition if outer is None else outer & condition
        if self.mask is None or self.mask.any():
            yield from self._run(body)
        self.mask = outer

    def _loop(self, index: UOp, body: list[Step], going: UOp | None) -> Iterator[Ready]:
        count = self.value(index.src[0])
        if index.arg[-1] is AxisType.UPCAST:
            self._axes += 1
            self._constants[index] = np.arange(count[0], dtype=np.int32).reshape(-1, *[1] * self._axes)
            yield from self._run(body)
            self._axes -= 1
            return
        for turn in range(int(count[0] if count.size == 1 else self.active(count)[0].max())):
            self._indices[index] = np.array([turn], np.int32)
            goes_on = turn < count
            if going is not None:
                self._values = {}
                if not self.active(goes_on := goes_on & self.value(going))[0].any():
                    return
            yield from self._run_where(goes_on, body)

    def _instruction(self, u: UOp) -> Any:
        return MODELS[u.arg.name](self, *u.arg.params, *map(self.value, u.src))

    # ---- expressions ----

    def value(self, u: UOp) -> Any:
        if (found := self._constants.get(u)) is not None or (found := self._values.get(u)) is not None:
            return found
        op = u.op
        if op is Ops.RANGE:
            return self._indices[u]
        if op is Ops.SPECIAL and u.arg == "gidx0":
            return np.array([self.block.index], np.int32)
        if op in (Ops.BUFFER, Ops.PARAM):
            result: Any = u
        elif op is Ops.SPECIAL:
            result = self.threads
        elif op is Ops.CONST:
            result = np.array([u.val]).astype(NUMPY[u.dtype])
        elif op is Ops.CUSTOM:
            result = self._instruction(u)
        else:
            result = self._compute(u, *map(self.value, u.src))
        same_every_time = op in (Ops.BUFFER, Ops.PARAM, Ops.SPECIAL) or (
            op is not Ops.LOAD and all(s in self._constants for s in u.src)
        )
        (self._constants if same_every_time else self._values)[u] = result
        return result

    def _compute(self, u: UOp, *operands: Any) -> Any:
        if u.op is Ops.INDEX:
            return Pointer(*operands) if isinstance(operands[0], UOp) else operands[0][..., int(operands[1][0])]
        if u.op is Ops.LOAD:
            if operands[0].memory in self.registers:
                return self.read_registers(operands[0])
            loaded = self.load(operands[0], u.dtype.itemsize * u.arg).view(NUMPY[u.dtype])
            return loaded if u.arg > 1 else loaded[..., 0]
        if u.op is Ops.CAST:
            return operands[0].astype(NUMPY[u.dtype])
        if u.op is Ops.BITCAST:
            return operands[0].view(NUMPY[u.dtype])
        return ARITHMETIC[u.op](*operands)

    # ---- lanes ----

    def spread(self, *values: Array) -> tuple[Array, ...]:
        """The values at one full shape, followed by which of their elements are running."""
        return tuple(
            np.broadcast_arrays(
                *values, np.ones(len(self.threads), bool) if self.mask is None else self.mask, self.threads
            )[:-1]
        )

    def active(self, *values: Array) -> list[Array]:
        *spread, running = self.spread(*values)
        return [value[running] for value in spread]

    def uniform(self, value: Array) -> int:
        if value.size == 1:
            return int(value.item())
        (values,) = self.active(value)
        if (values != values[0]).any():
            raise Fault("threads that must agree on an operand do not")
        return int(values[0])

    @property
    def warps(self) -> Array:
        return self.warp_of[:: self.block.lanes] if self.mask is None else np.unique(self.active(self.warp_of)[0])

    def require_whole_warps(self, what: str) -> None:
        if self.mask is not None:
            running = self.spread()[0].reshape(-1, self.block.lanes)
            if (running.any(axis=1) != running.all(axis=1)).any():
                raise Fault(f"only part of a warp reaches {what}")

    # ---- memory ----

    def _check_free(self, pointer: Pointer, writing: bool) -> None:
        if pointer.memory in self.busy and (writing or self.busy[pointer.memory][1]):
            raise Fault(
                f"missing wait: registers are {'written' if writing else 'read'} while a product is still using them"
            )

    def read_registers(self, pointer: Pointer) -> Array:
        """Every lane indexes registers alike, so an offset's last axis is 1."""
        self._check_free(pointer, writing=False)
        return self.registers[pointer.memory].take(pointer.offset[..., 0], axis=0)

    def write_registers(self, pointer: Pointer, values: Array) -> None:
        self._check_free(pointer, writing=True)
        self.changed.add(pointer.memory)
        registers, rows = self.registers[pointer.memory], pointer.offset[..., 0]
        registers[rows] = values if self.mask is None else np.where(self.mask, values, registers[rows])

    def add_to_registers(self, pointer: Pointer, addend: Array) -> None:
        before = self.read_registers(pointer)
        self.write_registers(pointer, before + addend.astype(before.dtype))

    def shared_cells(self, memory: UOp, offsets: Array, width: int) -> Array:
        return self.block.shared.cells(self.block.shared.address(memory, offsets, width), width)

    def load(self, pointer: Pointer, width: int) -> Array:
        """`width` bytes for each lane, along a new last axis."""
        offsets, warps, running = self.spread(pointer.offset, self.warp_of)
        result = np.zeros((*running.shape, width), np.uint8)
        if pointer.memory.arg.addrspace is AddrSpace.GLOBAL:
            result[running] = self.block.buffers[pointer.memory].read(
                offsets[running], width, self.block.by(warps[running])
            )
            return result
        cells, warps = self.shared_cells(pointer.memory, offsets[running], width), warps[running]
        for warp in np.unique(warps):
            self.block.shared.read(cells[warps == warp], warp, self.where)
        result[running] = self.block.shared.get(cells)
        return result

    def store(self, pointer: Pointer, values: list[Array]) -> None:
        if pointer.memory in self.registers:
            return self.write_registers(pointer, values[0])
        offsets, warps, *values = self.active(pointer.offset, self.warp_of, *values)
        data = np.stack(values, axis=-1).view(np.uint8)
        if pointer.memory.arg.addrspace is AddrSpace.GLOBAL:
            return self.block.buffers[pointer.memory].write(offsets, data, self.block.by(warps))
        cells = self.shared_cells(pointer.memory, offsets, data.shape[1])
        for warp in np.unique(warps):
            self.block.shared.write(cells[warps == warp], warp, self.where)
        self.block.shared.put(cells, data)

    # ---- barriers ----

    def arrive_at(self, number: int, threads: int) -> Barrier:
        self.require_whole_warps("a barrier")
        block, warps = self.block, self.warps
        barrier = block.barriers.setdefault(number, Barrier(block.clocks.nothing()))
        block.clocks.release(warps, barrier.clock)
        barrier.arrived += len(warps) * block.lanes
        if barrier.arrived >= threads:
            barrier.done = True
            del block.barriers[number]
        return barrier

    def wait_at(self, number: int, threads: int) -> Iterator[Ready]:
        barrier = self.arrive_at(number, threads)
        yield lambda: barrier.done
        self.block.clocks.acquire(self.warps, barrier.clock)

    def engine(self, name: str, warp: int) -> tuple[int, int]:
        """The agent that does a warp's background work of one kind, and the time of the group now being filled."""
        return self.block.clocks.engine(name, warp), self.commits[name, warp] + 1

    def commit(self, name: str) -> None:
        for warp in self.warps:
            self.commits[name, warp] += 1

    def wait(self, name: str, newer: int) -> None:
        """For all of an engine's committed groups but the `newer` last."""
        for warp in self.warps:
            agent, filling = self.engine(name, warp)
            known = self.block.clocks.known[warp]
            known[agent] = max(known[agent], filling - 1 - newer)
