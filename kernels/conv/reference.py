"""What causal_conv1d computes. `xp` is numpy or a library like it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # one of xp's


def causal_conv1d(
    xp: ModuleType,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    *,
    silu: bool = False,
    cu_seqlens: Sequence[int] | None = None,
) -> tuple[Array, Array | None]:
    batch, length, width = x.shape
    taps = weight.shape[1]
    bounds = [0, length] if cu_seqlens is None else [int(n) for n in cu_seqlens]
    outputs, states = [], []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
        if initial_state is None:
            state = xp.zeros((batch, taps - 1, width))
        else:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        seen = xp.concatenate([state, x[:, start:stop]], axis=1)
        z = sum(weight[:, tap] * seen[:, tap : tap + stop - start] for tap in range(taps))
        if bias is not None:
            z = z + bias
        outputs.append(z * (1 + xp.tanh(z / 2)) / 2 if silu else z)
        states.append(seen[:, stop - start :])
    padding = xp.zeros((batch, length - bounds[-1], width))
    final = xp.concatenate(states, axis=0) if output_final_state else None
    return xp.concatenate([*outputs, padding], axis=1), final
