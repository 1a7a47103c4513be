"""What hgrn computes. `xp` is numpy or a library like it."""

from __future__ import annotations

import itertools
from typing import Any


def hgrn(
    xp: Any, x: Any, g: Any, initial_state: Any = None, output_final_state: bool = False, cu_seqlens: Any = None
) -> Any:
    if cu_seqlens is not None:
        parts = [
            hgrn(xp, x[:, a:b], g[:, a:b], None if initial_state is None else initial_state[n : n + 1], True)
            for n, (a, b) in enumerate(itertools.pairwise(cu_seqlens))
        ]
        o = xp.concatenate([*(o for o, _ in parts), x[:, cu_seqlens[-1] :] * 0], axis=1)
        return o, xp.concatenate([state for _, state in parts]) if output_final_state else None
    # h[t] = decay[t] * h[t - 1] + x[t], by doubling the distance that each entry has gathered.
    start = xp.sum(x[:, :0], axis=1) if initial_state is None else initial_state
    h, decay = xp.concatenate([start[:, None], x], axis=1), xp.concatenate([start[:, None] * 0, xp.exp(g)], axis=1)
    for distance in (1 << bit for bit in range(x.shape[1].bit_length())):
        h = xp.concatenate([h[:, :distance], h[:, distance:] + decay[:, distance:] * h[:, :-distance]], axis=1)
        decay = xp.concatenate([decay[:, :distance], decay[:, distance:] * decay[:, :-distance]], axis=1)
    return h[:, 1:], h[:, -1] if output_final_state else None
