"""The element-wise work that follows a product, done on each tile while it is in registers."""

from __future__ import annotations

import functools
from typing import Any, Generic, NamedTuple

from tinygrad.uop.ops import Ops

import tinytk as tk

from ...kernels.matmul.order import finished
from ..indices import Axis
from .elements import Elements
from .recipe import Recipe
from .unpacking import Tensor


class Epilogue(NamedTuple, Generic[Tensor]):
    """`axes` are the batches, the rows and the columns, and each of `tensors` has them all."""

    recipe: Recipe
    axes: tuple[Axis, ...]
    tensors: tuple[Tensor, ...]


def finish(ker: tk.Block, epilogue: Epilogue[tk.Global], total: tk.RegisterTile, place: tuple[Any, ...]) -> None:
    """`place` has an index for each batch, and then the tile's rows and columns."""
    *outer, cols = place
    results = finished(
        ker,
        total,
        cols,
        lambda strip, span: _finished(ker, epilogue, strip, (*outer, span)),
        reads_tensors=bool(epilogue.recipe.loads),
    )
    for write, result in zip(epilogue.recipe.writes, results, strict=True):
        epilogue.tensors[write.target.slot][place] = result


def _finished(
    ker: tk.Block, epilogue: Epilogue[tk.Global], total: tk.RegisterTile, place: tuple[Any, ...]
) -> list[tk.Tile]:
    """What the recipe stores, for a strip of the product's tile."""
    recipe, axes, tensors = epilogue
    *batch, rows, cols = place

    @functools.cache
    def given(number: int) -> tk.Tile | None:
        step = recipe.steps[number]
        if step.op is not Ops.LOAD:
            return total if step.op is Ops.WMMA else None
        spans = zip(axes[-2:], (rows, cols), strict=True)
        key = [span if axis in step.argument.at.axes else tk.Span(0, 1) for axis, span in spans]
        window = tensors[step.argument.slot][*batch, *key]
        return ker.load(window) if total.shape[0] > 1 else window

    positions = {axes[-1]: cols.indices.T} | ({axes[-2]: rows.indices} if isinstance(rows, tk.Span) else {})
    elements = Elements(recipe, total, dict(zip(axes, batch, strict=False)) | positions, given)
    return [elements.tile(write.value).cast(tensors[write.target.slot].dtype) for write in recipe.writes]
