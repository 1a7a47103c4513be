"""The element-wise work that follows a product, done on each tile while it is in registers."""

from __future__ import annotations

import functools
from typing import Any, Generic, NamedTuple

from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis
from .elements import Elements
from .recipe import Recipe
from .unpacking import Tensor

_STRIP = 32  # columns that are finished at a time, since whole tiles of the other inputs would not fit in registers


class Epilogue(NamedTuple, Generic[Tensor]):
    """`axes` are the batches, the rows and the columns, and each of `tensors` has them all."""

    recipe: Recipe
    axes: tuple[Axis, ...]
    tensors: tuple[Tensor, ...]


def finish(ker: tk.Block, epilogue: Epilogue[tk.Global], total: tk.RegisterTile, place: tuple[Any, ...]) -> None:
    """`place` has an index for each batch, and then the tile's rows and columns."""
    *outer, cols = place
    in_strips = epilogue.recipe.loads and ker.target.is_gpu and total.shape[0] > 1 and cols.size % _STRIP == 0
    width = _STRIP if in_strips else cols.size
    strips = [
        _finished(
            ker,
            epilogue,
            total[:, start : start + width] if in_strips else total,
            (*outer, tk.Span(cols.start + start, width)),
        )
        for start in range(0, cols.size, width)
    ]
    for write, parts in zip(epilogue.recipe.writes, zip(*strips, strict=True), strict=True):
        epilogue.tensors[write.target.slot][place] = tk.concatenate(parts, 1) if len(parts) > 1 else parts[0]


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
