"""The plain product's two kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad import Tensor
from tinygrad.dtype import DType

import tinytk as tk

from ..sizes import EVERY_AXIS, at_least
from .order import Bands, if_wanted, share_of, summed
from .tiles import Tiles, fallbacks

_SUM_ELEMENTS = 1024  # of a tile of product_sum
_AT_ONCE = 4  # parts that it loads together


def operations(c: tk.Output, a: Tensor, b: Tensor, *_: object, **__: object) -> int:
    return 2 * math.prod(a.max_shape) * b.max_shape[-1]


@tk.kernel(independent=1, runtime=EVERY_AXIS, operations=operations)
def product(
    ker: tk.Block,
    c: tk.Global,
    a: tk.Global,
    b: tk.Global,
    wanted: tk.Scalar | None,
    *,
    dtype: DType,
    tile: Tiles,
    sums_batch: bool,
) -> None:
    """c = a @ b, multiplied in `dtype` and summed in float32. The operands may be padded with zeros.

    A job keeps one tile of c in registers while tiles of a and b arrive through a pipeline along the depth.
    For split-K, c has an axis of parts before its rows, and each sums its own share of the steps. With `sums_batch`
    the steps also run through the operands' batches.
    """
    tile = ker.choose(*fallbacks(ker.target, tile))
    ker.launch(tile.warps, cluster=tile.cluster)
    batches = () if sums_batch else a.shape[:-2]
    is_split = len(c.shape) > len(batches) + 2
    parts = c.shape[-3] if is_split else 1
    along = tk.blocks(a.shape[-1], tile.depth)
    steps = along.count * math.prod(a.shape[:-2]) if sums_batch else along.count
    bands = Bands(ker, tile, *c.shape[-2:])

    for (*batch, part), *job in bands.work(*batches, parts, wanted=wanted):
        rows, cols = bands.own_part(*job)
        loaded, rows = bands.moved_inside(rows)
        first, count = share_of(ker, steps, part, parts)

        def operands(turn: tk.Scalar) -> tuple[tk.Global, tk.Global]:
            *matrix, step = (
                _digits(first + turn, [*a.shape[:-2], along.count]) if sums_batch else (*batch, first + turn)
            )
            return a[*matrix, loaded, along[step]].cast(dtype), b[*matrix, along[step], cols].cast(dtype)

        total, own_cols = summed(ker, tile, count, operands, cols)
        c[*batch, *[part] * is_split, rows, own_cols] = total


@tk.kernel(independent=1, runtime=EVERY_AXIS)
def product_sum(ker: tk.Block, c: tk.Global, partial: tk.Global, wanted: tk.Scalar | None, *, width: int) -> None:
    """c = the sum over p of partial[..., p, :, :].

    Split-K's reduction. A block adds one tile's parts in a fixed order, so every run gives the same bits.
    """
    *batches, parts, m, n = partial.shape
    tiles = tk.blocks(if_wanted(m, wanted), _SUM_ELEMENTS // width), tk.blocks(n, width)
    for *batch, rows, cols in ker.work(*batches, *tiles, persistent=False):
        total = ker.zeros(rows.size, cols.size, wide=4)
        for group in ker.range(tk.blocks(parts, _AT_ONCE)):
            terms = [ker.load(partial[*batch, group.start + i, rows, cols], wide=4) for i in range(_AT_ONCE)]
            total.assign(sum(terms, start=total))
        c[*batch, rows, cols] = total


def _digits(number: tk.Scalar, counts: Sequence[tk.Int]) -> list[tk.Scalar]:
    *slower, fastest = (at_least(count, 1) for count in counts)
    return [*_digits(number // fastest, slower), number % fastest] if slower else [number]
