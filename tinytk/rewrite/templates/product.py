"""The template for a matrix product, with the element-wise work that follows it."""

from __future__ import annotations

from tinygrad.dtype import DType

import tinytk as tk

from ...kernels.matmul.tiles import Tiles, fallbacks
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond

_BAND_BITS = 4  # a band has up to 2 ** this rows of tiles


def fused_product(
    ker: tk.Block,
    a: tk.Global,
    b: tk.Global,
    epilogue: Epilogue[tk.Global],
    limit: Limit[tk.Scalar] | None,
    *,
    dtype: DType,
    tile: Tiles,
) -> None:
    """a @ b in `dtype`, as matmul's kernel takes it. With a limit there are no bands, so the real jobs come first."""
    tile = ker.choose(*fallbacks(ker.target, tile))
    ker.launch(tile.warps)
    *batches, m, n = (axis.size for axis in epilogue.axes)
    down, across = tk.blocks(m, tile.rows), tk.blocks(n, tile.cols)
    depth = tile.depth // 2 if dtype.itemsize == 4 and ker.target.is_gpu else tile.depth
    band = 1 if limit else max(2**bits for bits in range(_BAND_BITS + 1) if down.count % 2**bits == 0)
    for *batch, which, col, row in ker.work(*batches, down.count // band, across.count, band):
        rows, cols = down[which * band + row], across[col]
        skip_beyond(ker, limit, dict(zip(epilogue.axes, (*batch, rows, cols), strict=True)))

        def operands(step: tk.Span) -> tuple[tk.Global, tk.Global]:
            return a[*batch, rows, step].cast(dtype), b[*batch, step, cols].cast(dtype)

        total = ker.zeros(tile.rows, tile.cols)
        for _, (a_tile, b_tile) in ker.pipeline(tk.blocks(a.shape[-1], depth), operands, stages=tile.stages):
            ker.mma(a_tile, b_tile, into=total)
        finish(ker, epilogue, total, (*batch, rows, cols))
