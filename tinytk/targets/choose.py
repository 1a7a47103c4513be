"""Which target runs a device's tensors."""
from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace

from tinygrad import Context, Device

from ..errors import TargetError
from . import ampere, cpu, hopper
from .base import Target

TARGETS = {target.name: target for target in (cpu.TARGET, hopper.TARGET, *ampere.TARGETS)}
_SIMULATED_MULTIPROCESSORS = 3  # few, so that small problems give a persistent block several jobs

_forced: ContextVar[str | None] = ContextVar("tinytk_target", default=None)


def _known() -> str:
    gpus = [name for name, target in TARGETS.items() if target.is_gpu]
    return f"The targets are cpu and {', '.join(gpus)}; sim:{gpus[0]} simulates one on the CPU device"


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
    if kind != "CUDA":
        raise TargetError(f"tinytk has no target for the device {device}. {_known()}")
    with Context(ALLOW_DEVICE_USAGE=1):  # @function forbids opening a device, but this only asks what it is
        opened = Device[device]
    if opened.arch not in TARGETS or forced not in (None, "", opened.arch):
        raise TargetError(f"{device} is {opened.arch}, which {f'cannot run {forced}' if forced else 'has no target'}. {_known()}")
    return replace(TARGETS[opened.arch], multiprocessors=_cuda_multiprocessors(opened.cu_device))  # type: ignore[attr-defined]


def _cuda_multiprocessors(handle: ctypes.c_int) -> int:
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.ops_cuda import check
    count = ctypes.c_int()
    check(cuda.cuDeviceGetAttribute(ctypes.byref(count), cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle))
    return count.value
