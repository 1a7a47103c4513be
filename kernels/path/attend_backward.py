"""The gradient of attend.py: to v, to the local scores, and to the queries and keys of each level.

Each rectangle, and each diagonal block, is flash attention's backward:

    p = exp(scale * s - lse)      dp = do v^T      ds = p * (dp - delta)
    dv = p^T do                   dk = ds^T q      dq = ds k

ds lacks a factor of the scale, which solve_backward.py and gates.py apply last. With a gate, the kernels also store
the margins of ds. A name that ends in _t is held transposed: keys by queries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import tinytk as tk

from ..attention.backward_sweeps import KeyBlock, Queries, sweep_queries
from ..attention.tiles import Tiles, head_span
from ..matrices import above, triu
from .gates import IN_BLOCK, plane
from .groups import Attended, Levels, T, Upstream
from .tiles import far_key_tiles, far_query_tiles, near_backward_launches
from .tree import Extent, Node, Place, Plan, group_size, places, query_heads, tree_kernel

NEAR_MARGINS = 4  # planes: the rows and the columns of level 0, then those of the diagonal


class FarKeyGrads(NamedTuple, Generic[T]):
    """The results of path_far_keys. All but v's have a plane for each level from 1 up."""

    k: T
    v: T
    q: T | None  # zeroed, and added to atomically
    margins: T | None


class FarQueryGrads(NamedTuple, Generic[T]):
    """The results of path_far_queries, with a plane for each level from 1 up."""

    q: T
    margins: T | None


class NearGrads(NamedTuple, Generic[T]):
    """The results of path_near_backward."""

    v: T  # the whole of it
    local: T
    level: Levels[T]  # level 0 alone
    margins: T | None


def _log_weights(plan: Plan, scores: tk.RegisterTile, lse: tk.Tile) -> tk.RegisterTile:
    """log2(p)."""
    return plan.logits(scores) * plan.factor - lse


@tree_kernel()
def path_delta(
    ker: tk.Block, delta: tk.Global, o: tk.Global, do: tk.Global, extent: Extent[tk.Global], *, plan: Plan
) -> None:
    """delta = rowsum(o * do). A job is a few rows."""
    for place, head in places(ker, plan, extent, o, min(plan.block, 32), persistent=False):
        o_tile = ker.load(place.of(o, head)[place.rows, head_span(o)], wide=True)
        do_tile = ker.load(place.of(do, head)[place.rows, head_span(o)], wide=True)
        delta[place.at(head)] = (o_tile * do_tile).sum(1)


