"""What tinygrad's devices say about their hardware."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad import Context, Device


@contextlib.contextmanager
def opened(device: str) -> Iterator[Any]:
    """@function forbids opening a device, but this is only for asking what it is."""
    with Context(ALLOW_DEVICE_USAGE=1):
        yield Device[device]


def arch(gpu: Any) -> str:
    return str(gpu.arch).split(":")[0]  # HIP adds features, as in gfx942:sramecc+:xnack-


def loads_cubins(gpu: Any) -> bool:
    """Of the NV device."""
    return type(gpu.renderer).__name__ != "NAKRenderer"


def counts_lds_in_bytes(gpu: Any) -> bool:
    """Of the AMD device. Its other queue counts in units of 512 bytes, which gfx950 takes for 1,280."""
    return bool(gpu.is_aql)


def multiprocessors(kind: str, gpu: Any) -> int | None:
    if kind == "NV":
        return int(gpu.num_gpcs * gpu.num_tpc_per_gpc * gpu.num_sm_per_tpc)
    if kind == "AMD":
        return int(gpu.cu_cnt * gpu.xccs)
    return _cuda_multiprocessors(gpu.cu_device) if kind == "CUDA" else None


def when_none_is_usable(problem: Callable[[], Exception | None]) -> None:
    """tinygrad then fails at the first Tensor, before any of our code runs, and says only "no usable devices"."""
    find = Device.get_available_devices

    def explained() -> Iterator[str]:
        devices = find()
        if (first := next(devices, None)) is not None:
            yield first
            yield from devices
        elif (known := problem()) is not None:
            raise known

    Device.get_available_devices = explained  # type: ignore[method-assign]


def _cuda_multiprocessors(handle: ctypes.c_int) -> int:
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.ops_cuda import check

    count = ctypes.c_int()
    check(cuda.cuDeviceGetAttribute(ctypes.byref(count), cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle))
    return count.value
