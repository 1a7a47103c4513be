"""Takes a kernel from its function to the launch that tinygrad schedules."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tinygrad import Context, UOp
from tinygrad.helpers import DEBUG, to_tuple
from tinygrad.uop.ops import sint

from ..adapter import launches, memory, programs, pruning, running  # noqa: F401  (they patch tinygrad for our launches)
from ..errors import DoesNotFit, KernelError, Location
from ..ir.grid import Grid
from ..ir.program import Program
from ..ir.record import Record
from ..language import tracing
from ..language.block import Block
from ..language.recorder import Choices
from ..sim.machine import Simulation
from ..targets import pipeline
from ..targets.choose import family_of
from . import revisions
from .groups import Leaf, put_together
from .parameters import Parameters, identifier
from .printed import Printed, remembered
from .specialisation import Specialisation
from .views import Devices

Value = TypeVar("Value")


def after_each_pass(kernel: Specialisation) -> dict[str, Record]:
    """The function runs once for each candidate of its `choose` that is tried."""
    choices = Choices()
    while True:
        try:
            with Context(SPEC=0):  # tinygrad's checks are for its own graphs
                return pipeline.run_passes(_record(kernel, choices))
        except DoesNotFit:
            if not choices.advance():
                raise


@functools.lru_cache(maxsize=64)
def trace(kernel: Specialisation) -> Program:
    record = after_each_pass(kernel)["roles"]
    with Context(SPEC=0):
        return pipeline.lower(record)


def render(kernel: Specialisation) -> str:
    return pipeline.source(trace(kernel), kernel.target)


def usage(kernel: Specialisation) -> tuple[int | None, int | None]:
    return family_of(kernel.target).compiler.usage(render(kernel), kernel.target)


@dataclass(frozen=True)
class Blocks:
    """Counts a launch's blocks from its numbers."""

    grid: Grid
    slots: tuple[int, ...]  # of those numbers among all of the call's

    @property
    def fixed(self) -> int | None:
        return self.grid.launched({}) if self.grid.jobs is None else None

    @property
    def fewest(self) -> int:
        return self.grid.cluster

    def __call__(self, numbers: Sequence[int]) -> int:
        return self.grid.launched(dict(zip(self.slots, numbers, strict=True)))


class Built(NamedTuple):
    binary: programs.Binary
    blocks: Blocks

    def used(self, numbers: Sequence[Value]) -> list[Value]:
        return [numbers[slot] for slot in self.blocks.slots]


_built: dict[tuple[Specialisation, Devices], Built] = {}


def is_built(kernel: Specialisation, device: Devices) -> bool:
    return (kernel, device) in _built


def build(kernel: Specialisation, device: Devices) -> Built:
    if (built := _built.get((kernel, device))) is None:
        built = _built[kernel, device] = _build(kernel, device)
    return built


def _build(kernel: Specialisation, device: Devices) -> Built:
    target, compiler, devices = kernel.target, family_of(kernel.target).compiler, to_tuple(device)
    printed = _printed(kernel) if target.simulated else remembered(kernel, functools.partial(_printed, kernel))
    if DEBUG >= 4:
        print(printed.source)
    if target.simulated:  # it also depends on what the source does not show, such as the author's paths
        code = hashlib.sha256(repr(kernel).encode()).digest()
    else:
        code = compiler.binary(printed.source, printed.shared_bytes, target, devices[0])
    initialised = tuple(argument.initialised for argument in kernel.tensors)
    kinds = tuple(number.dtype for number in printed.numbers)
    binary = programs.Binary(
        printed.name,
        printed.source,
        code,
        printed.threads,
        initialised,
        printed.written,
        kinds,
        printed.is_early,
        printed.maps,
    )
    for each in devices:
        if target.simulated:  # as a loaded program, a simulation is lazy and JIT-able, and its errors reach the caller
            programs.use_loaded(binary, each, Simulation(trace(kernel), target, initialised))
        elif (loaded := compiler.load(binary, printed.shared_bytes, target, each)) is not None:
            programs.use_loaded(binary, each, loaded)
    slots = tuple(number.arg.slot for number in printed.numbers)
    return Built(binary, Blocks(printed.grid, slots))


def launch(
    kernel: Specialisation,
    device: Devices,
    buffers: Sequence[UOp],
    numbers: Sequence[sint],
    bytes_moved: int,
    grad_fxn: Callable[..., Any] | None = None,
    operations: int = 0,
) -> UOp:
    """The CALL, after which the buffers have been written."""
    built = build(kernel, device)
    used = built.used(numbers)
    return launches.launch(built.binary, buffers, used, built.blocks, bytes_moved, grad_fxn, operations)


def _record(kernel: Specialisation, choices: Choices) -> Record:
    given = Parameters(kernel)

    def run(ker: Block) -> None:
        arguments = [put_together(each, given.by_path) for each in kernel.structures or map(Leaf, given.by_path)]
        returned: object = kernel.function(ker, *arguments, **kernel.keywords)  # type: ignore[func-returns-value]
        if returned is not None:
            code = kernel.function.__code__
            where = Location(code.co_filename, code.co_firstlineno)
            raise KernelError("a kernel returns nothing: it stores into its outputs", where)

    name = f"tk_{identifier(kernel.function.__name__).strip('_')}"
    start = Record(name, kernel.target, tuple(given.tensors), tuple(given.numbers.values()))
    with revisions.ignoring_own_changes(kernel.function, kernel.options):
        return tracing.trace(run, start, choices, pipeline.find_layout)


def _printed(kernel: Specialisation) -> Printed:
    program = trace(kernel)
    written = tuple(param in program.written for param in program.params)
    needs = program.shared_bytes, program.maps, program.is_early
    return Printed(program.name, render(kernel), program.grid, program.threads, written, program.numbers, *needs)
