"""What a REDUCE turns out to be. `operands` are the values that its kernel takes in."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tinygrad import UOp
from tinygrad.dtype import DType

from ..kernels.matmul.tiles import Tiles
from .arguments import View, views_in
from .indices import Axis, Index
from .settings import Kind
from .templates.packed_product import Groups
from .templates.sweep import Sweep
from .templates.weights import Weights
from .views import Element


@dataclass(frozen=True)
class Product:
    """Of `a`, which is read from memory, and a right operand that each subclass has its own way to read."""

    kind: ClassVar[Kind] = "products"
    axes: tuple[Axis, ...]  # the batches, the rows and the columns
    depth: Axis
    a: Element
    at: Index  # of the result

    @property
    def factors(self) -> list[Element]:
        """What it reads at known places."""
        return [self.a]

    @property
    def views(self) -> list[View]:
        """All else that it reads."""
        return []

    @property
    def operands(self) -> tuple[UOp, ...]:
        return *(factor.tensor for factor in self.factors), *(view.tensor for view in self.views)


@dataclass(frozen=True)
class TiledProduct(Product):
    """Both operands are strided."""

    b: Element
    dtype: DType  # in which it multiplies
    tile: Tiles

    @property
    def factors(self) -> list[Element]:
        return [self.a, self.b]


@dataclass(frozen=True)
class Matvec(Product):
    """It has few rows."""

    weights: Weights[View]

    @functools.cached_property
    def views(self) -> list[View]:
        return views_in(self.weights)


@dataclass(frozen=True)
class PackedProduct(Product):
    """With `groups`, each row has its own expert."""

    weights: Weights[View]
    dtype: DType
    tile: Tiles
    groups: Groups[View] | None = None

    @functools.cached_property
    def views(self) -> list[View]:
        return views_in((self.weights, self.groups))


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
    packed: tuple[UOp, ...] = ()  # the tensors from which `value` is unpacked, if it is

    @property
    def operands(self) -> tuple[UOp, ...]:
        return self.key.tensor, *(self.packed or [self.value.tensor])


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


@dataclass(frozen=True)
class Rewritten:
    """This equal value is better planned instead."""

    value: UOp
