"""The template for a matrix product, with the element-wise work that follows it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

import tinytk as tk

from ...kernels.matmul.tiles import Tiles, fallbacks
from ..indices import Axis
from .elements import Elements
from .recipe import Recipe

_BAND_BITS = 4  # a band has up to 2 ** this rows of tiles
_STRIP = 32  # columns that are finished at a time, since whole tiles of the other inputs would not fit in registers


def fused_product(
    ker: tk.Block,
    a: tk.Global,
    b: tk.Global,
    *tensors: tk.Global,
    recipe: Recipe,
    axes: tuple[Axis, ...],
    dtype: DType,
    tile: Tiles,
) -> None:
    """a @ b in `dtype`, as matmul's kernel takes it, and then the recipe on each tile while it is in registers.

    `axes` are the batches, the rows and the columns, and each of `tensors` has them all.
    """
    tile = ker.choose(*fallbacks(ker.target, tile))
    ker.launch(tile.warps)
    *batches, m, n = (axis.size for axis in axes)
    down, across = tk.blocks(m, tile.rows), tk.blocks(n, tile.cols)
    depth = tile.depth // 2 if dtype.itemsize == 4 and ker.target.is_gpu else tile.depth
    band = max(2**bits for bits in range(_BAND_BITS + 1) if down.count % 2**bits == 0)
    for *batch, which, col, row in ker.work(*batches, down.count // band, across.count, band):
        rows, cols = down[which * band + row], across[col]

        def operands(step: tk.Span) -> tuple[tk.Global, tk.Global]:
            return a[*batch, rows, step].cast(dtype), b[*batch, step, cols].cast(dtype)

        total = ker.zeros(tile.rows, tile.cols)
        for _, (a_tile, b_tile) in ker.pipeline(tk.blocks(a.shape[-1], depth), operands, stages=tile.stages):
            ker.mma(a_tile, b_tile, into=total)
        width = _STRIP if recipe.loads and ker.target.is_gpu else tile.cols
        strips = [
            _finished(
                ker,
                total[:, start : start + width],
                (*batch, rows, tk.Span(cols.start + start, width)),
                tensors,
                recipe,
                axes,
            )
            for start in range(0, tile.cols, width)
        ]
        for write, parts in zip(recipe.writes, zip(*strips, strict=True), strict=True):
            tensors[write.target.slot][*batch, rows, cols] = tk.concatenate(parts, 1) if len(parts) > 1 else parts[0]


def _finished(
    ker: tk.Block,
    total: tk.RegisterTile,
    place: tuple[Any, ...],
    tensors: Sequence[tk.Global],
    recipe: Recipe,
    axes: tuple[Axis, ...],
) -> list[tk.Tile]:
    """What the recipe stores, for a strip of the product's tile."""
    *batch, rows, cols = place

    @functools.cache
    def given(number: int) -> tk.Tile | None:
        step = recipe.steps[number]
        if step.op is not Ops.LOAD:
            return total if step.op is Ops.WMMA else None
        spans = zip(axes[-2:], (rows, cols), strict=True)
        key = [span if axis in step.argument.at.axes else tk.Span(0, 1) for axis, span in spans]
        return ker.load(tensors[step.argument.slot][*batch, *key])

    elements = Elements(recipe, total, dict(zip(axes, (*batch, rows.indices, cols.indices.T), strict=True)), given)
    return [elements.tile(write.value).cast(tensors[write.target.slot].dtype) for write in recipe.writes]
