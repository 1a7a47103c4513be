"""The softmax, in two parts. Near keys lie in a query's own pair of blocks, and far keys outside it.

At each level the queries of a right child meet the keys of its sibling in an unmasked rectangle, with the scores
s = q k^T + the gate's two terms.
"""

from __future__ import annotations

import math

import tinytk as tk

from ..attention.sweeps import OnlineSoftmax, Operands, sweep_keys
from ..attention.tiles import Tiles, head_span
from ..matrices import tril
from .gates import IN_BLOCK, plane
from .groups import Attended, Attention
from .tiles import far_tiles, row_launches
from .tree import Extent, Node, Plan, group_size, places, tree_kernel


@tree_kernel("attended.levels", "attended.gates")
def path_far(
    ker: tk.Block, far: Attention[tk.Global], attended: Attended[tk.Global], extent: Extent[tk.Global], *, plan: Plan
) -> None:
    """o = softmax(scale * s) v, over the keys that a query meets at levels 1 and up.

    A job is one tile of queries. It runs flash attention's loop at each level, with one online softmax for them all.
    """
    tile = ker.choose(*far_tiles(ker.target, plan.block, max(attended.levels.k.shape[-1], far.o.shape[3])))
    ker.launch(tile.warps, occupancy=tile.occupancy)

    for place, head in places(ker, plan, extent, far.o, tile.rows, costs="rising"):
        out = ker.zeros(tile.rows, far.o.shape[3])
        softmax = OnlineSoftmax(ker, tile, plan.factor)
        for node in place.nodes(1):
            _sweep_sibling(ker, tile, out, softmax, node, head, attended)
        total = softmax.total.sum(1)
        far.lse[place.at(head)] = softmax.peak * plan.factor + tk.log2(total)
        far.o[place.at(head)] = out * tk.where(total == 0, 0, 1 / total)


@tree_kernel("attended.levels", "attended.gates")
def path_near(
    ker: tk.Block,
    result: Attention[tk.Global],
    far: Attention[tk.Global],
    local: tk.Global,
    attended: Attended[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """The softmax over the diagonal, whose scores are tril(local), and over level 0; merged with `far` by log-sum-exp.

    A job is one block of queries, since these tiles are smaller than the best for flash attention's loop.
    """
    value_dims = head_span(attended.v)
    dtype = attended.levels.k.dtype
    launch = ker.choose(*row_launches(ker.target, plan.block, max(attended.levels.k.shape[-1], value_dims.size)))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    tile = Tiles(plan.block, plan.block, launch.warps, 1)
    group = group_size(result.o, attended.v)

    for place, head in places(ker, plan, extent, result.o, costs="uneven"):
        here = place.at(head)
        softmax = OnlineSoftmax(ker, tile, plan.factor)
        far_lse = ker.load(far.lse[here])
        own_values = place.of(attended.v, head // group)[place.rows, value_dims].cast(dtype)
        with ker.fetch(local[here], own_values, stages=launch.stages) as (local_tile, v):
            scores = ker.load(local_tile) * 1.0
            if attended.gates is not None:
                sums = attended.gates[place.batch, head, IN_BLOCK, place.slot]
                scores += ker.load(sums) - sums.T
            weights, _ = softmax.step(tril(plan.logits(scores), -math.inf))
            out = ker.mma(weights.cast(dtype), v)
        _sweep_sibling(ker, tile, out, softmax, place.node(0), head, attended)

        near_peak = softmax.peak * plan.factor
        peak = tk.maximum(near_peak, far_lse)
        near_share = tk.exp2(near_peak - peak)
        far_share = tk.exp2(far_lse - peak)
        total = softmax.total.sum(1) * near_share + far_share
        result.lse[here] = peak + tk.log2(total)
        with ker.fetch(far.o[here]) as far_o:
            merged = out * (near_share / total) + ker.load(far_o) * (far_share / total)
            place.of(result.o, head)[place.rows, value_dims] = merged


def _sweep_sibling(
    ker: tk.Block,
    tile: Tiles,
    out: tk.RegisterTile,
    softmax: OnlineSoftmax,
    node: Node,
    head: tk.Scalar,
    attended: Attended[tk.Global],
) -> None:
    """Adds the keys that the place's queries meet at this node, if there are any."""
    place = node.place
    left = node.sibling
    levels, v, gates = attended
    key_head = head // group_size(levels.q, levels.k)

    with ker.when(node.is_right):
        if gates is not None:
            terms = gates[place.batch, head, plane(node.level)]
            query_terms = ker.load(terms[place.slot])
            key_terms = terms[left.first_slot_token :]

        def logits(products: tk.RegisterTile, cols: tk.Span) -> tk.RegisterTile:
            scores = products if gates is None else products + query_terms + key_terms[None, cols]
            return place.plan.logits(scores)

        operands = Operands(
            q=levels.q[place.batch, head, node.level, node.query_rows],
            k=levels.k[place.batch, key_head, node.level, left.first_key_row :],
            v=place.of(v, key_head)[left.first_token :, head_span(v)].cast(levels.k.dtype),
        )
        sweep_keys(ker, tile, out, softmax, operands, left.spans(tile.cols), logits)
