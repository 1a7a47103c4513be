"""Compiled kernels, and how tinygrad's devices load them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tinygrad import Context, Device, UOp, dtypes
from tinygrad.device import Buffer, TinyELF
from tinygrad.dtype import DType
from tinygrad.helpers import Target, to_function_name
from tinygrad.uop.ops import Ops

from . import tensor_maps

_loaded: dict[tuple[bytes, str], Any] = {}


@dataclass(frozen=True)
class Binary:
    """One compiled kernel, which all its launches share."""

    name: str
    source: str
    code: bytes
    threads: int
    reads: tuple[bool, ...]  # for each buffer
    writes: tuple[bool, ...]
    numbers: tuple[DType, ...]  # the arguments that follow the buffers
    is_early: bool = False  # it waits by itself for the kernel before it
    maps: tuple[tensor_maps.Described, ...] = ()  # which follow the numbers

    @functools.cached_property
    def parts(self) -> tuple[UOp, UOp, UOp]:
        """The last sources of a finished PROGRAM."""
        return UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=self.source), UOp(Ops.BINARY, arg=self.code)

    @functools.cached_property
    def key(self) -> bytes:
        """Kernels with the same code may differ in their tensor maps."""
        return hashlib.sha256(b"".join([self.parts[-1].key, *(each.key for each in self.maps)])).digest()

    def as_elf(self, compiled: bytes | None = None) -> TinyELF:
        code = compiled or self.code
        kinds = [dtypes.uint8] * len(self.writes) + list(self.numbers)
        signature = tuple((None, slot, dtype, ()) for slot, dtype in enumerate(kinds))
        if self.maps:
            signature = tensor_maps.with_maps(signature, self.maps, code)
        return TinyELF(code, to_function_name(self.name), Target(), signature, self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, tuple(getattr(self, each.name) for each in fields(self))


def use_loaded(binary: Binary, device: str, program: object) -> None:
    """tinygrad will call `program` to launch the kernel, rather than load its binary."""
    _loaded[binary.key, device] = program


def loaded(binary: Binary, device: str) -> Any:
    if (binary.key, device) not in _loaded:
        program = Device[device].runtime(binary.as_elf())
        takes_array = device.startswith("CPU") and binary.numbers
        use_loaded(binary, device, functools.partial(_with_numbers_in_memory, program) if takes_array else program)
    return _loaded[binary.key, device]


def _with_numbers_in_memory(program: Any, *buffers: Any, vals: Sequence[int], **launch: Any) -> Any:
    numbers = (ctypes.c_int64 * len(vals))(*vals)
    return program(*buffers, vals=(ctypes.addressof(numbers),), **launch)


class LoadedOnUse:
    """Stands for tinygrad's CUDAProgram, so that nothing waits for the compiler until the kernel runs."""

    def __init__(self, binary: Binary, cubin: Callable[[], bytes], dynamic_shared_bytes: int, device: str):
        self._binary, self._cubin, self._dynamic_bytes, self._device = binary, cubin, dynamic_shared_bytes, device
        if binary.maps:  # now, since a graph looks up the function that packs arguments before it asks for them
            tensor_maps.patch_launches()

    @functools.cached_property
    def _loaded(self) -> Any:
        from tinygrad.runtime.ops_cuda import CUDAProgram

        elf = self._binary.as_elf(self._cubin())
        with Context(ALLOW_DEVICE_USAGE=1, DEBUG=0):
            return CUDAProgram(Device[self._device], elf, smem=self._dynamic_bytes)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaded, name)

    def __call__(self, *buffers: Any, **launch: Any) -> Any:
        return self._loaded(*buffers, **launch)


def host_memory(buffer: Any) -> tuple[int, int]:
    """The address and the size of a buffer that the CPU device passes to a loaded program."""
    return int(buffer.va_addr), int(buffer.size)


class Scratch:
    """Device memory that no Tensor knows of."""

    def __init__(self, contents: bytes, device: str):
        self.buffer = Buffer(device, max(len(contents), 16), dtypes.uint8, initial_value=contents.ljust(16, b"\0"))


def timed_run(binary: Binary, arguments: Sequence[Scratch], numbers: Sequence[int], blocks: int, device: str) -> float:
    """In seconds."""
    buffers = (argument.buffer._buf for argument in arguments)
    sizes = {"global_size": (blocks, 1, 1), "local_size": (binary.threads, 1, 1)}
    return float(loaded(binary, device)(*buffers, **sizes, vals=tuple(numbers), wait=True))
