"""What hgrn computes. `xp` is numpy or a library like it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # one of xp's


def hgrn(
    xp: ModuleType,
    x: Array,
    g: Array,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Sequence[int] | None = None,
) -> tuple[Array, Array | None]:
    if cu_seqlens is None:
        o, final = _scan(xp, x, g, initial_state)
        return o, final if output_final_state else None
    outputs, finals = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(cu_seqlens)):
        initial = None if initial_state is None else initial_state[number : number + 1]
        o, final = _scan(xp, x[:, start:stop], g[:, start:stop], initial)
        outputs.append(o)
        finals.append(final)
    padding = x[:, cu_seqlens[-1] :] * 0
    return xp.concatenate([*outputs, padding], axis=1), xp.concatenate(finals) if output_final_state else None


def _scan(xp: ModuleType, x: Array, g: Array, initial: Array | None) -> tuple[Array, Array]:
    """h[t] = exp(g[t]) * h[t - 1] + x[t], by doubling the distance that each entry has gathered."""
    start = xp.sum(x[:, :0], axis=1) if initial is None else initial
    h = xp.concatenate([start[:, None], x], axis=1)
    decay = xp.concatenate([start[:, None] * 0, xp.exp(g)], axis=1)
    for bit in range(x.shape[1].bit_length()):
        distance = 1 << bit
        h = xp.concatenate([h[:, :distance], h[:, distance:] + decay[:, distance:] * h[:, :-distance]], axis=1)
        decay = xp.concatenate([decay[:, :distance], decay[:, distance:] * decay[:, :-distance]], axis=1)
    return h[:, 1:], h[:, -1]
