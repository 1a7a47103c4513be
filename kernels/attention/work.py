"""Counts the operations of attention's matrix products, for tinygrad's counters."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np
from tinygrad import Tensor

from ..sizes import largest
from .scoring import Scoring
from .tensors import Inputs, key_count


def products(along_keys: int, along_values: int) -> Callable[..., int]:
    """The `operations` of a kernel that has so many products over the keys' dim, and so many over the values'."""

    def count(*arguments: object, scoring: Scoring, **_: object) -> int:
        (inputs,) = (x for x in arguments if isinstance(x, Inputs))
        dims: int = along_keys * inputs.q.max_shape[3] + along_values * inputs.v.max_shape[-1]
        is_paged = inputs.k.ndim == 5
        block_table = cast(Tensor, arguments[-1]) if is_paged else None  # such a kernel takes it last
        return 2 * dims * _visible_scores(inputs, largest(key_count(inputs.k, block_table)), scoring)

    return count


FORWARD, BACKWARD = products(1, 1), products(3, 2)


def _visible_scores(inputs: Inputs[Tensor], keys: int, scoring: Scoring) -> int:
    """Scores that only data can hide, such as a mask or an offset, count as visible."""
    batches, heads, queries, _ = inputs.q.max_shape
    if inputs.q_offset is not None or scoring.shared_position:
        return batches * heads * queries * keys
    positions = np.arange(queries)
    starts = np.zeros(queries) if scoring.left is None else positions - scoring.left
    stops = keys if scoring.right is None else positions + scoring.right + 1
    return batches * heads * int((np.clip(stops, 0, keys) - np.clip(starts, 0, keys)).sum())
