"""One patch of backward's two first products, from global memory. It keeps nothing, so it takes heads of any size."""

from __future__ import annotations

import math

from tinygrad.dtype import DType

import tinytk as tk

from .scores import Patch, Scores
from .softmax_backward import SoftmaxGradient
from .tiles import head_span, padded


def recomputed(
    scores: Scores, softmax: SoftmaxGradient, patch: Patch, do: tk.Global, dtype: DType
) -> tuple[tk.RegisterTile, tk.RegisterTile, Patch, list[tk.Tile]]:
    """The arguments of `softmax`'s methods."""
    products = _product(scores, patch, scores.inputs.q, scores.inputs.k, dtype)
    weight_grads = _product(scores, patch, do, scores.inputs.v, dtype)
    return products, weight_grads, patch, [patch.oriented(vector[patch.rows]) for vector in softmax.stats]


def _product(scores: Scores, patch: Patch, by_query: tk.Global, by_key: tk.Global, dtype: DType) -> tk.RegisterTile:
    """by_query @ by_key.T, in the patch's orientation."""
    ker, dim = scores.ker, head_span(by_query).size
    queries = padded(scores.of_queries(by_query), dtype)[patch.rows]
    keys = padded(scores.of_seen_keys(by_key), dtype)[patch.cols]
    left, right = (keys, queries) if patch.transposed else (queries, keys)
    total = ker.zeros(left.shape[0], right.shape[0])
    depth = math.gcd(dim, 128 // dtype.itemsize)
    stages = 2 if ker.target.shared_bytes > 64 * 1024 else 1
    for _, (a, b) in ker.pipeline(tk.blocks(dim, depth), left.T, right.T, stages=stages):
        ker.mma(a.T, b, into=total)
    return total
