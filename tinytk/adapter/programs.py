"""Hands tinygrad finished programs, which it schedules, captures and launches as it does its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import Context, Device, UOp, dtypes
from tinygrad.device import Buffer
from tinygrad.engine.realize import get_runtime, runtime_cache
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int
    threads: int
    reads: Sequence[bool]  # for each parameter
    writes: Sequence[bool]
    bytes_moved: int


def finished_program(launch: Launch, source: str, binary: bytes) -> UOp:
    slots = tuple(range(len(launch.writes)))
    info = ProgramInfo(
        launch.name,
        (launch.blocks, 1, 1),
        (launch.threads, 1, 1),
        globals=slots,
        # Without these, a captured graph would run the kernel out of order.
        outs=tuple(slot for slot in slots if launch.writes[slot]),
        ins=tuple(slot for slot in slots if launch.reads[slot]),
    )
    # It holds no PARAMs, which @function would count as its own.
    sink = UOp.sink(arg=KernelInfo(launch.name, estimates=Estimates(lds=launch.bytes_moved, mem=launch.bytes_moved)))
    parts = sink, UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=source), UOp(Ops.BINARY, arg=binary)
    return UOp(Ops.PROGRAM, src=parts, arg=info)


def binary_of(program: UOp) -> bytes:
    binary: bytes = program.src[-1].arg
    return binary


def use_loaded(program: UOp, device: str, loaded: object) -> None:
    """tinygrad will call `loaded` to launch the program, rather than load its binary."""
    runtime_cache[program.key, device] = loaded


class LoadedOnUse:
    """Stands for tinygrad's CUDAProgram, so that nothing waits for the compiler until the kernel runs."""

    def __init__(self, program: UOp, cubin: Callable[[], bytes], dynamic_shared_bytes: int, device: str):
        self._program, self._cubin, self._dynamic_bytes, self._device = program, cubin, dynamic_shared_bytes, device

    @functools.cached_property
    def _loaded(self) -> Any:
        from tinygrad.runtime.ops_cuda import CUDAProgram

        elf = replace(self._program.to_elf(), lib=self._cubin())
        with Context(ALLOW_DEVICE_USAGE=1, DEBUG=0):
            return CUDAProgram(Device[self._device], elf, smem=self._dynamic_bytes)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaded, name)

    def __call__(self, *buffers: Any, **launch: Any) -> Any:
        return self._loaded(*buffers, **launch)


def host_address(buffer: Any) -> int:
    """Of a buffer that the CPU device passes to a loaded program."""
    return int(buffer.va_addr)


class Scratch:
    """Device memory that no Tensor knows of."""

    def __init__(self, contents: bytes, device: str):
        self.buffer = Buffer(device, max(len(contents), 16), dtypes.uint8, initial_value=contents.ljust(16, b"\0"))


def timed_run(program: UOp, arguments: Sequence[Scratch], device: str) -> float:
    """In seconds."""
    buffers = (argument.buffer._buf for argument in arguments)
    sizes = {"global_size": program.arg.global_size, "local_size": program.arg.local_size}
    return float(get_runtime(device, program)(*buffers, **sizes, wait=True))
