"""Tensors that a kernel updates where they lie."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor, UOp
from tinygrad.dtype import strong_dtype
from tinygrad.uop.ops import GroupOp, Ops

from ..adapter.aliases import replace_under_views
from ..adapter.marks import unmarked
from .groups import own_name
from .views import Place, Strided, in_memory, memory_under


@dataclass(frozen=True, eq=False)
class InPlace:
    """Stands in a kernel call for a Tensor that the kernel may read and write, as `Tensor.assign` would change it."""

    tensor: Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, Tensor):
            raise TypeError(f"InPlace takes a Tensor, got {type(self.tensor).__name__}")


def give_memory(name: str, tensor: Tensor, device: str | tuple[str, ...]) -> None:
    """If it is still to be computed. As with `assign`, other Tensors share that memory only if this one is a view."""
    base = tensor.uop.base
    if in_memory(base):
        return
    if base.op is Ops.BITCAST and in_memory(memory_under(base.src[0])):
        raise ValueError(f"{own_name(name)} cannot be updated in place through a bitcast. Use bitcast() in the kernel")
    if in_memory(result := unmarked(base)):  # a kernel's
        replace_under_views(base, result)
    elif base.device is None or tensor.uop is base:  # equal expressions are one UOp, so unrelated Tensors may have it
        tensor.replace(Tensor(tensor.uop.cast(strong_dtype(tensor.dtype)).clone(device)))
    else:
        replace_under_views(base, base.clone())


def check_writable(name: str, tensor: UOp, place: Place) -> None:
    base, view = place
    if 0 in view.shape:
        return
    is_broadcast = any(size > 1 and stride == 0 for size, stride in zip(view.shape, view.strides, strict=True))
    if is_broadcast or memory_under(base) is not memory_under(tensor):
        raise ValueError(
            f"{own_name(name)} cannot be updated in place: only a whole tensor, or a transposed view or a slice at a "
            "fixed start, can. Pass the whole tensor, and a position as a number"
        )


def check_apart(updated: set[str], places: Mapping[str, Place]) -> None:
    """A kernel takes it that what it writes is none of its other arguments."""
    for (name, (base, view)), (other, (other_base, other_view)) in itertools.combinations(places.items(), 2):
        if updated & {name, other} and memory_under(base) is memory_under(other_base) and _overlap(view, other_view):
            raise ValueError(
                f"{own_name(name)} and {own_name(other)} overlap in memory, and one is updated in place. "
                "Pass it once, or pass a clone()"
            )


def seen_by_gradients(tensor: UOp, base: UOp) -> UOp:
    """A weight is a reshaped buffer. A launch that took the bare buffer would silently give it a gradient of zero."""
    while tensor.op in GroupOp.Movement and tensor.src[0] is not base:
        tensor = tensor.src[0]
    return UOp(Ops.CONTIGUOUS, src=(tensor,)) if tensor.op is Ops.RESHAPE and base.op is Ops.BUFFER else base


def _overlap(one: Strided, other: Strided) -> bool:
    """numpy works this out from the strides, and reads no element."""
    origin = np.empty(1, np.uint8)

    def array(view: Strided) -> np.ndarray:
        start = np.lib.stride_tricks.as_strided(origin, (2,), (view.offset,))[1:]
        return np.lib.stride_tricks.as_strided(start, view.shape, view.strides)

    return bool(np.shares_memory(array(one), array(other)))