@tree_kernel("attended.levels", "attended.gates", "grads.k", "grads.q", "grads.margins")
def path_far_keys(
    ker: tk.Block,
    grads: FarKeyGrads[tk.Global],
    attended: Attended[tk.Global],
    upstream: Upstream[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """dk = ds^T q at each level from 1 up, and dv = p^T do summed over them. If asked, dq += ds k, in any order.

    A job holds one tile of keys. At each level where they meet, it sweeps the sibling's queries, head by head.
    """
    levels, v, gates = attended
    dim = levels.k.shape[-1]
    value_dims = head_span(v)
    tile = ker.choose(*far_key_tiles(ker.target, plan.block, max(dim, value_dims.size), gated=gates is not None))
    ker.launch(tile.warps)

    for place, key_head in places(ker, plan, extent, levels.k, tile.cols, costs="falling"):
        dv = ker.zeros(tile.cols, value_dims.size)
        own_values = place.of(v, key_head)[place.rows, value_dims].cast(levels.k.dtype)
        with ker.fetch(own_values, stages=tile.held_stages) as values:
            for node in place.nodes(1):
                with ker.when(node.keys_meet):
                    dk = ker.zeros(tile.cols, dim)
                    own_keys = levels.k[place.batch, key_head, node.level, node.key_rows]
                    with ker.fetch(own_keys, stages=tile.held_stages) as keys:
                        held = KeyBlock(keys, values, dk, dv)
                        for head in query_heads(ker, key_head, group_size(levels.q, levels.k)):
                            _sweep_sibling_queries(ker, tile, held, node, head, attended, upstream, grads)
                    grads.k[place.batch, key_head, node.level - 1, node.key_rows] = dk
        grads.v[place.at(key_head)] = dv


def _sweep_sibling_queries(
    ker: tk.Block,
    tile: Tiles,
    held: KeyBlock,
    node: Node,
    head: tk.Scalar,
    attended: Attended[tk.Global],
    upstream: Upstream[tk.Global],
    grads: FarKeyGrads[tk.Global],
) -> None:
    """Adds to dk and dv the terms of one head's queries in the node's sibling."""
    place = node.place
    right = node.sibling
    levels, v, gates = attended
    stats = [upstream.lse[place.batch, head], upstream.delta[place.batch, head]]
    if gates is not None:
        terms = gates[place.batch, head, plane(node.level)]
        stats.append(terms)
        key_terms = ker.load(terms[place.slot])
        margin = ker.zeros(tile.cols, tile.rows).sum(1, partial=True)

    def softmax_backward(
        products_t: tk.RegisterTile, dp_t: tk.RegisterTile, _: tk.Span, row_stats: Sequence[tk.Tile]
    ) -> tuple[tk.RegisterTile, tk.RegisterTile]:
        lse, delta = row_stats[:2]
        scores_t = products_t if gates is None else products_t + row_stats[2] + key_terms
        p_t = tk.exp2(_log_weights(place.plan, scores_t, lse))
        ds_t = p_t * (dp_t - delta)
        if gates is not None:
            margin.assign(margin - ds_t.sum(1, partial=True))
        return p_t, ds_t

    queries = Queries(
        q=levels.q[place.batch, head, node.level, right.first_query_row :],
        do=place.of(upstream.do, head)[right.first_token :, head_span(v)].cast(levels.k.dtype),
        stats=[vector[right.first_slot_token :] for vector in stats],
        dq_sum=None if grads.q is None else grads.q[place.batch, head, node.level - 1, right.first_query_row :],
    )
    sweep_queries(ker, tile, held, queries, right.spans(tile.rows), softmax_backward)
    if grads.margins is not None:
        grads.margins[place.batch, head, node.level - 1, place.slot] = margin.sum(1)


class _QueryTile(NamedTuple):
    """What stays on the chip while path_far_queries walks up the tree."""

    do: tk.SharedTile
    lse: tk.RegisterTile
    delta: tk.RegisterTile


@tree_kernel("attended.levels", "attended.gates", "grads")
def path_far_queries(
    ker: tk.Block,
    grads: FarQueryGrads[tk.Global],
    attended: Attended[tk.Global],
    upstream: Upstream[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """dq = ds k at each level from 1 up, summed in a fixed order.

    A job holds one tile of queries. At each level where they meet, it sweeps the sibling's keys.
    """
    dtype = attended.levels.k.dtype
    tile = ker.choose(*far_query_tiles(ker.target, plan.block))
    ker.launch(tile.warps)

    for place, head in places(ker, plan, extent, grads.q, tile.rows, costs="rising"):
        lse = ker.load(upstream.lse[place.at(head)])
        delta = ker.load(upstream.delta[place.at(head)])
        with ker.fetch(place.of(upstream.do, head)[place.rows, head_span(attended.v)].cast(dtype)) as do:
            for node in place.nodes(1):
                with ker.when(node.is_right):
                    _sweep_sibling_keys(ker, tile, _QueryTile(do, lse, delta), node, head, attended, grads)


def _sweep_sibling_keys(
    ker: tk.Block,
    tile: Tiles,
    held: _QueryTile,
    node: Node,
    head: tk.Scalar,
    attended: Attended[tk.Global],
    grads: FarQueryGrads[tk.Global],
) -> None:
    """Stores the place's dq and margins at this node's level."""
    place = node.place
    left = node.sibling
    levels, v, gates = attended
    key_head = head // group_size(levels.q, levels.k)
    dtype = levels.k.dtype

    dq = ker.zeros(tile.rows, levels.q.shape[-1])
    sources = [
        levels.k[place.batch, key_head, node.level, left.first_key_row :],
        place.of(v, key_head)[left.first_token :, head_span(v)].cast(dtype),
    ]
    if gates is not None:
        terms = gates[place.batch, head, plane(node.level)]
        sources.append(terms[left.first_slot_token :])
        query_terms = ker.load(terms[place.slot])
        margin = ker.zeros(tile.rows, tile.cols).sum(1, partial=True)

    with ker.fetch(levels.q[place.batch, head, node.level, node.query_rows]) as queries:
        for _, tiles in ker.pipeline(left.spans(tile.cols), *sources, stages=tile.stages):
            keys, values = tiles[:2]
            products = ker.mma(queries, keys.T)
            dp = ker.mma(held.do, values.T)
            scores = products if gates is None else products + query_terms + tiles[2].T
            p = tk.exp2(_log_weights(place.plan, scores, held.lse))
            ds = p * (dp - held.delta)
            ker.mma(ds.cast(dtype), keys, into=dq)
            if gates is not None:
                margin += ds.sum(1, partial=True)
    grads.q[place.batch, head, node.level - 1, node.query_rows] = dq
    if grads.margins is not None:
        grads.margins[place.batch, head, node.level - 1, place.slot] = margin.sum(1)


@tree_kernel("attended.levels", "attended.gates", "grads.margins")
def path_near_backward(
    ker: tk.Block,
    grads: NearGrads[tk.Global],
    far_dv: tk.Global,
    local: tk.Global,
    attended: Attended[tk.Global],
    upstream: Upstream[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """On the diagonal dlocal = ds. At level 0, dk = ds^T q and dq = ds k. Both add p^T do to `far_dv`, to finish dv.

    A job holds one block of keys. It takes that block's queries, and if it is the first of its pair, the next block's.
    """
    levels = attended.levels
    dim = levels.k.shape[-1]
    value_dims = head_span(attended.v)
    launch = ker.choose(*near_backward_launches(ker.target, plan.block, max(dim, value_dims.size)))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = group_size(levels.q, levels.k)

    for place, key_head in places(ker, plan, extent, levels.k, costs="uneven"):
        leaf = place.node(0)
        own_values = place.of(attended.v, key_head)[place.rows, value_dims].cast(levels.k.dtype)
        with ker.fetch(own_values, far_dv[place.at(key_head)], stages=launch.stages) as (values, far_dv_tile):
            dv = ker.load(far_dv_tile) * 1.0
            softmax = _NearSoftmax(ker, place, launch.stages, values, dv, upstream, attended.gates, grads.margins)

            for head in query_heads(ker, key_head, group):
                with ker.fetch(local[place.at(head)], stages=launch.stages) as local_tile:
                    local_t = ker.load(local_tile.T)
                grads.local[place.at(head)] = softmax.backward(head, local_t, diagonal=True)

            with ker.when(leaf.keys_meet), ker.fetch(levels.k[place.batch, key_head, 0, leaf.key_rows]) as keys:
                dk = ker.zeros(plan.block, dim)
                for head in query_heads(ker, key_head, group):
                    with ker.fetch(levels.q[place.batch, head, 0, leaf.query_rows]) as queries:
                        ds_t = ker.share(softmax.backward(head, ker.mma(keys, queries.T), diagonal=False))
                        ker.mma(ds_t, queries, into=dk)
                    grads.level.q[place.batch, head, leaf.query_rows] = ker.mma(ds_t.T, keys)
                grads.level.k[place.batch, key_head, leaf.key_rows] = dk
        place.of(grads.v, key_head)[place.rows, value_dims] = dv


@dataclass(frozen=True, eq=False)
class _NearSoftmax:
    """The softmax between the keys at `place` and one block of queries: their own, on the diagonal, or the next."""

    ker: tk.Block
    place: Place
    stages: int
    values: tk.SharedTile
    dv: tk.RegisterTile
    upstream: Upstream[tk.Global]
    gates: tk.Global | None
    margins: tk.Global | None

    def backward(self, head: tk.Scalar, products_t: tk.RegisterTile, *, diagonal: bool) -> tk.RegisterTile:
        """Adds p^T do to dv, stores the margins, and returns ds^T, rounded."""
        ker, place, plan = self.ker, self.place, self.place.plan
        dtype = self.values.dtype
        index = place.index if diagonal else place.index + 1
        queries = place.slot_of(index)
        rows = tk.Span(index * plan.block, plan.block)

        scores_t = self._gated(head, queries, products_t, diagonal)
        sources = (
            place.of(self.upstream.do, head)[rows, tk.Span(0, self.values.shape[1])].cast(dtype),
            self.upstream.lse[place.batch, head, queries],
            self.upstream.delta[place.batch, head, queries],
        )
        with ker.fetch(*sources, stages=self.stages) as (do, lse, delta):
            dp_t = ker.mma(self.values, do.T)
            log_p_t = _log_weights(plan, scores_t, lse.T)
            p_t = tk.exp2(triu(log_p_t, -math.inf) if diagonal else log_p_t)
            ds_t = p_t * (dp_t - delta.T)
            ker.mma(p_t.cast(dtype), do, into=self.dv)
        self._store_margins(head, queries, ds_t, diagonal)
        return ds_t.cast(dtype)

    def _gated(self, head: tk.Scalar, queries: tk.Span, products_t: tk.RegisterTile, diagonal: bool) -> tk.RegisterTile:
        if self.gates is None:
            return products_t
        terms = self.gates[self.place.batch, head, IN_BLOCK if diagonal else plane(0)]
        query_terms = self.ker.load(terms[None, queries])
        key_terms = self.ker.load(terms[self.place.slot]) * (-1.0 if diagonal else 1.0)  # running sums are subtracted
        return products_t + (query_terms + key_terms)

    def _store_margins(self, head: tk.Scalar, queries: tk.Span, ds_t: tk.RegisterTile, diagonal: bool) -> None:
        if self.margins is None:
            return
        gated_t = above(ds_t) if diagonal else ds_t  # a token's score with itself has no gate in it
        first_plane = 2 if diagonal else 0
        self.margins[self.place.batch, head, first_plane, None, queries] = gated_t.sum(0)
        self.margins[self.place.batch, head, first_plane + 1, self.place.slot] = -gated_t.sum(1)
