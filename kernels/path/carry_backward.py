"""The gradient of carry.py: queries' and keys' gradients come down the tree, and so do those of the nodes' products."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, NamedTuple

import tinytk as tk

from ..matrices import split
from .groups import WY, Levels, T
from .tiles import descend_launches, row_launches, square_launches
from .tree import Extent, Node, Plan, group_size, places, query_heads, tree_kernel


class MeetingGrads(NamedTuple, Generic[T]):
    """What attention gave the queries, or the keys, where they met."""

    far: T  # at each level from 1 up
    near: T  # at level 0


@tree_kernel("crossed_grads", "met.far")
def path_carry_backward(
    ker: tk.Block,
    leaf_grads: tk.Global,
    crossed_grads: tk.Global,
    met: MeetingGrads[tk.Global],
    products: tk.Global,
    extent: Extent[tk.Global],
    *,
    plan: Plan,
    keys: bool,
) -> None:
    """At each level where they meet:   dq = dq_met + dq_crossed R,   or for the `keys`,   dk = dk_met + dk_crossed R^T.

    R is the sibling's product, and the crossed gradient is the one from the levels above. A job walks one block down
    from the root. It stores each crossed gradient, from which R's own follows, and ends with dq_start or dk_end.
    """
    dim = leaf_grads.shape[-1]
    launch = ker.choose(*row_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = group_size(leaf_grads, products)

    for place, head in places(ker, plan, extent, leaf_grads, costs="uneven"):
        grads = ker.zeros(plan.block, dim)
        for node in place.nodes(downward=True):
            rows = node.key_rows if keys else node.query_rows
            with ker.when(node.keys_meet if keys else node.is_right):
                crossed = grads.cast(products.dtype)
                with ker.when(node.level > 0):
                    grads.assign(met.far[place.batch, head, node.level - 1, rows])
                with ker.when(node.level == 0):
                    grads.assign(met.near[place.batch, head, rows])
                with ker.when(node.sibling.is_crossed):
                    crossed_grads[place.batch, head, node.level, rows] = crossed
                    sibling = products[place.batch, head // group, node.sibling.number]
                    with ker.fetch(sibling, stages=launch.stages) as product:
                        ker.mma(crossed, product.T if keys else product, into=grads)
        leaf_grads[place.at(head)] = grads


@tree_kernel("levels", "crossed_grads")
def path_products_backward(
    ker: tk.Block,
    product_grads: tk.Global,
    levels: Levels[tk.Global],
    crossed_grads: Levels[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """What a node's R gets from its sibling crossing it: k^T dk_crossed in a right child, dq_crossed^T q in a left one.

    The job at a node's first block streams the sibling's tokens, and for queries, every head of the group.
    """
    dim = levels.k.shape[-1]
    launch = ker.choose(*square_launches(ker.target, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)

    def add_product(total: tk.RegisterTile, left: tk.Global, right: tk.Global, spans: tk.Blocks) -> None:
        for _, (left_tile, right_tile) in ker.pipeline(spans, left, right, stages=launch.stages):
            ker.mma(left_tile.T, right_tile, into=total)

    for place, key_head in places(ker, plan, extent, levels.k, costs="uneven"):
        for node in place.nodes():
            with ker.when(node.starts_here & node.is_crossed):
                spans = node.sibling.spans(plan.block)
                grads = ker.zeros(dim, dim)
                with ker.when(node.is_right):
                    keys = place.batch, key_head, node.level, slice(node.first_key_row, None)
                    add_product(grads, levels.k[keys], crossed_grads.k[keys], spans)
                with ker.when(~node.is_right):
                    for head in query_heads(ker, key_head, group_size(levels.q, levels.k)):
                        queries = place.batch, head, node.level, slice(node.first_query_row, None)
                        add_product(grads, crossed_grads.q[queries], levels.q[queries], spans)
                product_grads[place.batch, key_head, node.number] = grads


@tree_kernel()
def path_descend(
    ker: tk.Block,
    tree_grads: WY[tk.Global],
    product_grads: tk.Global,
    products: tk.Global,
    wy: WY[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """R_parent = R_left R_right, so   dR_right += R_left^T dR_parent   and   dR_left += dR_parent R_right^T.

    At a leaf R = I - u^T w, so   du = -w dR^T   and   dw = -u dR.

    A job walks one block down from the root, so that none waits for another. The parent's dR stays in shared memory.
    """
    dim = wy.u.shape[-1]
    dtype = products.dtype
    launch, depth = ker.choose(*descend_launches(ker.target, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    held = ker.shared(dim, dim, dtype)
    parts = tk.blocks(dim, depth)

    for place, head in places(ker, plan, extent, wy.u):
        w = ker.load(wy.w[place.at(head)])
        u = ker.load(wy.u[place.at(head)])
        for node in place.nodes(downward=True):
            with ker.when(node.is_crossed):
                grads = _load_float32(ker, product_grads[place.batch, head, node.number], ahead=depth == dim)
                sibling = products[place.batch, head, node.sibling.number]
                with ker.when(node.parent.is_crossed & node.is_right):
                    for part, (left,) in ker.pipeline(parts, sibling, stages=1):
                        ker.mma(left.T, held[part], into=grads)
                with ker.when(node.parent.is_crossed & ~node.is_right):
                    for part, (right_t,) in ker.pipeline(parts, sibling.T, stages=1):
                        ker.mma(held[:, part], right_t, into=grads)
                ker.sync()
                held.store(grads)
                ker.sync()

        # du goes on through the solve, where the rows of a repeated w cancel, so they must not be rounded apart.
        minus_w = split(-w, dtype)
        minus_u = (-u).cast(dtype)
        leaf = place.node(0)
        tree_grads.u[place.at(head)] = _product_if_crossed(ker, leaf, minus_w, held.T)
        tree_grads.w[place.at(head)] = _product_if_crossed(ker, leaf, [minus_u], held)


def _load_float32(ker: tk.Block, window: tk.Global, *, ahead: bool) -> tk.RegisterTile:
    """Loading `ahead` takes room in shared memory."""
    if not ahead:
        return ker.load(window) * 1.0
    with ker.fetch(window) as tile:
        loaded = ker.load(tile) * 1.0
    return loaded


def _product_if_crossed(
    ker: tk.Block, leaf: Node, left_parts: Iterable[tk.RegisterTile], right: tk.SharedTile
) -> tk.RegisterTile:
    """sum(left_parts) @ right. A leaf that nothing crosses has no dR, and gets zeros."""
    product = ker.zeros(leaf.place.plan.block, right.shape[1])
    with ker.when(leaf.is_crossed):
        for left in left_parts:
            ker.mma(left, right, into=product)
    return product
