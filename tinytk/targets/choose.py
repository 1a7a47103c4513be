"""Which target runs a device's tensors."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tinygrad import Device

from ..adapter import devices
from ..errors import TargetError
from ..ir.target import Target
from . import cpu, toolchain
from .amd import families as amd
from .family import Family
from .nvidia import ampere, hopper

_FAMILIES = {
    target.name: family
    for family in (cpu.FAMILY, hopper.FAMILY, ampere.FAMILY, hopper.WITHOUT_WGMMA, *amd.FAMILIES)
    for target in family.targets
}
TARGETS = {target.name: target for family in _FAMILIES.values() for target in family.targets}
_SIMULATED_MULTIPROCESSORS = 3  # few, so that small problems give a persistent block several jobs

_forced: ContextVar[str | None] = ContextVar("tinytk_target", default=None)


def family_of(target: Target) -> Family:
    return _FAMILIES[target.name]


def named(name: str) -> Target:
    target, simulated = TARGETS.get(name.removeprefix("sim:")), name.startswith("sim:")
    if target is None or (simulated and not target.is_gpu):
        raise TargetError(f"there is no target named {name!r}. {_known()}")
    return replace(target, simulated=True, multiprocessors=_SIMULATED_MULTIPROCESSORS) if simulated else target


@contextlib.contextmanager
def use_target(name: str) -> Iterator[None]:
    """Kernels called inside use the named target, and so do their gradients. TINYTK_TARGET does so for a program."""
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
    with devices.opened(device) as gpu:
        return for_gpu(kind, gpu, forced)


def for_gpu(kind: str, gpu: Any, forced: str | None) -> Target:
    """`gpu` is tinygrad's opened device."""
    arch = devices.arch(gpu)
    if (own := TARGETS.get(arch) or ampere.nearest(arch)) is None:
        raise TargetError(f"tinytk has no target for {arch}, the GPU of the device {kind}. {_known()}")
    target = _on_card(named(forced), own, kind, arch) if forced else own
    if target is None or (kind == "NV" and family_of(target) is not ampere.FAMILY):
        raise TargetError(f"the device {kind} is {arch}, and cannot run the target {forced or own.name}")
    if kind == "NV":
        if not devices.loads_cubins(gpu):
            hint = toolchain.install_hint("cuda")
            raise TargetError(f"the NV device is using NAK, and then loads no cubins. {hint}, and set DEV=NV:CUDA")
        target = ampere.under_nv_runtime(target, resized=forced is not None and forced.endswith(ampere.RESIZED))
    if kind == "AMD" and not devices.counts_lds_in_bytes(gpu):
        target = replace(target, shared_bytes=min(target.shared_bytes, amd.USUAL_SHARED_BYTES))
    return replace(target, multiprocessors=devices.multiprocessors(kind, gpu) or target.multiprocessors)


def _on_card(target: Target, own: Target, kind: str, arch: str) -> Target | None:
    """A forced target, held to the limits of the card and compiled for it."""
    if target.simulated or not (arch.startswith("sm_") and target.arch.startswith("sm_")):
        return target if target.arch == own.arch and not target.simulated else None
    if family_of(target) is hopper.FAMILY:
        return target if target == own else None
    has_tma = int(arch.removeprefix("sm_")) >= 90
    if (uses_tma := family_of(target) is hopper.WITHOUT_WGMMA) and not has_tma:
        return None
    base = TARGETS[target.name.split("-nv")[0]] if kind == "NV" else target
    return replace(
        base,
        name=base.name.split("-nv")[0],
        shared_bytes=min(base.shared_bytes, own.shared_bytes),
        arch=arch + "a" * uses_tma,
        native_operands=tuple(x for x in target.native_operands if x in own.native_operands),
    )


def untried(target: Target, device: str) -> list[str]:
    """The targets that may be faster than a device's own, but that have never run on such a card."""
    names = [f"{target.name}{ampere.RESIZED}", f"{target.name}-tr"]
    if device.startswith("CUDA") and target.name in ("sm_120", "sm_121"):
        names.append("sm_120-tma")
    return [name for name in names if name in TARGETS]


def _known() -> str:
    names = ", ".join(name for name in TARGETS if "-" not in name)
    return (
        f"The targets are {names}, on the devices CPU, CUDA, NV, AMD and HIP. "
        "On the CPU device, sim:sm_90 and the like simulate a GPU"
    )
