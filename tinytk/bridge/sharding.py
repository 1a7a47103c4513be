"""Kernels on tensors that are spread over devices. Each device runs the kernel on its own shard."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from tinygrad.uop.ops import UOp

from .groups import own_name
from .views import Devices, Place, locate


def axis_of(u: UOp) -> int | None:
    return u.axis if isinstance(u.device, tuple) else None


def common_axis(kernel: str, tensors: Mapping[str, UOp], independent: int, whole: Collection[str]) -> int | None:
    """The axis along which the call is divided."""
    axes = {name: axis for name, u in tensors.items() if (axis := axis_of(u)) is not None}
    for name, axis in axes.items():
        if axis >= independent or name in whole:
            allowed = f"only along its first {independent}" if independent and name not in whole else "along none"
            raise ValueError(
                f"{own_name(name)}, of shape {tensors[name].shape}, is sharded along axis {axis}, but {kernel} can "
                f"divide it {allowed}. Shard it by batch or head, or copy it to every device with axis=None"
            )
    if len(set(axes.values())) > 1:
        listed = ", ".join(f"{own_name(name)} is along {axis}" for name, axis in axes.items())
        raise ValueError(f"tensors must be sharded along one axis, but {listed}")
    return next(iter(axes.values()), None)


def resharded(u: UOp, device: Devices, axis: int | None) -> UOp:
    if not isinstance(device, tuple) or (u.device == device and axis_of(u) == axis):
        return u
    if u.device is None:
        u = u.clone(device)
    return u.shard(device, axis)


def locate_shard(name: str, u: UOp, device: Devices, axis: int | None) -> Place:
    """A tensor that every device holds whole is cut to this device's part, unless it is broadcast along the axis."""
    if axis is None or axis_of(u) == axis or axis >= len(u.shape) or u.shape[axis] == 1:
        return locate(u, device)
    check_divisible(name, u.max_shape[axis], axis, device)
    base, view = locate(u, device)
    if view.strides[axis] == 0:
        shape = tuple(size // len(device) if i == axis else size for i, size in enumerate(view.shape))
        return base, replace(view, shape=shape)
    return locate(resharded(u, device, axis), device)


def check_divisible(name: str, size: int, axis: int, device: Devices) -> None:
    if size % len(device):
        raise ValueError(
            f"{own_name(name)} has size {size} along the sharded axis {axis}, "
            f"which does not divide among {len(device)} devices"
        )


def check_divided(name: str, u: UOp, axis: int | None) -> None:
    """Of a tensor that is updated in place. Copies of it on several devices would each get part of the update."""
    if axis is not None and axis_of(u) != axis:
        raise ValueError(f"{own_name(name)} is updated in place, so it must be sharded along axis {axis} too")
