"""The kernels that join several new tokens to a cache. The boundary between the two is `position`.

The cached keys have already been carried to it. So the new queries are carried back to it, and meet them there in one
unmasked rectangle, as siblings in the tree do.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

import tinytk as tk

from ..attention.sweeps import LOG2_E, OnlineSoftmax, Operands, sweep_keys
from ..attention.tiles import Tiles, head_span
from ..matrices import identity
from ..sizes import ceildiv
from .groups import WY, Attention, T
from .step import Cache, clamped_position
from .tiles import row_launches, square_launches
from .tree import Extent, Plan, group_size, tree_kernel, whole_sequences

_ROWS = 32  # of a job that only moves or merges them
_SCAN = 512  # the gates of one step of a scan


class GateTerms(NamedTuple, Generic[T]):
    """The gate's part of a score, on either side of the boundary."""

    keys: T  # g_{j+1} + ... + g_{position-1}
    queries: T  # g_position + ... + g_i


def _boundary(
    ker: tk.Block, position: tk.Global, batch: tk.Scalar, cache: tk.Global, extent: Extent[tk.Global]
) -> tk.Scalar:
    return clamped_position(ker, position, batch, tk.maximum(cache.shape[2] - extent.length, 0))


@tree_kernel()
def path_new_values(
    ker: tk.Block, v: tk.Global, values: tk.Global, position: tk.Global, extent: Extent[tk.Global]
) -> None:
    """v = values[position : position + T], since the tree's kernels count tokens from 0."""
    dims = head_span(v)
    for batch, head, rows in ker.work(*v.shape[:2], tk.blocks(extent.length, _ROWS), persistent=False):
        now = _boundary(ker, position, batch, values, extent)
        v[batch, head, rows, dims] = ker.load(values[batch, head, now:][rows, dims], wide=True)


@tree_kernel()
def path_boundary_gates(
    ker: tk.Block,
    new_g: tk.Global,
    terms: GateTerms[tk.Global],
    g: tk.Global,
    position: tk.Global,
    extent: Extent[tk.Global],
) -> None:
    """new_g = g[position : position + T], and the terms. A job scans one head both ways from the boundary."""
    ker.launch(1)
    for batch, head in ker.work(*g.shape[:2], persistent=False):
        now = _boundary(ker, position, batch, g, extent)
        earlier = g[batch, head, :now]
        total = ker.zeros(1, 1)
        for span in ker.range(tk.blocks(now, _SCAN).reversed()):
            following = ker.load(earlier[None, tk.Span(span.start + 1, _SCAN)], wide=True) * 1.0
            terms.keys[batch, head, None, span] = following.cumsum(1, reverse=True) + total
            total += following.sum(1)

        later = g[batch, head, now : now + extent.length]
        total = ker.zeros(1, 1)
        for span in ker.range(tk.blocks(extent.length, _SCAN)):
            gates = ker.load(later[None, span], wide=True) * 1.0
            new_g[batch, head, None, span] = gates
            terms.queries[batch, head, None, span] = gates.cumsum(1) + total
            total += gates.sum(1)


