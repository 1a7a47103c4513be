"""The templates for a product with many rows, whose weights are packed or are chosen for each row."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv

import tinytk as tk

from ...kernels.matmul.tiles import Tiles
from ..indices import Axis
from .epilogue import Epilogue, finish
from .limit import Limit, skip_beyond
from .unpacking import Chunk, Rows, Tensor, Unpacking, with_tables
from .weights import Dense, Key, with_expert

_SHARES = 8  # of an expert's rows, since a few experts may get most of them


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
    tiles = tk.blocks(m.size, tile.rows), tk.blocks(n.size, tile.cols)
    for *batch, rows, cols in ker.work(*(axis.size for axis in batches), *tiles):
        skip_beyond(ker, limit, dict(zip(epilogue.axes, (*batch, rows, cols), strict=True)))
        axes, exists = with_expert(key, dict(zip(batches, batch, strict=True)))
        total = _product(ker, a[*batch, rows], weights, {**axes, n: cols.indices}, n, dtype, tile)
        finish(ker, epilogue, total if key is None else tk.where(exists, total, 0), (*batch, rows, cols))


def grouped_product(
    ker: tk.Block,
    a: Rows[tk.Global],
    groups: Groups[tk.Global],
    weights: Dense[tk.Global] | Unpacking[tk.Global],
    epilogue: Epilogue[tk.Global],
    limit: Limit[tk.Scalar] | None,
    *,
    dtype: DType,
    tile: Tiles,
) -> None:
    """Each row of a @ its own expert's weights. A job gathers some rows of one expert, and scatters the results."""
    ker.launch(tile.warps, occupancy=_occupancy(ker.target, tile))
    m, n = epilogue.axes
    for share, group, cols in ker.work(
        min(_SHARES, ceildiv(m.size, tile.rows)), groups.experts.size + 1, tk.blocks(n.size, tile.cols)
    ):
        count = groups.counts[group].item()
        for start in ker.range(share * tile.rows, count, _SHARES * tile.rows):
            members = groups.members[group, :count][tk.Span(start, tile.rows)]
            if limit is not None and limit.digit.is_leading:  # the members are in order, so the first is the least
                skip_beyond(ker, limit, {m: members[0].item()})
            axes = {groups.experts: group, n: cols.indices}
            total = _product(ker, a.window({m: ker.load(members)}), weights, axes, n, dtype, tile)
            finish(ker, epilogue, tk.where(group < groups.experts.size, total, 0), (members, cols))


def _occupancy(target: tk.Target, tile: Tiles) -> int:
    return 2 if target.overlaps_products and tile.warps <= 4 else 1


def _product(
    ker: tk.Block,
    a: tk.Global,
    weights: Dense[tk.Global] | Unpacking[tk.Global],
    axes: Mapping[Axis, Any],
    cols: Axis,
    dtype: DType,
    tile: Tiles,
) -> tk.RegisterTile:
    """In `axes`, the columns' value is a column of indices."""
    depth, total = max(tile.depth * 2 // dtype.itemsize, 32), ker.zeros(tile.rows, tile.cols)
    if isinstance(weights, Unpacking):
        _add_unpacked(ker, total, a.cast(dtype), weights, axes, cols, math.gcd(weights.lane.size, depth), tile.stages)
        return total
    sources = a.cast(dtype).T, weights.window(axes).cast(dtype).T
    for _, (left, right) in ker.pipeline(tk.blocks(a.shape[1], depth), *sources, stages=tile.stages):
        ker.mma(left.T, right, into=total)
    return total


def _add_unpacked(
    ker: tk.Block,
    total: tk.RegisterTile,
    a: tk.Global,
    weights: Unpacking[tk.Global],
    axes: Mapping[Axis, Any],
    cols: Axis,
    depth: int,
    stages: int,
) -> None:
    """Threads unpack the next tile into one half of shared memory, while the tensor cores read the other."""
    weights = with_tables(ker, weights)
    halves = [ker.shared(total.shape[1], depth, a.dtype) for _ in range(2)]
    stream = ker.stream(tk.blocks(a.shape[1], depth), lambda step: a[:, step], stages=stages)
    for index in ker.range(weights.chunk.size):
        chunk = Chunk(ker, weights, {**axes, weights.chunk: index}, cols)
        for step, start in enumerate(range(0, weights.lane.size, depth)):
            halves[step % 2].store(chunk.weights(range(start, start + depth)))
            ker.sync()
            if step:
                stream.release()
            ker.mma(stream.take(), halves[step % 2].T, into=total)
        stream.release()
        if weights.lane.size // depth % 2:  # the next chunk starts with the half that is still being read
            ker.sync()
