"""The gate's sums. Each runs from a token to the middle of a node, so a logit never subtracts two long sums."""

from __future__ import annotations

from typing import Any

import tinytk as tk

from .tree import Plan, places, whole_sequences

IN_BLOCK = 0  # the plane of `gates` that holds the running sum within each block
_SCAN = 512


def plane(level: Any) -> Any:
    """The plane of `gates` in which a query and a key that meet at `level` find their two terms."""
    return level + 1


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_gates(ker: tk.Block, gates: tk.Global, g: tk.Global, cu_seqlens: tk.Global | None, *, plan: Plan) -> None:
    """The job at a node's first block fills in the whole node."""
    ker.launch(1)
    for place, head in places(ker, plan, cu_seqlens, g, persistent=False):

        def read(start: Any, size: int) -> tk.RegisterTile:
            return ker.load(place.of(g, head)[None, tk.Span(start, size)], wide=True) * 1.0

        gates[place.batch, head, IN_BLOCK, None, place.slot] = read(place.rows.start, plan.block).cumsum(1)
        for node in place.nodes():
            sums, total = gates[place.batch, head, plane(node.level), node.first_slot_token :], ker.zeros(1, 1)
            with ker.when((node.start == place.index) & node.is_right):
                for span in ker.range(node.spans(plan.block)):
                    terms = read(node.first_token + span.start, span.size)
                    sums[None, span] = terms.cumsum(1) + total
                    total += terms.sum(1)
            with ker.when((node.start == place.index) & node.keys_meet):
                for span in ker.range(node.spans(plan.block).reversed()):
                    terms = read(node.first_token + span.start + 1, span.size)
                    terms = tk.where(node.size * plan.block - 1 > span.indices.T, terms, 0.0)
                    sums[None, span] = terms.cumsum(1, reverse=True) + total
                    total += terms.sum(1)


@tk.kernel(independent=2, whole=["cu_seqlens"])
def path_gates_backward(
    ker: tk.Block, dg: tk.Global, cu_seqlens: tk.Global | None, *flows: tk.Global, plan: Plan
) -> None:
    """The planes of `flows` add up to each token's logit gradients as a query, less those as a key. g's is their sum from there on."""
    for place, head in whole_sequences(ker, plan, cu_seqlens, dg):
        total, slots = ker.zeros(1, 1), slice(place.first * plan.block, (place.first + place.count) * plan.block)
        for span in ker.range(tk.blocks(place.count * plan.block, _SCAN).reversed()):
            terms = ker.zeros(1, _SCAN, wide=True)
            for flow in flows:
                for number in range(flow.shape[2]):
                    terms += flow[place.batch, head, number, slots][None, span]
            place.of(dg, head)[None, span] = (terms.cumsum(1, reverse=True) + total) * plan.scale
            total += terms.sum(1)
