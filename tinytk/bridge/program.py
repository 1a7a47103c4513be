"""Takes a kernel from its function to the finished PROGRAM that tinygrad schedules."""

from __future__ import annotations

import functools
import hashlib
import re

from tinygrad import Context, UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import DEBUG, to_tuple

from ..adapter import programs
from ..errors import DoesNotFit, KernelError, Location
from ..ir import uops
from ..ir.program import Program
from ..ir.record import Record
from ..ir.tensors import Parameter
from ..language import tracing
from ..language.block import Block
from ..language.global_memory import whole_tensor
from ..language.recorder import Choices
from ..sim.machine import Simulation
from ..targets import pipeline
from ..targets.choose import family_of
from . import revisions
from .groups import Leaf, put_together
from .printed import Printed, remembered
from .specialisation import Specialisation
from .views import Devices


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


@functools.cache
def build(kernel: Specialisation, device: Devices) -> tuple[UOp, int]:
    """The PROGRAM, and the bytes of scratch memory that it wants as one more argument."""
    target, compiler, devices = kernel.target, family_of(kernel.target).compiler, to_tuple(device)
    printed = _printed(kernel) if target.simulated else remembered(kernel, functools.partial(_printed, kernel))
    if DEBUG >= 4:
        print(printed.source)
    if target.simulated:  # it also depends on what the source does not show: the buffers' sizes, and the author's paths
        binary = hashlib.sha256(repr(kernel).encode()).digest()
    else:
        binary = compiler.binary(printed.source, target, devices[0])
    initialised = [argument.initialised for argument in kernel.tensors] + [True] * kernel.sizes
    initialised += [False] * bool(printed.scratch_bytes)
    moved = sum(argument.bytes for argument in kernel.tensors)
    launch = programs.Launch(printed.name, printed.blocks, printed.threads, initialised, printed.written, moved)
    built = programs.finished_program(launch, printed.source, binary)
    for each in devices:
        if target.simulated:  # as a loaded program, a simulation is lazy and JIT-able, and its errors reach the caller
            programs.use_loaded(built, each, Simulation(trace(kernel), target, initialised))
        elif (loaded := compiler.load(built, printed.shared_bytes, target, each)) is not None:
            programs.use_loaded(built, each, loaded)
    return built, printed.scratch_bytes


def _record(kernel: Specialisation, choices: Choices) -> Record:
    tensors = [_parameter(x.name, x.view.dtype, x.view.size, x.view.offset, x.written) for x in kernel.tensors]
    sizes = [_parameter(f"tinytk_size{i}", dtypes.int32, 1) for i in range(kernel.sizes)]

    def run(ker: Block) -> None:
        lengths = [whole_tensor(size).item() for size in sizes]
        windows = {}
        for argument, tensor in zip(kernel.tensors, tensors, strict=True):
            symbolic = [None if index is None else lengths[index] for index in argument.lengths]
            windows[argument.name] = whole_tensor(tensor, argument.view.shape, argument.view.strides, symbolic)
        arguments = [put_together(each, windows) for each in kernel.structures or map(Leaf, windows)]
        returned: object = kernel.function(ker, *arguments, **kernel.keywords)  # type: ignore[func-returns-value]
        if returned is not None:
            code = kernel.function.__code__
            where = Location(code.co_filename, code.co_firstlineno)
            raise KernelError("a kernel returns nothing: it stores into its outputs", where)

    name = f"tk_{_identifier(kernel.function.__name__).strip('_')}"
    with revisions.ignoring_own_changes(kernel.function, kernel.options):
        return tracing.trace(run, Record(name, kernel.target, (*tensors, *sizes)), choices, pipeline.find_layout)


def _parameter(name: str, dtype: DType, size: int, offset: int = 0, written: bool = False) -> Parameter:
    memory = uops.buffer(_identifier(name), max(size, 1) * dtype.itemsize, dtypes.uint8, AddrSpace.GLOBAL)
    return Parameter(name, memory, dtype, offset, written)


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}", name.replace(".", "__"))


def _printed(kernel: Specialisation) -> Printed:
    program = trace(kernel)
    written = tuple(param in program.written for param in program.params)
    sizes = program.shared_bytes, program.scratch_bytes
    return Printed(program.name, render(kernel), program.blocks, program.threads, written, *sizes)
