"""Which target runs a device's tensors."""
from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tinygrad import Context, Device

from ..errors import TargetError
from . import amd, ampere, cpu, hopper, toolchain
from .base import Target

TARGETS = {target.name: target for target in (cpu.TARGET, hopper.TARGET, *ampere.TARGETS, *map(ampere.under_nv_runtime, ampere.TARGETS),
                                              *amd.TARGETS)}
_SIMULATED_MULTIPROCESSORS = 3  # few, so that small problems give a persistent block several jobs

_forced: ContextVar[str | None] = ContextVar("tinytk_target", default=None)


def _known() -> str:
    names = ", ".join(name for name in TARGETS if not name.endswith("-nv"))
    return f"The targets are {names}, on the devices CPU, CUDA, NV, AMD and HIP. On the CPU device, sim:sm_90 and the like simulate a GPU"


def named(name: str) -> Target:
    target = TARGETS.get(name.removeprefix("sim:"))
    if target is None or (name.startswith("sim:") and not target.is_gpu):
        raise TargetError(f"there is no target named {name!r}. {_known()}")
    return replace(target, simulated=True, multiprocessors=_SIMULATED_MULTIPROCESSORS) if name.startswith("sim:") else target


@contextlib.contextmanager
def use_target(name: str) -> Iterator[None]:
    """Kernels called inside use the named target, and so do their gradients. TINYTK_TARGET does this for a whole program."""
    named(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def target_for(device: str | tuple[str, ...] | None) -> Target:
    """The target on which a kernel would run for tensors on `device`."""
    return _target_for(Device.canonicalize(device[0] if isinstance(device, tuple) else device), forced_name())


def forced_name() -> str | None:
    return _forced.get() or os.environ.get("TINYTK_TARGET")


@functools.cache
def _target_for(device: str, forced: str | None) -> Target:
    kind = device.split(":")[0]
    if kind == "NULL" and forced:  # compiles, and runs nothing
        return named(forced)
    if kind == "CPU":
        target = named(forced or "cpu")
        if target.is_gpu and not target.simulated:
            raise TargetError(f"{forced} cannot run on the CPU device. sim:{forced} can")
        return target
    if kind not in ("CUDA", "NV", "AMD", "HIP"):
        raise TargetError(f"tinytk has no target for the device {device}. {_known()}")
    with Context(ALLOW_DEVICE_USAGE=1):  # @function forbids opening a device, but this only asks what it is
        return for_gpu(kind, Device[device], forced)


def for_gpu(kind: str, opened: Any, forced: str | None) -> Target:
    arch = opened.arch.split(":")[0]  # HIP adds features, as in gfx942:sramecc+:xnack-
    if arch not in TARGETS:
        raise TargetError(f"tinytk has no target for {arch}, the GPU of the device {kind}. {_known()}")
    own = TARGETS[arch]
    target = named(forced) if forced else TARGETS["sm_80"] if (kind, arch) == ("NV", "sm_90") else own
    if target._backend is ampere.Ampere and not target.simulated and arch.startswith("sm_"):  # any NVIDIA card runs this path
        target = replace(target, name=target.name.removesuffix("-nv"), shared_bytes=min(target.shared_bytes, own.shared_bytes), _arch=arch)
    elif target != own or kind == "NV":
        raise TargetError(f"the device {kind} is {arch}, and cannot run the target {forced}")
    if kind == "NV":
        if type(opened.renderer).__name__ == "NAKRenderer":
            raise TargetError(f"the NV device is using NAK, and then loads no cubins. {toolchain.install_hint('cuda')}, or set DEV=NV:CUDA")
        return replace(ampere.under_nv_runtime(target), multiprocessors=opened.num_gpcs * opened.num_tpc_per_gpc * opened.num_sm_per_tpc)
    if kind == "AMD":
        return replace(target, multiprocessors=opened.cu_cnt * opened.xccs)
    return replace(target, multiprocessors=_cuda_multiprocessors(opened.cu_device)) if kind == "CUDA" else target


def _cuda_multiprocessors(handle: ctypes.c_int) -> int:
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.ops_cuda import check
    count = ctypes.c_int()
    check(cuda.cuDeviceGetAttribute(ctypes.byref(count), cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle))
    return count.value
