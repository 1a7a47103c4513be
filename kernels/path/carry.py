"""Between blocks: queries and keys are carried up the tree.

A node's product R is that of all its reflections. A key crosses the node as k R, and a query, going back, as q R^T.
"""

from __future__ import annotations

import tinytk as tk

from ..matrices import identity
from .groups import WY, Levels
from .tiles import row_launches, square_launches
from .tree import Extent, Place, Plan, group_size, places, tree_kernel, whole_sequences


@tree_kernel()
def path_products(
    ker: tk.Block, products: tk.Global, wy: WY[tk.Global], extent: Extent[tk.Global], *, plan: Plan
) -> None:
    """R = the product of I - u^T w over a node's blocks, for each node that is crossed.

    A job makes the nodes that start at its block, so that none waits for another. It takes one block at a time,
    R -= (R u^T) w, and has a whole node after each power of two.
    """
    dim = wy.u.shape[-1]
    dtype = wy.u.dtype
    launch = ker.choose(*square_launches(ker.target, dim))
    ker.launch(launch.warps, occupancy=launch.occupancy)

    for place, head in places(ker, plan, extent, wy.u, costs="uneven"):

        def block_after(step: tk.Scalar) -> tuple[tk.Global, ...]:
            there = place.batch, head, place.slot_of(place.index + step)
            return wy.w[there], wy.u[there]

        steps = _largest_crossed_size(ker, place)
        product = identity(ker, dim)
        for step, (w, u) in ker.pipeline(steps, block_after, stages=launch.stages):
            along = ker.mma(product.cast(dtype), u.T)
            ker.mma((-along).cast(dtype), w, into=product)
            size = step + 1
            with ker.when((step & size) == 0):
                products[place.batch, head, place.node_number(place.index, size)] = product


def _largest_crossed_size(ker: tk.Block, place: Place) -> tk.Scalar:
    """Among the nodes that start at `place`, or 0."""
    size = ker.variable(place.index & -place.index)
    for _ in ker.while_(lambda: (size > 0) & (place.index + size >= place.count)):
        size //= 2
    return ker.let(tk.minimum(size, place.count))


@tree_kernel("levels")
def path_carry(
    ker: tk.Block,
    levels: Levels[tk.Global],
    q_start: tk.Global,
    k_end: tk.Global,
    products: tk.Global,
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """After meeting the sibling, a right child's queries cross it as q = q R^T, and a left child's keys as k = k R.

    A job walks one block up from its leaf, and stores what meets at each level. A group's first head takes the keys.
    """
    launch = ker.choose(*row_launches(ker.target, plan.block, q_start.shape[-1]))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = group_size(q_start, k_end)

    for place, head in places(ker, plan, extent, q_start):
        key_head = head // group
        q = ker.load(q_start[place.at(head)])
        k = ker.load(k_end[place.at(key_head)])
        for node in place.nodes():
            has_queries = node.is_right
            has_keys = node.keys_meet & (head % group == 0)
            with ker.when(has_queries):
                levels.q[place.batch, head, node.level, node.query_rows] = q
            with ker.when(has_keys):
                levels.k[place.batch, key_head, node.level, node.key_rows] = k
            with ker.when(node.sibling.is_crossed & (has_queries | has_keys)):
                with ker.fetch(products[place.batch, key_head, node.sibling.number], stages=launch.stages) as product:
                    with ker.when(has_queries):
                        q.assign(ker.mma(q, product.T))
                    with ker.when(has_keys):
                        k.assign(ker.mma(k, product))


@tree_kernel()
def path_cache(
    ker: tk.Block, cache: tk.Global, k_end: tk.Global, wy: WY[tk.Global], extent: Extent[tk.Global], *, plan: Plan
) -> None:
    """cache = k_end R, where R is the product of all the sequence's later blocks.

    A job walks one sequence back from its end. It holds R^T, and extends it by each block: R^T -= (R^T w^T) u.
    """
    dims = tk.Span(0, wy.u.shape[-1])
    dtype = wy.u.dtype
    launch = ker.choose(*square_launches(ker.target, dims.size))
    ker.launch(launch.warps)

    for place, head in whole_sequences(ker, plan, extent, wy.u):

        def block_at(rows: tk.Span) -> tuple[tk.Global, ...]:
            there = place.batch, head, place.slot_of(rows.start // plan.block)
            return k_end[there], wy.w[there], wy.u[there]

        product_t = identity(ker, dims.size)
        spans = tk.blocks(place.count * plan.block, plan.block).reversed()
        for rows, (k, w, u) in ker.pipeline(spans, block_at, stages=launch.stages):
            rounded = product_t.cast(dtype)
            place.of(cache, head)[rows, dims].T.store(ker.mma(rounded, k.T))
            along = ker.mma(rounded, w.T)
            ker.mma((-along).cast(dtype), u, into=product_t)
