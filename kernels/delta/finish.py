"""The last step of a gradient whose input is shared by a group of heads, or is normalized."""

from __future__ import annotations

from dataclasses import replace

import tinytk as tk

from ..segments import Timeline
from ..sizes import power_of_two_from
from .arguments import EPSILON, chunk_kernel, group_size
from .chunks import chunks_of

_TILE_ELEMENTS = 2048


@chunk_kernel()
def delta_finish(
    ker: tk.Block, dx: tk.Global, per_head: tk.Global, normalized: tk.Global | None, timeline: Timeline[tk.Global]
) -> None:
    """dx is the sum over a group's heads. If its input x was `normalized`, it then loses its part along x:

        dx -= x (x . dx) / (x . x + epsilon)

    The division by |x| is already in it.
    """
    if len(dx.shape) == 3:
        dx, per_head = dx[..., None], per_head[..., None]
    dims = tk.Span(0, power_of_two_from(dx.shape[3]))
    heads = per_head.shape[1]
    group = group_size(dx, heads)
    for chunk in chunks_of(ker, dx, dx.shape[1], timeline, _TILE_ELEMENTS // dims.size, persistent=False):
        total = ker.zeros(chunk.rows.size, dims.size, wide=True)
        if normalized is not None:
            x = ker.load(chunk.of(normalized)[:, dims], wide=True)
        for member in ker.range(group):
            total += replace(chunk, head=chunk.head * group + member, heads=heads).of(per_head)[:, dims]
        if normalized is not None:
            total -= x * ((x * total).sum(1) / ((x * x).sum(1) + EPSILON))
        chunk.of(dx)[:, dims] = total
