"""The last step of dq and dk, where heads are grouped or q and k are normalized."""

from __future__ import annotations

import tinytk as tk

from ..segments import Timeline
from ..sizes import power_of_two_from
from .arguments import EPSILON, chunk_kernel
from .chunks import chunks_of

_TILE_ELEMENTS = 2048


@chunk_kernel()
def delta_finish(
    ker: tk.Block, dx: tk.Global, per_head: tk.Global, x: tk.Global, timeline: Timeline[tk.Global], *, normalize: bool
) -> None:
    """dx is the sum over a group's value heads. With `normalize` it then loses its part along x:

        dx -= x (x . dx) / (x . x + epsilon)

    The division by |x| is already in it.
    """
    dims = tk.Span(0, max(power_of_two_from(x.shape[3]), 32))
    group = per_head.shape[1] // x.shape[1]
    for chunk in chunks_of(ker, x, timeline, _TILE_ELEMENTS // dims.size, persistent=False):
        total = ker.zeros(chunk.rows.size, dims.size, wide=True)
        if normalize:
            given = ker.load(chunk.of(x)[:, dims], wide=True)
        for member in ker.range(group):
            total += chunk.of(per_head, chunk.head * group + member)[:, dims]
        if normalize:
            total -= given * ((given * total).sum(1) / ((given * given).sum(1) + EPSILON))
        chunk.of(dx)[:, dims] = total
