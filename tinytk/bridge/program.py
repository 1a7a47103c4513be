"""Traces a kernel function, and wraps the result as the finished PROGRAM that tinygrad schedules."""
from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import runtime_cache
from tinygrad.helpers import DEBUG, to_tuple
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo, UOp

from .. import ir
from ..errors import KernelError, Location
from ..language.global_memory import Global, Window
from ..language.scalar import Scalar, assume
from ..sim.machine import Simulation
from ..targets.base import Plan, Replan, Target
from ..trace import Program, active_backend
from .groups import Leaf, Structure, put_together
from .options import Options, thawed
from .printed import Printed, remembered
from .views import Devices, Strided


@dataclass(frozen=True)
class Argument:
    name: str
    view: Strided
    written: bool = False
    initialised: bool = True
    lengths: tuple[int | None, ...] = ()  # for each symbolic axis, which of the kernel's run-time sizes is its length


@dataclass(frozen=True)
class Specialisation:
    """Everything that a compiled kernel depends on. An argument is None where the caller passed None."""
    function: Callable[..., None]
    arguments: tuple[Argument | None, ...]
    options: Options
    target: Target
    sizes: int = 0  # one-element tensors, passed after the arguments
    structures: tuple[Structure, ...] = ()  # of the positional arguments, unless each is one tensor

    @property
    def tensors(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument is not None]

    @property
    def keywords(self) -> dict[str, Any]:
        return thawed(self.options)


@functools.lru_cache(maxsize=64)
def trace(kernel: Specialisation) -> Program:
    plan = Plan()
    while True:
        try:
            return _trace(kernel, plan)
        except Replan as replan:
            plan = replan.plan


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}", name.replace(".", "__"))


def _window(argument: Argument, memory: UOp, lengths: list[Scalar]) -> Global:
    view, axes = argument.view, []
    for size, stride, length in itertools.zip_longest(view.shape, view.strides, argument.lengths):
        axis = Window.whole(size, stride)
        axes.append(axis if length is None else replace(axis, high=assume(lengths[length], 0, size)))
    return Global(memory, view.dtype, view.offset, tuple(axes))


def _trace(kernel: Specialisation, plan: Plan) -> Program:
    params = {argument: ir.buffer(_identifier(argument.name), max(argument.view.size, 1) * argument.view.dtype.itemsize, dtypes.uint8, slot,
                                  AddrSpace.GLOBAL) for slot, argument in enumerate(kernel.tensors)}
    backend = kernel.target._backend(kernel.target, plan, frozenset(memory for argument, memory in params.items() if argument.written))
    sizes = [ir.buffer(f"tinytk_size{i}", 4, dtypes.uint8, len(params) + i, AddrSpace.GLOBAL) for i in range(kernel.sizes)]
    token = active_backend.set(backend)
    try:
        lengths = [Global(memory, dtypes.int32, 0, ()).item() for memory in sizes]
        named = {argument.name: _window(argument, params[argument], lengths) for argument in kernel.tensors}
        windows = [put_together(each, named) for each in kernel.structures or map(Leaf, named)]
        if kernel.function(backend.block, *windows, **kernel.keywords) is not None:  # type: ignore[func-returns-value]
            code = kernel.function.__code__
            raise KernelError("a kernel returns nothing: it stores into its outputs", Location(code.co_filename, code.co_firstlineno))
        return backend.finish(f"tk_{_identifier(kernel.function.__name__).strip('_')}", (*params.values(), *sizes))
    finally:
        active_backend.reset(token)


def render(kernel: Specialisation) -> str:
    return kernel.target._backend.renderer(trace(kernel), kernel.target).source()


def usage(kernel: Specialisation) -> tuple[int | None, int | None]:
    return kernel.target._backend.usage(render(kernel), kernel.target)


def _printed(kernel: Specialisation) -> Printed:
    program = trace(kernel)
    return Printed(program.name, render(kernel), program.blocks, program.threads, tuple(param in program.written for param in program.params),
                   program.shared_bytes, program.scratch_bytes)


@functools.cache
def build(kernel: Specialisation, device: Devices) -> tuple[UOp, int]:
    """The PROGRAM, and the bytes of scratch memory that it wants as one more argument."""
    target, devices = kernel.target, to_tuple(device)
    printed = _printed(kernel) if target.simulated else remembered(kernel, functools.partial(_printed, kernel))
    if DEBUG >= 4:
        print(printed.source)
    # The simulator also depends on what the source does not show: the buffers' sizes, and the author's full paths.
    binary = hashlib.sha256(repr(kernel).encode()).digest() if target.simulated else target._backend.binary(printed.source, target, devices[0])
    slots = tuple(range(len(printed.written)))
    fresh = [slot for slot, argument in enumerate(kernel.tensors) if not argument.initialised] + [*slots[len(kernel.tensors) + kernel.sizes:]]
    # Without outs and ins, a captured graph would run the kernel out of order.
    info = ProgramInfo(printed.name, (printed.blocks, 1, 1), (printed.threads, 1, 1), globals=slots,
                       outs=tuple(slot for slot in slots if printed.written[slot]), ins=tuple(slot for slot in slots if slot not in fresh))
    moved = sum(argument.view.size * argument.view.dtype.itemsize for argument in kernel.tensors)
    # It holds no PARAMs, which @function would count as its own.
    sink = UOp.sink(arg=KernelInfo(printed.name, estimates=Estimates(lds=moved, mem=moved)))
    built = UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=printed.source), UOp(Ops.BINARY, arg=binary)), arg=info)
    for each in devices:
        # As the device's loaded program, a simulation is lazy and JIT-able, and its exceptions reach the caller.
        loaded = Simulation(trace(kernel), target, fresh) if target.simulated else target._backend.load(built, printed.shared_bytes, target, each)
        if loaded is not None:
            runtime_cache[built.key, each] = loaded
    return built, printed.scratch_bytes