@tree_kernel()
def path_carry_back(
    ker: tk.Block,
    queries: tk.Global,
    change: tk.Global,
    q_start: tk.Global,
    wy: WY[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """queries = q_start R^T, where R is the product of the earlier blocks. After the last block, change = R - I.

    A job walks one query head from the boundary, and extends R by each block: R -= (R u^T) w.
    """
    dims = tk.Span(0, wy.u.shape[-1])
    dtype = wy.u.dtype
    launch = ker.choose(*square_launches(ker.target, dims.size))
    ker.launch(launch.warps)
    group = group_size(q_start, wy.u)

    for place, head in whole_sequences(ker, plan, extent, q_start):
        key_head = head // group

        def block_at(index: tk.Scalar) -> tuple[tk.Global, ...]:
            slot = place.slot_of(index)
            there = place.batch, key_head, slot
            return q_start[place.batch, head, slot], wy.w[there], wy.u[there]

        product = identity(ker, dims.size)
        for index, (q, w, u) in ker.pipeline(ceildiv(extent.length, plan.block), block_at, stages=launch.stages):
            rounded = product.cast(dtype)
            queries[place.batch, head, place.slot_of(index)].T.store(ker.mma(rounded, q.T))
            along = ker.mma(rounded, u.T)
            ker.mma((-along).cast(dtype), w, into=product)
        with ker.when(head % group == 0):
            change[place.batch, key_head, dims] = product - identity(ker, dims.size)


@tree_kernel("partials")
def path_cached(
    ker: tk.Block,
    partials: Attention[tk.Global],
    queries: tk.Global,
    cache: Cache[tk.Global],
    terms: GateTerms[tk.Global] | None,
    position: tk.Global,
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """o = softmax(scale * (q k^T + the gate's terms)) v, over each split of the cached keys.

    A job is one block of queries and one split, as in split-K decoding. An empty split has a log-sum-exp of -inf.
    """
    batches, heads, splits = partials.o.shape[:3]
    dims = tk.Span(0, queries.shape[-1])
    value_dims = head_span(cache.values)
    launch = ker.choose(*row_launches(ker.target, plan.block, max(dims.size, value_dims.size)))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    tile = Tiles(plan.block, plan.block, launch.warps, launch.stages)
    group = group_size(queries, cache.keys)

    for batch, head, split, rows in ker.work(batches, heads, splits, tk.blocks(extent.length, tile.rows)):
        now = _boundary(ker, position, batch, cache.keys, extent)
        blocks: tk.Int = tk.blocks(now, tile.cols).count
        share = ker.let(ceildiv(blocks, splits) * tile.cols)
        first = split * share
        stop = ker.let(tk.minimum(first + share, now))

        def logits(products: tk.RegisterTile, cols: tk.Span) -> tk.RegisterTile:
            scores = products if terms is None else products + terms.keys[batch, head, :now][None, cols]
            return tk.where(now > cols.indices.T, plan.logits(scores), -math.inf)

        out = ker.zeros(tile.rows, value_dims.size)
        softmax = OnlineSoftmax(ker, tile, plan.factor)
        with ker.when(first < stop):
            operands = Operands(
                q=queries[batch, head, rows],
                k=cache.keys[batch, head // group, :now, dims].cast(queries.dtype),
                v=cache.values[batch, head // group, :now, value_dims].cast(partials.o.dtype),
            )
            sweep_keys(ker, tile, out, softmax, operands, tk.blocks(stop, tile.cols, start=first), logits)

        total = softmax.total.sum(1)
        lse = softmax.peak * plan.factor + tk.log2(total)
        if terms is not None:  # a query's term is the same for all these keys
            lse += ker.load(terms.queries[batch, head, : extent.length][rows]) * (plan.scale * LOG2_E)
        partials.lse[batch, head, split, rows] = lse
        partials.o[batch, head, split, rows] = out * tk.where(total == 0, 0, 1 / total)


@tree_kernel("partials")
def path_cached_merge(
    ker: tk.Block, o: tk.Global, own: Attention[tk.Global], partials: Attention[tk.Global], extent: Extent[tk.Global]
) -> None:
    """Merges the softmax over the new tokens with those over the cache's splits, by log-sum-exp."""
    dims = head_span(o)
    for batch, head, rows in ker.work(*o.shape[:2], tk.blocks(extent.length, _ROWS), persistent=False):
        out = ker.load(own.o[batch, head, rows, dims], wide=True) * 1.0
        peak = out.max(1).like(own.lse[batch, head, : extent.length][rows])
        total = peak.like(1.0)
        for split in ker.range(partials.o.shape[2]):
            there = batch, head, split, slice(extent.length)
            lse = peak.like(partials.lse[there][rows])
            highest = tk.maximum(peak, lse)
            decay = tk.exp2(peak - highest)
            share = tk.exp2(lse - highest)
            out.assign(out * decay + partials.o[there][rows, dims] * share)
            total.assign(total * decay + share)
            peak.assign(highest)
        o[batch, head, rows, dims] = out / total


@tree_kernel()
def path_next_cache(
    ker: tk.Block,
    next_keys: tk.Global,
    keys: tk.Global,
    change: tk.Global,
    new_keys: tk.Global,
    position: tk.Global,
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """next_keys = keys + keys (R - I) before the boundary, then the new tokens' own cache, then zeros.

    Only the change is rounded, and that of a few reflections is small. So many short steps lose little.
    """
    batches, heads, capacity, _ = keys.shape
    dims = tk.Span(0, change.shape[-1])
    launch = ker.choose(*row_launches(ker.target, plan.block, dims.size))
    ker.launch(launch.warps, occupancy=launch.occupancy)

    for batch, head, rows in ker.work(batches, heads, tk.blocks(capacity, plan.block)):
        now = _boundary(ker, position, batch, keys, extent)
        carried = ker.load(new_keys[batch, head, tk.Span(rows.start - now, rows.size), dims])
        with ker.when(rows.start < now), ker.fetch(change[batch, head, dims]) as change_tile:
            cached = ker.load(keys[batch, head, :now][rows, dims])
            carried += cached
            ker.mma(cached.cast(change.dtype), change_tile, into=carried)
        next_keys[batch, head, rows, dims] = carried
