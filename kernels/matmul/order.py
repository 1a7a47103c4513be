"""What every product kernel shares: the order of its jobs, the main loop, and the work that follows that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tinytk as tk

from ..sizes import at_least, ceildiv, clamped, is_one
from .tiles import Tiles

_BAND_ROWS = 8  # of tiles; a band has up to twice as many
_MOST_JOBS = 2**30  # of any launch
_STRIP = 32  # columns
_STORED_ROWS = 16  # that TMA stores for a warp at once. A tile that moves by any other number cannot use it


class Bands:
    """Jobs go down a band of rows before they move right, so that those running together share operands in L2.

    A job is a tile for each block of the cluster, unless the blocks divide the sum. The last band may be lower.
    """

    def __init__(self, ker: tk.Block, tile: Tiles, m: tk.Int, n: tk.Int, *, row_by_row: bool = False):
        self._ker, self._along, self._rows = ker, tile.along, m
        tall, wide = (ker.cluster.count if tile.along == axis else 1 for axis in ("rows", "cols"))
        self._down, self._across = tk.blocks(m, tile.rows * tall), tk.blocks(n, tile.cols * wide)
        bands = at_least(self._down.count // (_BAND_ROWS // tall), 1)
        height = 1 if row_by_row else at_least(ceildiv(self._down.count, bands), 1)
        self._height = height if isinstance(height, int) else ker.let(height)

    def work(self, *outer: tk.Int, wanted: tk.Scalar | None = None) -> Iterator[tuple[list[Any], tk.Span, tk.Span]]:
        """The kernel's jobs: their indices on the `outer` axes, their rows and their columns."""
        for job in self._ker.work(*outer, if_wanted(self._down.count * self._across.count, wanted)):
            *indices, number = job if outer else [job]
            yield indices, *self._job_at(number)

    def own_part(self, rows: tk.Span, cols: tk.Span) -> tuple[tk.Span, tk.Span]:
        """This block's tile of a job."""
        part = self._ker.cluster.part
        return part(rows) if self._along == "rows" else rows, part(cols) if self._along == "cols" else cols

    def moved_inside(self, rows: tk.Span) -> tuple[tk.Span, tk.Span]:
        """The rows of a tile to load, and to store.

        TMA is slow to fill rows past the end with zeros. So the last tile moves up until it overhangs by under
        `_STORED_ROWS`, and stores only the rows that are its own.
        """
        m, size = self._rows, rows.size
        fits = isinstance(m, int) and self._down.count * self._down.size - m < _STORED_ROWS
        if not self._ker.target.overlaps_products or fits:
            return rows, rows
        start = self._ker.let(tk.minimum(rows.start, at_least(ceildiv(m, _STORED_ROWS) * _STORED_ROWS - size, 0)))
        return tk.Span(start, size), tk.Span(start, size, low=rows.start)

    def _job_at(self, number: tk.Scalar) -> tuple[tk.Span, tk.Span]:
        """The limits never bind. They tell the language that 32 bits are enough."""
        let = self._ker.let
        number = tk.minimum(number, _MOST_JOBS)
        in_band = clamped(self._height * self._across.count, 1, _MOST_JOBS)
        top, place = let(tk.minimum(number // in_band * self._height, self._down.count)), let(number % in_band)
        height = self._height_at(top)
        return self._down[top + let(place % height)], self._across[let(tk.minimum(place // height, self._across.count))]

    def _height_at(self, top: tk.Scalar) -> tk.Int:
        """A constant where it can be, since that divides faster."""
        rows, height = self._down.count, self._height
        is_even = is_one(height) or (isinstance(rows, int) and isinstance(height, int) and rows % height == 0)
        return height if is_even else clamped(rows - top, 1, height)


def if_wanted(count: tk.Int, wanted: tk.Scalar | None) -> tk.Int:
    return count if wanted is None else tk.where(wanted != 0, count, 0)


def summed(
    ker: tk.Block,
    tile: Tiles,
    steps: tk.Int,
    operands: Callable[[tk.Scalar], tuple[tk.Global, tk.Global]],
    cols: tk.Span,
    add: Callable[[tk.RegisterTile, tk.SharedTile, tk.SharedTile, tk.Scalar], object] | None = None,
) -> tuple[tk.RegisterTile, tk.Span]:
    """The sum of each step's product, and its columns. `add(total, a, b, step)` replaces `total += a @ b`.

    Where a cluster divides the steps (split-K), each block ends with some of the columns, summed in a fixed order.
    """
    blocks = ker.cluster.count if tile.along == "depth" else 1
    first, count = share_of(ker, steps, ker.cluster.index, blocks)
    total = ker.zeros(tile.rows, tile.cols)
    for turn, (a, b) in ker.pipeline(count, lambda turn: operands(first + turn), stages=tile.stages):
        if add is None:
            ker.mma(a, b, into=total)
        else:
            add(total, a, b, first + turn)
    if blocks == 1:
        return total, cols
    width = tile.cols // blocks
    terms = ker.cluster.exchange([total[:, start : start + width] for start in range(0, tile.cols, width)])
    return sum(terms[1:], start=terms[0]), ker.cluster.part(cols)


def share_of(ker: tk.Block, steps: tk.Int, part: tk.Int, parts: tk.Int) -> tuple[tk.Int, tk.Int]:
    """The first step of one of `parts`, and its count."""
    if is_one(parts):
        return 0, steps
    share = ker.let(ceildiv(steps, parts))
    first = ker.let(tk.minimum(share * part, steps))
    return first, tk.minimum(share, steps - first)


def finished(
    ker: tk.Block,
    total: tk.RegisterTile,
    cols: tk.Span,
    finish: Callable[[tk.RegisterTile, tk.Span], Sequence[tk.Tile]],
    *,
    reads_tensors: bool,
) -> Sequence[tk.Tile]:
    """`finish(total, cols)`. Whole tiles of other tensors would not fit in registers, so it then goes by strips."""
    if not (reads_tensors and ker.target.is_gpu and total.shape[0] > 1 and cols.size % _STRIP == 0):
        return finish(total, cols)
    starts = range(0, cols.size, _STRIP)
    strips = [finish(total[:, start : start + _STRIP], tk.Span(cols.start + start, _STRIP)) for start in starts]
    return [tk.concatenate(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*strips, strict=True)]
