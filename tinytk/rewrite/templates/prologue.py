"""Computes a matvec's few vectors in each block, such as by a norm, and leaves them in shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias

from tinygrad.helpers import ceildiv, round_up
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis
from . import dots
from .elements import Elements, at_position, identity, reduced
from .recipe import Access, Recipe
from .unpacking import Tensor

Vectors: TypeAlias = Sequence[tk.Global | tk.SharedTile]  # each is one row, unless it comes from `prepared`
_MOST_ELEMENTS = 2**14
_PADDING, _SPARE_BYTES = 2048, 8192  # the most elements beyond the depth, and the kernel's other shared memory


class Prologue(NamedTuple, Generic[Tensor]):
    """A recipe whose one write is the vectors. Its reductions are along the depth."""

    recipe: Recipe
    tensors: tuple[Tensor, ...]


def vectors_fit(target: tk.Target, count: int, depth: int) -> bool:
    return (
        count * depth <= _MOST_ELEMENTS and 5 * count * round_up(depth, _PADDING) + _SPARE_BYTES <= target.shared_bytes
    )


def in_shared(
    ker: tk.Block, prologue: Prologue[tk.Global], batch: Mapping[Axis, Any], rows: Axis, depth: Axis, step: int
) -> Vectors:
    """Each is padded to a multiple of `step`."""
    vectors = [ker.shared(1, round_up(depth.size, step)) for _ in range(rows.size)]
    for row, vector in enumerate(vectors):
        vector.store(_computed(ker, prologue, {**batch, rows: row}, depth, vector.shape))
    ker.sync()
    return vectors


def prepared(
    ker: tk.Block, prologue: Prologue[tk.Global], batch: Mapping[Axis, Any], rows: Axis, depth: Axis, step: int
) -> Vectors:
    """A row of each has what `dots.raised` makes of its lanes. On a CPU subnormals are slow, so it gets plain ones."""
    if not ker.target.is_gpu:
        return in_shared(ker, prologue, batch, rows, depth, step)
    lanes = ker.target.lanes
    height = round_up(ceildiv(depth.size, dots.LANES), lanes)
    vectors = [ker.shared(height, dots.LANES + dots.FACTS) for _ in range(rows.size)]
    for row, vector in enumerate(vectors):
        vector[:, : dots.LANES] = _computed(ker, prologue, {**batch, rows: row}, depth, (height, dots.LANES))
    ker.sync()
    for vector in vectors:
        for start in ker.range(ker.warp.index * lanes, height, ker.warp.count * lanes):
            lines = vector[tk.Span(start, lanes)]
            lines.store(tk.apply_rows(dots.raised, ker.warp.load(lines[:, : dots.LANES], wide=dots.LANES)))
    ker.sync()
    return vectors


def _computed(
    ker: tk.Block, prologue: Prologue[tk.Global], axes: Mapping[Axis, Any], depth: Axis, shape: tuple[int, int]
) -> tk.RegisterTile:
    """One vector, in the rows of a tile. Beyond the depth it has zeros."""
    recipe, along = prologue.recipe, tk.Span(0, shape[0]).indices * shape[1] + tk.Span(0, shape[1]).indices.T

    def read(access: Access, axes: Mapping[Axis, Any]) -> tk.Scalar:
        return at_position(prologue.tensors[access.slot], access.at.at(axes)).item()

    totals: dict[int, tk.RegisterTile] = {}
    elements = Elements(recipe, ker.zeros(*shape, wide=1), {**axes, depth: along}, totals.get, read)
    for number in (number for number in recipe.needed if recipe.steps[number].op is Ops.REDUCE):
        step = recipe.steps[number]
        terms = tk.where(along < depth.size, elements.tile(step.sources[0]), identity(step))
        totals[number] = reduced(step, reduced(step, terms, 0), 1)
    found: tk.RegisterTile = tk.where(along < depth.size, elements.tile(recipe.writes[0].value), 0)
    return found
