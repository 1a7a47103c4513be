"""The template for a matrix product, with the element-wise work that follows it."""

from __future__ import annotations

from tinygrad.dtype import DType

import tinytk as tk

from ...kernels.matmul.order import Bands, summed
from ...kernels.matmul.tiles import Tiles, fallbacks
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond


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
    ker.launch(tile.warps, cluster=tile.cluster)
    *batches, m, n = (axis.size for axis in epilogue.axes)
    along = tk.blocks(a.shape[-1], tile.depth // 2 if dtype.itemsize == 4 and ker.target.is_gpu else tile.depth)
    bands = Bands(ker, tile, m, n, row_by_row=limit is not None)

    for batch, *job in bands.work(*batches):
        skip_beyond(ker, limit, dict(zip(epilogue.axes, (*batch, *job), strict=True)))
        rows, cols = bands.own_part(*job)
        loaded, rows = bands.moved_inside(rows)

        def operands(step: tk.Scalar) -> tuple[tk.Global, tk.Global]:
            return a[*batch, loaded, along[step]].cast(dtype), b[*batch, along[step], cols].cast(dtype)

        total, own_cols = summed(ker, tile, along.count, operands, cols)
        finish(ker, epilogue, total, (*batch, rows, own_cols))
