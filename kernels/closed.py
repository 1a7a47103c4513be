"""The gradient of a Tensor that a caller's function closes over: each element's terms, added where it was read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor, dtypes

import tinytk as tk


def gradient_outputs(function: tk.Inlined, tensors: Sequence[Tensor]) -> list[tk.Output | None]:
    """Each has two more axes in front, along which devices add theirs. None stands for a gradient of zeros."""
    return [
        tk.Output((1, 1, *x.shape), dtypes.float32, zeroed=True)
        if dtypes.is_float(x.dtype) and function.reads(slot)
        else None
        for slot, x in enumerate(tensors)
    ]


def add_at(ker: tk.Block, grad: tk.Global, key: Sequence[Any], terms: tk.RegisterTile) -> None:
    """grad[key] += terms. Atomics on one address wait for each other, so what plainly shares one is summed first."""
    tiles = [index for index in key if isinstance(index, tk.Tile)]
    for axis in (1, 0):
        if all(tile.shape[axis] == 1 for tile in tiles):
            terms = terms.sum(axis)
    if 1 in terms.shape:
        grad[0, 0, *key].atomic_add(terms)
        return
    lowest, highest = ([_extreme(index, sign) for index in key] for sign in (-1, 1))
    is_one_place = ker.let(sum(low != high for low, high in zip(lowest, highest, strict=True)) == 0)
    with ker.when(is_one_place):
        grad[0, 0, *lowest].atomic_add(terms.sum(1).sum(0))
    with ker.when(~is_one_place):
        grad[0, 0, *key].atomic_add(terms)


def _extreme(index: Any, sign: int) -> Any:
    if not isinstance(index, tk.Tile):
        return index
    return (index.max(1).max(0) if sign > 0 else index.min(1).min(0)).item()
