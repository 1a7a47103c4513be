"""matmul's two kernels."""

from __future__ import annotations

import math

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv, round_up

import tinytk as tk

from ..checks import power_of_two_from
from .tiles import matmul_tiles

_BAND = 16  # rows of tiles
_SUM_ELEMENTS, _WIDEST_SUM = 1024, 256  # of a tile of product_sum


@tk.kernel(independent=1)
def product(ker: tk.Block, c: tk.Global, a: tk.Global, b: tk.Global, *, dtype: DType, parts: int = 1) -> None:
    """c = a @ b, multiplied in `dtype` and summed in float32. The operands may be padded with zeros.

    A job keeps one tile of c in registers while tiles of a and b arrive through a pipeline along the depth. Jobs go
    down a band of rows before they move right (grouped order), so that those running together share operands in L2.

    With several `parts` (split-K), c has an axis for them before its rows, and each sums its own share of the depth.
    """
    *batches, _, depth = a.shape
    m, n = c.shape[-2:]
    tile = ker.choose(*matmul_tiles(ker.target, math.prod(batches) * parts, m, n))
    ker.launch(tile.warps)
    share = round_up(ceildiv(depth, parts), tile.depth)
    band_size = math.gcd(ceildiv(m, tile.rows), _BAND)
    bands = tk.blocks(m, band_size * tile.rows)

    for *batch, part, band, cols, row_in_band in ker.work(*batches, parts, bands, tk.blocks(n, tile.cols), band_size):
        rows = tk.Span(band.start + row_in_band * tile.rows, tile.rows)
        total = ker.zeros(tile.rows, tile.cols)
        steps = tk.blocks(tk.minimum((part + 1) * share, depth), tile.depth, start=part * share)
        a_panel = a[*batch, rows].cast(dtype).T  # a pipeline steps along the first axis
        b_panel = b[*batch, :, cols].cast(dtype)
        for _, (a_tile, b_tile) in ker.pipeline(steps, a_panel, b_panel, stages=tile.stages):
            ker.mma(a_tile.T, b_tile, into=total)
        matrix = (*batch, part) if parts > 1 else batch
        c[*matrix, rows, cols] = total


@tk.kernel(independent=1)
def product_sum(ker: tk.Block, c: tk.Global, partial: tk.Global) -> None:
    """c = the sum over p of partial[..., p, :, :].

    Split-K's reduction. A block adds one tile's parts in a fixed order, so every run gives the same bits.
    """
    *batches, parts, m, n = partial.shape
    width = min(power_of_two_from(n), _WIDEST_SUM)
    height = _SUM_ELEMENTS // width
    for *batch, rows, cols in ker.work(*batches, tk.blocks(m, height), tk.blocks(n, width), persistent=False):
        terms = [ker.load(partial[*batch, part, rows, cols], wide=4) for part in range(parts)]
        c[*batch, rows, cols] = sum(terms[1:], start=terms[0])
