"""The gradient of attend.py, to v, to the local logits, and to the queries and keys of each level. None but v's has the scale yet.

With a gate, `flows` get the sums of the logits' gradients: along each query's row, and negated, down each key's column.
"""

from __future__ import annotations

import math
from typing import Any

import tinytk as tk

from ..attention.sweeps import sweep_queries
from ..attention.tiles import head_span
from .gates import IN_BLOCK, plane
from .solve import square_indices
from .tiles import far_key_tiles, far_query_tiles, near_backward_launches
from .tree import Plan, places

NEAR_FLOWS = 4  # queries and keys, inside a block and at the lowest level


def _weights(plan: Plan, products: Any, lse: Any) -> Any:
    return tk.exp2(plan.logits(products) * plan.factor - lse)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_delta(
    ker: tk.Block, delta: tk.Global, o: tk.Global, do: tk.Global, cu_seqlens: tk.Global | None, *, plan: Plan
) -> None:
    for place, head in places(ker, plan, cu_seqlens, o, min(plan.block, 32), persistent=False):
        out, out_grads = (ker.load(place.of(x, head)[place.rows, head_span(o)], wide=True) for x in (o, do))
        delta[place.batch, head, place.slot] = (out * out_grads).sum(1)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_far_keys(
    ker: tk.Block,
    k_grads: tk.Global,
    far_dv: tk.Global,
    q_grads: tk.Global | None,
    flows: tk.Global | None,
    q_levels: tk.Global,
    k_levels: tk.Global,
    v: tk.Global,
    do: tk.Global,
    lse: tk.Global,
    delta: tk.Global,
    gates: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """For each tile of keys, one sweep over the queries that it meets at each level. `q_grads`, if given, is added to in any order."""
    dim, value_dims, dtype = k_levels.shape[-1], head_span(v), k_levels.dtype
    tile = ker.choose(*far_key_tiles(ker.target, plan.block, max(dim, value_dims.size), gates is not None))
    ker.launch(tile.warps)
    group = q_levels.shape[1] // k_levels.shape[1]

    for place, key_head in places(ker, plan, cu_seqlens, k_levels, tile.cols, costs="falling"):
        batch, value_grads = place.batch, ker.zeros(tile.cols, value_dims.size)
        with ker.fetch(place.of(v, key_head)[place.rows, value_dims].cast(dtype), stages=tile.held_stages) as values:
            for node in place.nodes(1):
                with ker.when(node.keys_meet):
                    right, cols, key_grads = node.sibling, node.rows(keys=True), ker.zeros(tile.cols, dim)
                    first_query = right.first_row(keys=False)
                    with ker.fetch(k_levels[batch, key_head, node.level, cols], stages=tile.held_stages) as keys:
                        for member in ker.range(group):
                            head = key_head * group + member
                            stats = [lse[batch, head], delta[batch, head]]
                            if gates is not None:
                                stats.append(gates[batch, head, plane(node.level)])
                                key_terms, flow = (
                                    ker.load(stats[-1][place.slot]),
                                    ker.zeros(tile.cols, tile.rows).sum(1, partial=True),
                                )

                            def softmax_backward(
                                products: Any,
                                weight_grads: Any,
                                _: tk.Span,
                                row_lse: tk.Tile,
                                row_delta: tk.Tile,
                                query_terms: tk.Tile | None = None,
                            ) -> tuple[Any, Any]:
                                weights = _weights(
                                    plan,
                                    products if query_terms is None else products + query_terms + key_terms,
                                    row_lse,
                                )
                                logit_grads = weights * (weight_grads - row_delta)
                                if query_terms is not None:
                                    flow.assign(flow - logit_grads.sum(1, partial=True))
                                return weights, logit_grads

                            sweep_queries(
                                ker,
                                tile,
                                key_grads,
                                value_grads,
                                keys,
                                values,
                                q_levels[batch, head, node.level, first_query:],
                                place.of(do, head)[right.first_token :, value_dims].cast(dtype),
                                [x[right.first_slot_token :] for x in stats],
                                right.spans(tile.rows),
                                softmax_backward,
                                None if q_grads is None else q_grads[batch, head, node.level - 1, first_query:],
                            )
                            if flows is not None:
                                flows[batch, head, node.level - 1, place.slot] = flow.sum(1)
                    k_grads[batch, key_head, node.level - 1, cols] = key_grads
        far_dv[batch, key_head, place.slot] = value_grads


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_far_queries(
    ker: tk.Block,
    q_grads: tk.Global,
    flows: tk.Global | None,
    q_levels: tk.Global,
    k_levels: tk.Global,
    v: tk.Global,
    do: tk.Global,
    lse: tk.Global,
    delta: tk.Global,
    gates: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """The queries' gradients in a pass of their own, which sums in a fixed order."""
    dim, value_dims, dtype = q_levels.shape[-1], head_span(v), k_levels.dtype
    tile = ker.choose(*far_query_tiles(ker.target, plan.block))
    ker.launch(tile.warps)

    for place, head in places(ker, plan, cu_seqlens, q_levels, tile.rows, costs="rising"):
        batch, key_head = place.batch, head // (q_levels.shape[1] // v.shape[1])
        row_lse, row_delta = (ker.load(x[batch, head, place.slot]) for x in (lse, delta))
        with ker.fetch(place.of(do, head)[place.rows, value_dims].cast(dtype)) as out_grads:
            for node in place.nodes(1):
                with ker.when(node.is_right):
                    left, rows, query_grads = node.sibling, node.rows(keys=False), ker.zeros(tile.rows, dim)
                    sources = [
                        k_levels[batch, key_head, node.level, left.first_row(keys=True) :],
                        place.of(v, key_head)[left.first_token :, value_dims].cast(dtype),
                    ]
                    if gates is not None:
                        terms = gates[batch, head, plane(node.level)]
                        query_terms, flow = (
                            ker.load(terms[place.slot]),
                            ker.zeros(tile.rows, tile.cols).sum(1, partial=True),
                        )
                        sources.append(terms[left.first_slot_token :])
                    with ker.fetch(q_levels[batch, head, node.level, rows]) as queries:
                        for _, (keys, values, *key_terms) in ker.pipeline(
                            left.spans(tile.cols), *sources, stages=tile.stages
                        ):
                            products, weight_grads = ker.mma(queries, keys.T), ker.mma(out_grads, values.T)
                            weights = _weights(
                                plan, products + query_terms + key_terms[0].T if key_terms else products, row_lse
                            )
                            logit_grads = weights * (weight_grads - row_delta)
                            ker.mma(logit_grads.cast(dtype), keys, into=query_grads)
                            if key_terms:
                                flow += logit_grads.sum(1, partial=True)
                    q_grads[batch, head, node.level - 1, rows] = query_grads
                    if flows is not None:
                        flows[batch, head, node.level - 1, place.slot] = flow.sum(1)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_near_backward(
    ker: tk.Block,
    dv: tk.Global,
    local_grad: tk.Global,
    q_grads: tk.Global,
    k_grads: tk.Global,
    flows: tk.Global | None,
    far_dv: tk.Global,
    local: tk.Global,
    q_levels: tk.Global,
    k_levels: tk.Global,
    v: tk.Global,
    do: tk.Global,
    lse: tk.Global,
    delta: tk.Global,
    gates: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """For each block of keys: its own queries, and if it is the first of its pair, the next block's. Scores are keys by queries."""
    dim, value_dims, dtype = k_levels.shape[-1], head_span(v), k_levels.dtype
    launch = ker.choose(*near_backward_launches(ker.target, plan.block, max(dim, value_dims.size)))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group, (key, query) = q_levels.shape[1] // k_levels.shape[1], square_indices(plan.block)

    for place, key_head in places(ker, plan, cu_seqlens, k_levels, costs="uneven"):

        def logit_grads(head: Any, index: Any, products: Any, in_block: bool) -> tk.RegisterTile:
            """Against the queries of block `index`. Adds to the values' gradient too."""
            slot, rows = place.slot_of(index), tk.Span(index * plan.block, plan.block)
            if gates is not None:
                terms = gates[batch, head, IN_BLOCK if in_block else plane(0)]
                products = products + (
                    ker.load(terms[None, slot]) + ker.load(terms[place.slot]) * (-1.0 if in_block else 1.0)
                )
            sources = place.of(do, head)[rows, value_dims].cast(dtype), lse[batch, head, slot], delta[batch, head, slot]
            with ker.fetch(*sources, stages=launch.stages) as (out_grads, row_lse, row_delta):
                weight_grads = ker.mma(values, out_grads.T)
                exponents = plan.logits(products) * plan.factor - row_lse.T
                weights = tk.exp2(tk.where(key <= query, exponents, -math.inf) if in_block else exponents)
                found: tk.RegisterTile = weights * (weight_grads - row_delta.T)
                ker.mma(weights.cast(dtype), out_grads, into=value_grads)
            if flows is not None:
                crossing = tk.where(key < query, found, 0.0) if in_block else found
                flows[batch, head, 2 * in_block, None, slot] = crossing.sum(0)
                flows[batch, head, 2 * in_block + 1, place.slot] = -crossing.sum(1)
            return found.cast(dtype)

        batch, node = place.batch, place.node(0)
        own = place.of(v, key_head)[place.rows, value_dims].cast(dtype), far_dv[batch, key_head, place.slot]
        with ker.fetch(*own, stages=launch.stages) as (values, far_tile):
            value_grads = ker.load(far_tile) * 1.0
            for member in ker.range(group):
                head = key_head * group + member
                with ker.fetch(local[batch, head, place.slot], stages=launch.stages) as local_tile:
                    products = ker.load(local_tile.T)
                local_grad[batch, head, place.slot] = logit_grads(head, place.index, products, in_block=True)
            with ker.when(node.keys_meet), ker.fetch(k_levels[batch, key_head, 0, node.rows(keys=True)]) as keys:
                key_grads = ker.zeros(plan.block, dim)
                for member in ker.range(group):
                    head = key_head * group + member
                    with ker.fetch(q_levels[batch, head, 0, node.rows(keys=False)]) as queries:
                        grads = ker.share(logit_grads(head, place.index + 1, ker.mma(keys, queries.T), in_block=False))
                        ker.mma(grads, queries, into=key_grads)
                    q_grads[batch, head, node.rows(keys=False)] = ker.mma(grads.T, keys)
                k_grads[batch, key_head, node.rows(keys=True)] = key_grads
        place.of(dv, key_head)[place.rows, value_dims] = value_grads
