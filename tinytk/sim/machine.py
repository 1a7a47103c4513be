"""Runs a traced kernel on the CPU, cluster by cluster, and stops at the first fault."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tinygrad.uop.ops import UOp

from ..adapter.programs import host_memory
from ..errors import SimulationError
from ..ir.program import Program
from ..ir.target import Target
from . import amd, hopper, nvidia, printing  # noqa: F401  (they register their instructions)
from .memory import GlobalMemory
from .numbers import NUMPY
from .strand import Ready, RunningBlock, Strand

_STRAND_WARPS = 4


class Simulation:
    """Called as tinygrad calls a loaded program. `initialised` has an entry for each parameter."""

    def __init__(self, program: Program, target: Target, initialised: Sequence[bool]):
        self._program, self._lanes, self._initialised = program, target.lanes, initialised

    def __call__(
        self, *buffers: Any, global_size: Sequence[int], vals: Sequence[int] = (), wait: bool = False, **_: Any
    ) -> float | None:
        started, program = time.perf_counter(), self._program
        memory = {
            param: GlobalMemory(param.tag, *host_memory(buffer), param in program.written, not given)
            for param, buffer, given in zip(program.params, buffers, self._initialised, strict=True)
        }
        if unaligned := [each.name for each in memory.values() if each.bytes.ctypes.data % 16]:
            raise SimulationError(f"misaligned: {unaligned[0]} of {program.name} is not at a multiple of 16 bytes")
        numbers = {u: np.array([value], NUMPY[u.dtype]) for u, value in zip(program.numbers, vals, strict=True)}
        maps = [(program.params[x.buffer], x.fields(tuple(vals[i] for i in x.numbers))) for x in program.maps]
        constants: defaultdict[range, dict[UOp, Any]] = defaultdict(numbers.copy)
        with np.errstate(all="ignore"):
            for indices in np.arange(global_size[0]).reshape(-1, program.grid.cluster).tolist():
                cluster = [RunningBlock(program, index, self._lanes, memory, maps) for index in indices]
                for block in cluster:
                    block.cluster = cluster
                _take_turns([Strand(block, each, constants[each]) for block in cluster for each in self._strands()])
        return time.perf_counter() - started if wait else None

    def _strands(self) -> Iterator[range]:
        size, program = _STRAND_WARPS * self._lanes, self._program
        for first, last in ((0, program.computing_threads), (program.computing_threads, program.threads)):
            yield from (range(start, min(start + size, last)) for start in range(first, last, size))


def _take_turns(strands: list[Strand]) -> None:
    """Each strand runs as far ahead of the others as its waits allow."""
    running: dict[Strand, tuple[Iterator[Ready], Ready]] = {strand: (strand.run(), lambda: True) for strand in strands}
    while running:
        strand = next((strand for strand, (_, ready) in running.items() if ready()), None)
        if strand is None:
            first, *others = running
            stuck = "".join(f"\n  warps {other.warps.tolist()} wait at {other.where}" for other in others)
            raise SimulationError(
                f"deadlock in block {first.block.index} of {first.block.program.name}{stuck}"
                f"\n  warps {first.warps.tolist()} wait",
                first.where,
            )
        steps = running[strand][0]
        if (blocked := next((ready for ready in steps if not ready()), None)) is None:
            del running[strand]
            strand.block.has_ended = all(other.block is not strand.block for other in running)
        else:
            running[strand] = steps, blocked
