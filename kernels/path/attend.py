"""The softmax, in two parts. Far keys lie outside a query's pair of blocks and take flash attention's loop; near keys take small tiles."""

from __future__ import annotations

import math
from typing import Any

import tinytk as tk

from ..attention.sweeps import OnlineSoftmax, sweep_keys
from ..attention.tiles import Tiles, head_span
from .gates import IN_BLOCK, plane
from .solve import square_indices
from .tiles import far_tiles, row_launches
from .tree import Node, Place, Plan, places


def _sweep_sibling(
    ker: tk.Block,
    tile: Tiles,
    out: tk.RegisterTile,
    softmax: OnlineSoftmax,
    place: Place,
    node: Node,
    head: Any,
    q_levels: tk.Global,
    k_levels: tk.Global,
    v: tk.Global,
    gates: tk.Global | None,
) -> None:
    """Adds the keys that the place's queries meet at this node, if there are any."""
    batch, key_head, left = place.batch, head // (q_levels.shape[1] // v.shape[1]), node.sibling
    with ker.when(node.is_right):
        terms = None if gates is None else gates[batch, head, plane(node.level)]
        query_terms = None if terms is None else ker.load(terms[place.slot])

        def logits(products: tk.RegisterTile, cols: tk.Span) -> tk.RegisterTile:
            return place.plan.logits(
                products if terms is None else products + query_terms + terms[left.first_slot_token :][None, cols]
            )

        sweep_keys(
            ker,
            tile,
            out,
            softmax,
            q_levels[batch, head, node.level, node.rows(keys=False)],
            k_levels[batch, key_head, node.level, left.first_row(keys=True) :],
            place.of(v, key_head)[left.first_token :, head_span(v)].cast(k_levels.dtype),
            left.spans(tile.cols),
            logits,
        )


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_far(
    ker: tk.Block,
    far_o: tk.Global,
    far_lse: tk.Global,
    q_levels: tk.Global,
    k_levels: tk.Global,
    v: tk.Global,
    gates: tk.Global | None,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """Attention over every level but the lowest. Log-sum-exps are in base 2."""
    tile = ker.choose(*far_tiles(ker.target, plan.block))
    ker.launch(tile.warps)

    for place, head in places(ker, plan, cu_seqlens, q_levels, tile.rows, costs="rising"):
        out, softmax = ker.zeros(tile.rows, far_o.shape[3]), OnlineSoftmax(ker, tile, plan.factor)
        for node in place.nodes(1):
            _sweep_sibling(ker, tile, out, softmax, place, node, head, q_levels, k_levels, v, gates)
        total = softmax.total.sum(1)
        far_lse[place.batch, head, place.slot] = softmax.peak * plan.factor + tk.log2(total)
        far_o[place.batch, head, place.slot] = out * tk.where(total == 0, 0, 1 / total)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_near(
    ker: tk.Block,
    o: tk.Global,
    lse: tk.Global,
    q: tk.Global,
    k: tk.Global,
    v: tk.Global,
    w: tk.Global,
    beta: tk.Global,
    g: tk.Global | None,
    cu_seqlens: tk.Global | None,
    far_o: tk.Global,
    far_lse: tk.Global,
    local: tk.Global,
    q_levels: tk.Global,
    k_levels: tk.Global,
    gates: tk.Global | None,
    w_kept: tk.Global,
    u: tk.Global,
    z: tk.Global,
    inverse_high: tk.Global,
    inverse_low: tk.Global,
    *,
    plan: Plan,
    deterministic: bool,
) -> None:
    """Attention inside each block and at the lowest level, merged with the far part.

    The whole op's gradient hangs on this kernel, so it also takes arguments that only backward reads.
    """
    value_dims, dtype = head_span(v), k_levels.dtype
    launch = ker.choose(*row_launches(ker.target, plan.block, max(k_levels.shape[4], value_dims.size)))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    tile, (row, col) = Tiles(plan.block, plan.block, launch.warps, 1), square_indices(plan.block)

    for place, head in places(ker, plan, cu_seqlens, q, costs="uneven"):
        here, softmax = (place.batch, head, place.slot), OnlineSoftmax(ker, tile, plan.factor)
        far_log, own_values = (
            ker.load(far_lse[here]),
            place.of(v, head // (q.shape[1] // v.shape[1]))[place.rows, value_dims].cast(dtype),
        )
        with ker.fetch(local[here], own_values, stages=launch.stages) as (local_tile, values):
            products = ker.load(local_tile) * 1.0
            if gates is not None:
                sums = gates[place.batch, head, IN_BLOCK, place.slot]
                products += ker.load(sums) - sums.T
            weights, _ = softmax.step(tk.where(row >= col, plan.logits(products), -math.inf))
            out = ker.mma(weights.cast(dtype), values)
        _sweep_sibling(ker, tile, out, softmax, place, place.node(0), head, q_levels, k_levels, v, gates)

        near_log = softmax.peak * plan.factor
        peak = tk.maximum(near_log, far_log)
        near_share, far_share = tk.exp2(near_log - peak), tk.exp2(far_log - peak)
        total = softmax.total.sum(1) * near_share + far_share
        lse[here] = peak + tk.log2(total)
        with ker.fetch(far_o[here]) as far_tile:
            place.of(o, head)[place.rows, value_dims] = out * (near_share / total) + ker.load(far_tile) * (
                far_share / total
            )
