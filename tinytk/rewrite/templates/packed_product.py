"""The templates for a product with many rows, whose weights are unpacked on their way to the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from tinygrad.dtype import DType

import tinytk as tk

from ...kernels.matmul.tiles import Tiles
from ..indices import Axis
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond
from .unpacking import Chunk, Rows, Tensor, Unpacking
from .weights import Key, with_expert


class Groups(NamedTuple, Generic[Tensor]):
    """For each expert, and then for the keys out of range: a count, and that many rows."""

    experts: Axis
    counts: Tensor
    members: Tensor


def packed_product(
    ker: tk.Block,
    a: tk.Global,
    weights: Unpacking[tk.Global],
    key: Key[tk.Global] | None,
    epilogue: Epilogue[tk.Global],
    limit: Limit[tk.Scalar] | None,
    *,
    dtype: DType,
    tile: Tiles,
) -> None:
    """a @ weights, in `dtype`."""
    ker.launch(tile.warps, occupancy=_occupancy(ker.target, tile))
    *batches, m, n = epilogue.axes
    multiplier = _Multiplier(ker, weights, n, dtype, tile)
    tiles = tk.blocks(m.size, tile.rows), tk.blocks(n.size, tile.cols)
    for *batch, rows, cols in ker.work(*(axis.size for axis in batches), *tiles):
        skip_beyond(ker, limit, dict(zip(epilogue.axes, (*batch, rows, cols), strict=True)))
        axes, exists = with_expert(key, dict(zip(batches, batch, strict=True)))
        total = multiplier.product(a[*batch, rows], axes, cols)
        finish(ker, epilogue, total if key is None else tk.where(exists, total, 0), (*batch, rows, cols))


def grouped_product(
    ker: tk.Block,
    a: Rows[tk.Global],
    groups: Groups[tk.Global],
    weights: Unpacking[tk.Global],
    epilogue: Epilogue[tk.Global],
    limit: Limit[tk.Scalar] | None,
    *,
    dtype: DType,
    tile: Tiles,
) -> None:
    """Each row of a @ its own expert's weights. A job gathers all the rows of one expert, and scatters the results."""
    ker.launch(tile.warps, occupancy=_occupancy(ker.target, tile))
    m, n = epilogue.axes
    multiplier = _Multiplier(ker, weights, n, dtype, tile)
    for group, cols in ker.work(groups.experts.size + 1, tk.blocks(n.size, tile.cols)):
        count = groups.counts[group].item()
        for part in ker.range(tk.blocks(count, tile.rows)):
            members = groups.members[group, :count][part]
            if limit is not None and limit.digit.is_leading:  # the members are in order, so the first is the least
                skip_beyond(ker, limit, {m: members[0].item()})
            total = multiplier.product(a.window({m: ker.load(members)}), {groups.experts: group}, cols)
            finish(ker, epilogue, tk.where(group < groups.experts.size, total, 0), (members, cols))


def _occupancy(target: tk.Target, tile: Tiles) -> int:
    return 2 if target.overlaps_products and tile.warps <= 4 else 1


class _Multiplier:
    """Threads unpack the next tile into one half of shared memory, while the tensor cores read the other."""

    def __init__(self, ker: tk.Block, weights: Unpacking[tk.Global], cols: Axis, dtype: DType, tile: Tiles):
        self._ker, self._weights, self._cols, self._dtype, self._tile = ker, weights, cols, dtype, tile
        self._depth = math.gcd(weights.lane.size, max(tile.depth * 2 // dtype.itemsize, 32))

    def product(self, a: tk.Global, axes: Mapping[Axis, Any], cols: tk.Span) -> tk.RegisterTile:
        ker, weights, tile, depth = self._ker, self._weights, self._tile, self._depth
        axes = {**axes, self._cols: cols.indices}
        if weights.rows is not None:
            ker.prefetch(weights.rows.window(axes))
        halves = [ker.shared(tile.cols, depth, self._dtype) for _ in range(2)]
        stream = ker.stream(tk.blocks(a.shape[1], depth), lambda step: a[:, step].cast(self._dtype), stages=tile.stages)
        total = ker.zeros(tile.rows, tile.cols)
        for index in ker.range(weights.chunk.size):
            chunk = Chunk(ker, weights, {**axes, weights.chunk: index}, self._cols)
            for step, start in enumerate(range(0, weights.lane.size, depth)):
                halves[step % 2].store(chunk.weights(range(start, start + depth)))
                ker.sync()
                if step:
                    stream.release()
                ker.mma(stream.take(), halves[step % 2].T, into=total)
            stream.release()
            if weights.lane.size // depth % 2:  # the next chunk starts with the half that is still being read
                ker.sync()
        return total
