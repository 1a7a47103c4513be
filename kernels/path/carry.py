"""Carries queries and keys up the tree. A node's product R takes a key across it as k @ R, and a query the other way as q @ R.T."""

from __future__ import annotations

import tinytk as tk

from .solve import identity
from .tiles import row_launches, square_launches
from .tree import Node, Plan, places, whole_sequences


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_products(
    ker: tk.Block, products: tk.Global, w: tk.Global, u: tk.Global, cu_seqlens: tk.Global | None, *, plan: Plan
) -> None:
    """The product of each node that is crossed. A block's is I - u.T @ w. A job makes all that start at its block, so none waits for another."""
    dim = u.shape[-1]
    launch = ker.choose(*square_launches(ker.target, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)

    for place, head in places(ker, plan, cu_seqlens, u, costs="uneven"):
        steps: tk.Scalar | int = 0
        for node in map(place.node, range(plan.levels)):
            steps = tk.where((node.start == place.index) & node.is_crossed, node.size, steps)
        product = identity(ker, dim)
        sources = (lambda step, x=x: x[place.batch, head, place.slot_of(place.index + step)] for x in (w, u))
        for step, (normals, u_tile) in ker.pipeline(ker.let(steps), *sources, stages=launch.stages):
            ker.mma((-ker.mma(product.cast(u.dtype), u_tile.T)).cast(u.dtype), normals, into=product)
            with ker.when((step & (step + 1)) == 0):
                products[place.batch, head, Node(place, 0, step + 1, place.index).number] = product


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_carry(
    ker: tk.Block,
    q_levels: tk.Global,
    k_levels: tk.Global,
    q_start: tk.Global,
    k_end: tk.Global,
    products: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """At each level a block's queries or its keys meet the sibling, and are then carried across it. A group's first head takes the keys."""
    dim = q_start.shape[-1]
    launch = ker.choose(*row_launches(ker.target, plan.block, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = q_start.shape[1] // k_end.shape[1]

    for place, head in places(ker, plan, cu_seqlens, q_start):
        batch, key_head = place.batch, head // group
        queries, keys = ker.load(q_start[batch, head, place.slot]), ker.load(k_end[batch, key_head, place.slot])
        for node in place.nodes():
            has_keys = node.keys_meet & (head % group == 0)
            with ker.when(node.is_right):
                q_levels[batch, head, node.level, node.rows(keys=False)] = queries
            with ker.when(has_keys):
                k_levels[batch, key_head, node.level, node.rows(keys=True)] = keys
            with ker.when(node.sibling.is_crossed & (node.is_right | has_keys)):
                with ker.fetch(products[batch, key_head, node.sibling.number], stages=launch.stages) as product:
                    with ker.when(node.is_right):
                        queries.assign(ker.mma(queries, product.T))
                    with ker.when(has_keys):
                        keys.assign(ker.mma(keys, product))


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_cache(
    ker: tk.Block,
    cache: tk.Global,
    k_end: tk.Global,
    w: tk.Global,
    u: tk.Global,
    cu_seqlens: tk.Global | None,
    *,
    plan: Plan,
) -> None:
    """Each key carried to its sequence's end. A job walks back from there, holding the transposed product of the blocks it has passed."""
    dim = u.shape[-1]
    launch = ker.choose(*square_launches(ker.target, dim))
    ker.launch(launch.warps)

    for place, head in whole_sequences(ker, plan, cu_seqlens, u):
        passed = identity(ker, dim)
        sources = (
            lambda rows, x=x: x[place.batch, head, place.slot_of(rows.start // plan.block)] for x in (k_end, w, u)
        )
        spans = tk.blocks(place.count * plan.block, plan.block).reversed()
        for rows, (keys, normals, u_tile) in ker.pipeline(spans, *sources, stages=launch.stages):
            rounded = passed.cast(u.dtype)
            place.of(cache, head)[rows, tk.Span(0, dim)].T.store(ker.mma(rounded, keys.T))
            ker.mma((-ker.mma(rounded, normals.T)).cast(u.dtype), u_tile, into=passed)
