"""Tells a kernel's caller how the kernel will find a tensor in memory."""

from __future__ import annotations

from dataclasses import dataclass

from tinygrad import Device, Tensor
from tinygrad.dtype import strong_dtype

from .views import locate


@dataclass(frozen=True)
class Placement:
    """In elements, within an aligned buffer. An axis that is broadcast has stride 0, and one of size 1 may have any."""

    strides: tuple[int, ...]
    offset: int


def placement(tensor: Tensor) -> Placement:
    """Computes nothing. Of a sharded tensor, it describes one device's part."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"placement takes a Tensor, got {type(tensor).__name__}")
    _, view = locate(tensor.uop.cast(strong_dtype(tensor.dtype)), tensor.device or Device.canonicalize(None))
    return Placement(view.strides, view.offset)
