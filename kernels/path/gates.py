"""The gate's part of a score, g_{j+1} + ... + g_i, as a query's term plus a key's.

Each term runs from a token to the boundary where the two meet, so a score never subtracts two long sums.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from .groups import T
from .tree import Extent, Plan, places, tree_kernel, whole_sequences

IN_BLOCK = 0  # the plane of `gates` that holds the running sum within each block
_SCAN = 512  # the tokens of one step of backward's scan
_PLANES = 8  # that it loads together


class Margins(NamedTuple, Generic[T]):
    """Sums of the scores' gradients: along each query's row, and negated, down each key's column.

    Each is [batch, head, plane, token], from the kernel of that name. A token's margin is the sum over all planes.
    """

    far_keys: T
    far_queries: T
    near: T


def plane(level: tk.Int) -> tk.Int:
    """The plane of `gates` in which a query and a key that meet at `level` find their two terms."""
    return level + 1


@tree_kernel("gates")
def path_gates(ker: tk.Block, gates: tk.Global, g: tk.Global, extent: Extent[tk.Global], *, plan: Plan) -> None:
    """In a right child, query i gets g_start + ... + g_i. In a left child, key j gets g_{j+1} + ... + g_end.

    The job at a node's first block scans the whole node, away from the boundary with its sibling.
    """
    ker.launch(1)
    for place, head in places(ker, plan, extent, g, persistent=False):

        def read(start: tk.Int) -> tk.RegisterTile:
            return ker.load(place.of(g, head)[None, tk.Span(start, plan.block)], wide=True) * 1.0

        gates[place.batch, head, IN_BLOCK, None, place.slot] = read(place.rows.start).cumsum(1)
        for node in place.nodes():
            sums = gates[place.batch, head, plane(node.level), node.first_slot_token :]
            total = ker.zeros(1, 1)
            with ker.when(node.starts_here & node.is_right):
                for span in ker.range(node.spans(plan.block)):
                    terms = read(node.first_token + span.start)
                    sums[None, span] = terms.cumsum(1) + total
                    total += terms.sum(1)
            with ker.when(node.starts_here & node.keys_meet):
                for span in ker.range(node.spans(plan.block).reversed()):
                    following = read(node.first_token + span.start + 1)
                    last = node.size * plan.block - 1
                    terms = tk.where(last > span.indices.T, following, 0.0)
                    sums[None, span] = terms.cumsum(1, reverse=True) + total
                    total += terms.sum(1)


@tree_kernel("margins")
def path_gates_backward(
    ker: tk.Block, dg: tk.Global, margins: Margins[tk.Global], extent: Extent[tk.Global], *, plan: Plan
) -> None:
    """dg_t = scale * (the sum of the margins of the tokens from t on), since g_t is in the scores of all j < t <= i.

    A job scans one sequence back from its end.
    """
    for place, head in whole_sequences(ker, plan, extent, dg):
        slots = slice(place.first_slot * plan.block, (place.first_slot + place.count) * plan.block)
        total = ker.zeros(1, 1)
        for span in ker.range(tk.blocks(place.count * plan.block, _SCAN).reversed()):
            terms = ker.zeros(1, _SCAN, wide=True)
            for planes in margins:
                for group in ker.range(tk.blocks(planes.shape[2], _PLANES)):
                    for number in range(_PLANES):
                        terms += planes[place.batch, head, group.start + number, slots][None, span]
            place.of(dg, head)[None, span] = (terms.cumsum(1, reverse=True) + total) * plan.scale
            total += terms.sum(1)
