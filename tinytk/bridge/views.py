"""Finds the buffer under a view. tinygrad would copy a transposed, sliced or expanded tensor before a custom kernel."""
from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

from tinygrad.dtype import DType
from tinygrad.helpers import strides_for_shape
from tinygrad.uop.ops import Ops, UOp

_IN_MEMORY = (Ops.BUFFER, Ops.PARAM, Ops.AFTER, Ops.CONTIGUOUS, Ops.COPY)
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


def locate(tensor: UOp, device: str) -> tuple[UOp, Strided]:
    """A value that tinygrad will hand to a kernel as the start of a buffer, and the tensor's place in that buffer."""
    shape = cast(tuple[int, ...], tensor.shape)
    if 0 in shape:
        return allocate((1, 1), tensor.dtype, device), Strided(tensor.dtype, 0, shape, (0,) * len(shape))
    base, view = _locate(tensor, device)
    if tensor.base.op not in _IN_MEMORY and view.size > _WASTE * math.prod(shape):
        return _computed(tensor, device)
    return base, view


def allocate(shape: tuple[int, ...], dtype: DType, device: str) -> UOp:
    """Fresh memory, of rank 2 or more. Under CONTIGUOUS, @function does not take it for a buffer that the user forgot to pass."""
    return UOp(Ops.CONTIGUOUS, src=(UOp.new_buffer(device, math.prod(shape), dtype).reshape(shape),))


def _computed(u: UOp, device: str) -> tuple[UOp, Strided]:
    if u.device is None:  # a constant expression lives nowhere yet
        u = u.clone(device)
    return u if u.op in _IN_MEMORY[:-1] else u.contiguous(), Strided.dense(u.dtype, cast(tuple[int, ...], u.shape))


def _locate(u: UOp, device: str) -> tuple[UOp, Strided]:
    if u.op is Ops.RESHAPE:
        source = u.src[0]
        while source.op is Ops.RESHAPE:
            source = source.src[0]
        base, view = _locate(source, device)
        return (base, reshaped) if (reshaped := view.reshaped(u.marg)) is not None else _computed(u, device)
    if u.op in (Ops.PERMUTE, Ops.EXPAND, Ops.SHRINK, Ops.DETACH, Ops.CONTIGUOUS_BACKWARD) and all(isinstance(n, int) for n in u.src[0].shape):
        base, view = _locate(u.src[0], device)
        if u.op is Ops.PERMUTE:
            return base, view.permuted(u.marg)
        if u.op is Ops.EXPAND:
            return base, replace(view, shape=(*u.marg, *view.shape), strides=(0,) * len(u.marg) + view.strides)
        if u.op is not Ops.SHRINK:
            return base, view
        if all(isinstance(start, int) for start, _ in u.marg):
            offset = view.offset + sum(start * stride for (start, _), stride in zip(u.marg, view.strides, strict=True))
            return base, replace(view, shape=tuple(size for _, size in u.marg), offset=offset)
    # tinygrad turns a contiguous slice into a pointer inside its buffer, and that pointer may be unaligned.
    sliced = u.src[0] if u.op is Ops.CONTIGUOUS else u
    if sliced.base.op in (Ops.BUFFER, Ops.BITCAST) and (found := sliced.contiguous_view()) is not None and found[1] != 0:
        return _locate(sliced, device) if u.op is Ops.CONTIGUOUS and sliced.base.op is Ops.BUFFER else _computed(u.clone(), device)
    return _computed(u, device)
