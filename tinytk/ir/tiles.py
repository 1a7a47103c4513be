"""The tiles that statements name. How their elements are laid out is for the passes to decide."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from tinygrad.dtype import DType

from .scalar import Scalar, scalar
from .tensors import GlobalWindow, Parameter

Shape: TypeAlias = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Registers:
    """A tile in registers. Each group of `warps` warps in the block has its own."""

    shape: Shape
    dtype: DType
    warps: int


@dataclass(frozen=True, eq=False)
class SharedBuffer:
    """A tile in shared memory. Each group of `warps` warps has its own, perhaps in several copies."""

    shape: Shape
    dtype: DType
    warps: int

    def whole(self, copy: Scalar | None = None) -> SharedWindow:
        return SharedWindow(self, scalar(0) if copy is None else copy, (scalar(0), scalar(0)), self.shape)


@dataclass(frozen=True, eq=False)
class SharedWindow:
    buffer: SharedBuffer
    copy: Scalar
    corner: tuple[Scalar, Scalar]  # along the buffer's own axes, like `size`
    size: Shape
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        return (self.size[1], self.size[0]) if self.transposed else self.size

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def T(self) -> SharedWindow:
        return replace(self, transposed=not self.transposed)


@dataclass(frozen=True, eq=False)
class Cut:
    """`size` positions along one axis of a register tile, `step` apart."""

    start: Scalar
    step: int
    size: int


@dataclass(frozen=True, eq=False)
class Queue:
    """A stream: `count` steps, each of which brings `sources` into one of the `stages` copies of `slots`."""

    count: Scalar
    stages: int
    loaded: Scalar  # the variable that counts the steps begun, and of which `sources` are functions
    sources: tuple[tuple[GlobalWindow, ...], ...]  # for each slot, windows of one shape that fill it from top to bottom
    slots: tuple[SharedBuffer, ...]


Window: TypeAlias = GlobalWindow | SharedWindow
Operand: TypeAlias = Registers | GlobalWindow | SharedWindow
Storage: TypeAlias = Registers | SharedBuffer | Parameter


def storage_of(tile: Operand | SharedBuffer) -> Storage:
    if isinstance(tile, GlobalWindow):
        return tile.tensor
    return tile.buffer if isinstance(tile, SharedWindow) else tile
