"""Finds the buffer under a view. tinygrad would copy a transposed, sliced or expanded tensor before a custom kernel."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TypeAlias, cast

from tinygrad.dtype import DType
from tinygrad.helpers import all_int, strides_for_shape
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint

from ..adapter.marks import inside_function, unmarked

Devices: TypeAlias = str | tuple[str, ...]
_WASTE = 16  # a lazy tensor is computed whole for the sake of a slice, unless it is this many times larger


@dataclass(frozen=True)
class Strided:
    """Where a tensor's elements lie in a buffer of `size` elements."""

    dtype: DType
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(dtype: DType, shape: tuple[int, ...]) -> Strided:
        return Strided(dtype, math.prod(shape), shape, cast(tuple[int, ...], strides_for_shape(shape)))

    @property
    def is_unaligned_run(self) -> bool:
        return (
            self.offset * self.dtype.itemsize % 16 != 0
            and (run := self.reshaped((math.prod(self.shape),))) is not None
            and run.strides[0] <= 1
        )

    def permuted(self, order: tuple[int, ...]) -> Strided:
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def reshaped(self, shape: tuple[int, ...]) -> Strided | None:
        """None if an axis of the new shape would need more than one stride."""
        runs: list[tuple[int, int]] = []
        for size, stride in ((size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            else:
                runs.append((size, stride))
        strides = []
        for size in shape:
            if size == 1:
                strides.append(0)
                continue
            remaining, stride = runs.pop(0)
            if remaining % size:
                return None
            strides.append(remaining // size * stride)
            if remaining > size:
                runs.insert(0, (remaining // size, stride))
        return replace(self, shape=shape, strides=tuple(strides))


Place: TypeAlias = tuple[UOp, Strided]


def local_shape(u: UOp) -> tuple[int, ...]:
    """One device's part, with each symbolic size at its largest."""
    return u.max_shard_shape if isinstance(u.device, tuple) else u.max_shape


_known_places: ContextVar[Mapping[UOp, Place]] = ContextVar("tinytk_known_places", default=MappingProxyType({}))


@contextlib.contextmanager
def placed_as(places: Mapping[UOp, Place]) -> Iterator[None]:
    """In backward, saved tensors are found where forward found them: @function has by then hidden their buffers."""
    token = _known_places.set({**_known_places.get(), **places})
    try:
        yield
    finally:
        _known_places.reset(token)


def locate(tensor: UOp, device: Devices) -> Place:
    """A value that tinygrad will hand to a kernel as the start of a buffer, and the tensor's place in that buffer."""
    shape = local_shape(tensor)
    if 0 in shape:
        return allocate((1, 1), tensor.dtype, device), Strided(tensor.dtype, 0, shape, (0,) * len(shape))
    base, view = _locate(tensor, device)
    if not in_memory(_storage_of(tensor)) and view.size > _WASTE * math.prod(shape):
        return _computed(tensor.clone() if view.is_unaligned_run else tensor, device)
    return base, view


def allocate(shape: tuple[int, ...], dtype: DType, device: Devices) -> UOp:
    """Fresh memory, of rank 2 or more."""
    return _as_argument(UOp.new_buffer(device, math.prod(shape), dtype).reshape(shape))


def _as_argument(buffer: UOp) -> UOp:
    """Under CONTIGUOUS, @function does not take a buffer for one that the user forgot to pass. It costs no copy."""
    return UOp(Ops.CONTIGUOUS, src=(buffer,))


def _storage_of(u: UOp) -> UOp:
    while (under := unmarked(u.base)) is not u:
        u = under
    return u


def memory_under(u: UOp) -> UOp:
    """What a view, or a kernel's argument, takes its elements from."""
    u = _storage_of(u)
    while u.op is Ops.CONTIGUOUS and u.src[0].has_buffer_identity(after_ok=True):
        u = u.src[0].base
    return u


def in_memory(u: UOp) -> bool:
    while u.op in (Ops.AFTER, Ops.RESHAPE, Ops.UNSHARD):
        u = u.src[0]
    return u.op in (Ops.BUFFER, Ops.PARAM, Ops.CONTIGUOUS)


def _computed(u: UOp, device: Devices) -> Place:
    view = Strided.dense(u.dtype, local_shape(u))
    if not all_int(u.shape):
        if not isinstance(device, tuple):  # only the real part is computed
            buffer = UOp.new_buffer(device, view.size, u.dtype).reshape(view.shape)
            return buffer.after(buffer.shrink_to(u.shape).store(u)), view
        u = u.pad_to(u.max_shape)
    if u.device is None:  # a constant expression lives nowhere yet
        return u.clone(device), view
    if inside_function() and u.op in (Ops.BUFFER, Ops.UNSHARD) and u.has_buffer_identity():
        return _as_argument(u.reshape(1, 1, *u.shape)), view
    return u if in_memory(u) and u.op is not Ops.RESHAPE else UOp(Ops.CONTIGUOUS, src=(u,)), view


def _symbolic_axes(shape: tuple[sint, ...], largest: tuple[int, ...]) -> list[tuple[int, sint]]:
    return [(math.prod(largest[:axis]), size) for axis, size in enumerate(shape) if not isinstance(size, int)]


def _locate(u: UOp, device: Devices) -> Place:
    if (known := _known_places.get().get(u)) is not None:
        return known
    if (value := unmarked(u)) is not u:
        return _locate(value, device)
    if u.op is Ops.RESHAPE:
        source = u.src[0]
        while source.op is Ops.RESHAPE and source not in _known_places.get():
            source = source.src[0]
        if [(n, id(size)) for n, size in _symbolic_axes(source.shape, source.max_shape)] == [
            (n, id(size)) for n, size in _symbolic_axes(u.shape, u.max_shape)
        ]:
            base, view = _locate(source, device)
            # A symbolic slice's largest size may exceed its tensor's, and the view then has the tensor's.
            held = (size for size, real in zip(view.shape, source.shape, strict=True) if isinstance(real, UOp))
            sizes = zip(local_shape(u), u.shape, strict=True)
            shape = tuple(next(held) if isinstance(real, UOp) else size for size, real in sizes)
            if (reshaped := view.reshaped(shape)) is not None:
                return base, reshaped
        return _computed(u, device)
    if u.op in (Ops.PERMUTE, Ops.EXPAND, Ops.DETACH, Ops.CONTIGUOUS_BACKWARD) or (u.op is Ops.SHRINK and _is_window(u)):
        base, view = _locate(u.src[0], device)
        if u.op is Ops.PERMUTE:
            return base, view.permuted(u.marg)
        if u.op is Ops.EXPAND:
            return base, replace(view, shape=local_shape(u), strides=(0,) * len(u.marg) + view.strides)
        if u.op is Ops.SHRINK:
            offset = view.offset + sum(start * stride for (start, _), stride in zip(u.marg, view.strides, strict=True))
            return base, replace(view, shape=tuple(map(min, local_shape(u), view.shape)), offset=offset)
        return base, view
    # tinygrad turns a contiguous slice of a realized buffer into a pointer inside it, which may be unaligned.
    if (
        u.op is Ops.CONTIGUOUS
        and u.src[0].op in GroupOp.Movement
        and (place := _locate(u.src[0], device))[1].is_unaligned_run
    ):
        return place
    if u.op in (Ops.CONTIGUOUS, Ops.BITCAST) and _is_bitcast_slice(u.src[0].base if u.op is Ops.CONTIGUOUS else u):
        return _computed(u.clone(), device)
    return _computed(u, device)


def _is_bitcast_slice(u: UOp) -> bool:
    sliced = False
    while u.op is Ops.BITCAST or u.op in GroupOp.Movement:
        u, sliced = u.src[0], sliced or u.op is Ops.SHRINK
    return sliced


def _is_window(shrink: UOp) -> bool:
    """A slice that starts at a fixed place, and leaves any sharded axis whole."""
    return all(isinstance(start, int) for start, _ in shrink.marg) and (
        not isinstance(shrink.device, tuple) or shrink.axis == shrink.src[0].axis
    )
