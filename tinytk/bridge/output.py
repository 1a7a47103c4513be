"""A tensor that a kernel writes, before it exists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from tinygrad import Tensor
from tinygrad.dtype import DType, strong_dtype
from tinygrad.helpers import argsort
from tinygrad.uop.ops import UOp, sint

from .placement import placement
from .views import Strided


@dataclass(frozen=True, eq=False)
class Output:
    """Stands in a kernel call for a tensor that the kernel writes.

    Its memory is uninitialised unless `zeroed`. `order` lists the axes from the slowest in memory to the fastest.
    """

    shape: tuple[sint, ...]
    dtype: DType
    zeroed: bool = False
    order: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "order", tuple(self.order or range(len(self.shape))))
        if not all(
            isinstance(size, UOp) or (isinstance(size, int) and size >= 0) for size in self.shape
        ) or not isinstance(self.dtype, DType):
            raise ValueError(
                f"an Output needs a shape of integers and a tinygrad dtype, got {self.shape} and {self.dtype!r}"
            )
        if sorted(self.order) != list(range(len(self.shape))):
            raise ValueError(f"order must list each of the {len(self.shape)} axes once, got {self.order}")

    @staticmethod
    def like(
        tensor: Tensor, *, shape: Sequence[sint] | None = None, dtype: DType | None = None, zeroed: bool = False
    ) -> Output:
        """With `tensor`'s outer axes in the same order in memory, so that transposing the result back costs nothing.

        The last axis stays the fastest, except in a transposed matrix of the same shape.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Output.like takes a Tensor, got {type(tensor).__name__}")
        strides = placement(tensor).strides
        transposed = shape is None and tensor.ndim == 2 and strides[0] == 1 < strides[1]
        movable = [axis for axis, stride in enumerate(strides if transposed else strides[:-1]) if stride > 0]
        by_stride = iter(sorted(movable, key=lambda axis: -strides[axis]))
        order = tuple(next(by_stride) if axis in movable else axis for axis in range(tensor.ndim))
        shape = tuple(tensor.shape if shape is None else shape)
        return Output(shape, dtype or strong_dtype(tensor.dtype), zeroed, order if len(shape) == tensor.ndim else ())


@dataclass(frozen=True)
class Storage:
    """How an output lies in its buffer, at its largest shape."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    axis: int | None  # along which it is sharded

    @property
    def rank(self) -> int:
        return max(len(self.shape), 2)

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        stored = tuple(self.shape[axis] for axis in self.order) if all(self.shape) else ()
        return (1,) * (self.rank - len(stored)) + stored

    @property
    def buffer_axis(self) -> int | None:
        return (
            None
            if self.axis is None or not all(self.shape)
            else self.rank - len(self.shape) + self.order.index(self.axis)
        )

    def real_sizes(self, buffer_shape: Sequence[int], shape: Sequence[sint]) -> list[sint]:
        """`buffer_shape`, with the output's symbolic sizes in their places."""
        stored = [shape[axis] for axis in self.order] if all(self.shape) else []
        padded = [1] * (self.rank - len(stored)) + stored
        return [real if isinstance(real, UOp) else size for real, size in zip(padded, buffer_shape, strict=True)]

    def strided(self, dtype: DType, devices: int) -> Strided:
        stored = tuple(self.shape[axis] // (devices if axis == self.axis else 1) for axis in self.order)
        return Strided.dense(dtype, stored).permuted(tuple(argsort(self.order)))

    def view(self, buffer: UOp, shape: Sequence[sint]) -> Tensor:
        tensor = Tensor(buffer) if all(self.shape) else Tensor(buffer).flatten()[:0]
        tensor = tensor.reshape(tuple(self.shape[axis] for axis in self.order))
        return cast(Tensor, tensor.permute(argsort(self.order)).shrink_to(tuple(shape))) if self.shape else tensor
