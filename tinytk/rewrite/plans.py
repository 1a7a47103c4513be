"""What a REDUCE turns out to be. `operands` are the values that its kernel takes in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tinygrad import UOp
from tinygrad.dtype import DType

from ..kernels.matmul.tiles import Tiles
from .indices import Axis, Index
from .settings import Kind
from .templates.sweep import Sweep
from .views import Element


@dataclass(frozen=True)
class Product:
    """Both operands are strided, and are read from memory."""

    kind: ClassVar[Kind] = "products"
    axes: tuple[Axis, ...]  # the batches, the rows and the columns
    depth: Axis
    a: Element
    b: Element
    at: Index  # of the result
    dtype: DType  # in which it multiplies
    tile: Tiles

    @property
    def operands(self) -> tuple[UOp, ...]:
        return self.a.tensor, self.b.tensor


@dataclass(frozen=True)
class Reduction:
    kind: ClassVar[Kind] = "reductions"
    space: Sweep
    term: Element

    @property
    def operands(self) -> tuple[UOp, ...]:
        return (self.term.tensor,)


@dataclass(frozen=True)
class Gather:
    """The result at `kept` is `value`, where `picked` has the value of `key`."""

    kind: ClassVar[Kind] = "embeddings"
    kept: Axis
    picked: Axis
    key: Element
    value: Element

    @property
    def operands(self) -> tuple[UOp, ...]:
        return self.key.tensor, self.value.tensor


@dataclass(frozen=True)
class Scatter:
    """For each position along `kept`, `value` is added to the result at `at`, with `key` along its picked axis."""

    kind: ClassVar[Kind] = "embeddings"
    kept: Axis
    key: Element
    value: Element
    at: Index

    @property
    def operands(self) -> tuple[UOp, ...]:
        return self.key.tensor, self.value.tensor


Plan: TypeAlias = Product | Reduction | Gather | Scatter


@dataclass(frozen=True)
class Split:
    """The sum is better taken in two steps: within each of `parts`, and then over them."""

    parts: int


@dataclass(frozen=True)
class Reordered:
    """The result is better stored with its axes in this order."""

    order: tuple[int, ...]
