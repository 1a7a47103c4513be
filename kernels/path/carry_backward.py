"""The gradient of carry.py: queries' and keys' gradients come down the tree, and so do those of the nodes' products."""

from __future__ import annotations

import contextlib

import tinytk as tk

from .solve import split
from .tiles import row_launches, square_launches
from .tree import Plan, places


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_carry_backward(
    ker: tk.Block,
    carried_grad: tk.Global,
    crossed_grads: tk.Global,
    far_grads: tk.Global,
    near_grads: tk.Global,
    products: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
    keys: bool,
) -> None:
    """For the queries or the `keys`. `crossed_grads` gets their gradient just after each crossing, from which the product's follows."""
    dim, dtype = carried_grad.shape[-1], products.dtype
    launch = ker.choose(*row_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = carried_grad.shape[1] // products.shape[1]

    for place, head in places(ker, plan, cu_seqlens, carried_grad, costs="uneven"):
        batch, grads = place.batch, ker.zeros(plan.block, dim)
        for node in place.nodes(downward=True):
            rows = node.rows(keys=keys)
            with ker.when(node.keys_meet if keys else node.is_right):
                rounded = grads.cast(dtype)
                with ker.when(node.level > 0):
                    grads.assign(far_grads[batch, head, node.level - 1, rows])
                with ker.when(node.level == 0):
                    grads.assign(near_grads[batch, head, rows])
                with ker.when(node.sibling.is_crossed):
                    crossed_grads[batch, head, node.level, rows] = rounded
                    with ker.fetch(
                        products[batch, head // group, node.sibling.number], stages=launch.stages
                    ) as product:
                        ker.mma(rounded, product.T if keys else product, into=grads)
        carried_grad[batch, head, place.slot] = grads


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_products_backward(
    ker: tk.Block,
    product_grads: tk.Global,
    q_levels: tk.Global,
    k_levels: tk.Global,
    q_crossed_grads: tk.Global,
    k_crossed_grads: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """What each node's product gets from its sibling's queries or keys crossing it."""
    dim = k_levels.shape[-1]
    launch = ker.choose(*square_launches(ker.target, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = q_levels.shape[1] // k_levels.shape[1]

    for place, key_head in places(ker, plan, cu_seqlens, k_levels, costs="uneven"):
        for node in place.nodes():

            def add_crossings(left: tk.Global, right: tk.Global, head: tk.Scalar, keys: bool) -> None:
                sources = (x[place.batch, head, node.level, node.first_row(keys=keys) :] for x in (left, right))
                for _, (left_tile, right_tile) in ker.pipeline(
                    node.sibling.spans(plan.block), *sources, stages=launch.stages
                ):
                    ker.mma(left_tile.T, right_tile, into=grads)

            with ker.when((node.start == place.index) & node.is_crossed):
                grads = ker.zeros(dim, dim)
                with ker.when(node.is_right):
                    add_crossings(k_levels, k_crossed_grads, key_head, keys=True)
                with ker.when(~node.is_right):
                    for member in ker.range(group):
                        add_crossings(q_crossed_grads, q_levels, key_head * group + member, keys=False)
                product_grads[place.batch, key_head, node.number] = grads


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_descend(
    ker: tk.Block,
    u_crossing: tk.Global,
    w_crossing: tk.Global,
    product_grads: tk.Global,
    products: tk.Global,
    w: tk.Global,
    u: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """A parent's product is left @ right, so its gradient passes to both. Each block walks down from the root to its own u and w.

    u's gradient goes on through the solve, where the rows of a repeated w cancel, so they must not be rounded apart.
    """
    dim, dtype = u.shape[-1], products.dtype
    launch, depth = ker.choose(
        *((launch, depth) for launch in square_launches(ker.target, dim, 1) for depth in (dim, 32, 16))
    )
    ker.launch(launch.warps, occupancy=launch.occupancy)
    held, parts = ker.shared(dim, dim, dtype), tk.blocks(dim, depth)

    for place, head in places(ker, plan, cu_seqlens, u):
        batch = place.batch
        normals, u_tile = (ker.load(x[batch, head, place.slot]) for x in (w, u))
        for node in place.nodes(downward=True):
            with ker.when(node.is_crossed):
                own, sibling = product_grads[batch, head, node.number], products[batch, head, node.sibling.number]
                with ker.fetch(own) if depth == dim else contextlib.nullcontext(own) as source:
                    grads = ker.load(source) * 1.0
                with ker.when(node.parent.is_crossed & node.is_right):
                    for part, (left,) in ker.pipeline(parts, sibling, stages=1):
                        ker.mma(left.T, held[part], into=grads)
                with ker.when(node.parent.is_crossed & ~node.is_right):
                    for part, (right,) in ker.pipeline(parts, sibling.T, stages=1):
                        ker.mma(held[:, part], right, into=grads)
                ker.sync()
                held.store(grads)
                ker.sync()
        for target, lefts, matrix in (
            (u_crossing, split(-normals, dtype), held.T),
            (w_crossing, [(-u_tile).cast(dtype)], held),
        ):
            found = ker.zeros(plan.block, dim)
            with ker.when(place.node(0).is_crossed):
                for left in lefts:
                    ker.mma(left, matrix, into=found)
            target[batch, head, place.slot] = found
