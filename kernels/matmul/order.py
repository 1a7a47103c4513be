"""The order of a product's jobs, and the work that follows each. `accelerate()` shares the second."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tinytk as tk

_BAND_BITS = 4  # a band has up to 2 ** this rows of tiles
_STRIP = 32  # columns


class Bands:
    """Jobs go down a band of rows before they move right, so that those running together share operands in L2."""

    def __init__(self, ker: tk.Block, down: tk.Blocks, across: tk.Blocks):
        self._down, self._across = down, across
        self._bits = ker.let(sum(down.count % 2**bits == 0 for bits in range(1, _BAND_BITS + 1)))
        self.count, self.places = down.count >> self._bits, across.count << self._bits

    def tile_at(self, band: tk.Scalar, place: tk.Scalar) -> tuple[tk.Span, tk.Span]:
        row_in_band = place & (1 << self._bits) - 1
        return self._down[(band << self._bits) + row_in_band], self._across[place >> self._bits]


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
