"""From q @ k.T to logits: the scale, the bias, and which keys a query sees. Forward and backward share it."""
from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tinygrad import dtypes

import tinytk as tk

from .sweeps import LOG2_E


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool


class Scores:
    """The scores of one head. exp2(factor * logit) is a weight: where it can, the scale waits to be fused with that multiplication."""

    def __init__(self, ker: tk.Block, scoring: Scoring, q: tk.Global, k: tk.Global, mask: tk.Global | None, batch: Any, head: Any):
        self._ker, self._scoring, self._queries, self._keys = ker, scoring, q.shape[2], k.shape[2]
        self._mask = None if mask is None else mask[batch if mask.shape[0] != 1 else 0, head if mask.shape[1] != 1 else 0]
        self.factor = factor(scoring, mask)

    def key_blocks(self, rows: tk.Span, size: int) -> tk.Blocks:
        """Those that some query in `rows` sees; at least one."""
        return tk.blocks(tk.minimum(rows.stop, max(self._keys, 1)) if self._scoring.causal else max(self._keys, 1), size)

    def logits(self, products: tk.RegisterTile, cols: tk.Span, rows: tk.Span, *, transposed: bool = False) -> tk.RegisterTile:
        """Updates `products` in place. Only a block on an edge pays for the causal rule or for the end of the keys."""
        def turned(tile: tk.Tile) -> tk.Tile:
            return tile.T if transposed else tile

        query, key, causal = turned(rows.indices), turned(cols.indices.T), self._scoring.causal
        if not _defers_scale(self._scoring, self._mask):
            products *= self._scoring.scale
        on_edge = (cols.stop > self._keys) | (causal and cols.stop - 1 > rows.start)
        if self._mask is not None:
            mask = turned(self._mask[rows if self._mask.shape[0] != 1 else slice(1), cols if self._mask.shape[1] != 1 else slice(1)])
            products.assign(tk.where(mask, products, -math.inf) if self._mask.dtype == dtypes.bool else products + mask)
        # Queries past the end are zeros and harmless, unless a broadcast bias makes their weights overflow.
        if guards_queries := self._mask is not None and self._mask.dtype != dtypes.bool:
            on_edge |= rows.stop > self._queries
        with self._ker.when(on_edge):
            last_key = tk.minimum(query, self._keys - 1) if causal else self._keys - 1
            last_key = tk.where(query < self._queries, last_key, -1) if guards_queries else last_key
            products.assign(tk.where(key <= last_key, products, -math.inf))
        return products


def query_blocks(scoring: Scoring, queries: int, cols: tk.Span, size: int) -> tk.Blocks:
    """Those in which some query sees a key in `cols`."""
    return tk.blocks(queries, size, start=cols.start if scoring.causal else 0)


def factor(scoring: Scoring, mask: tk.Global | None) -> float:
    return LOG2_E * scoring.scale if _defers_scale(scoring, mask) else LOG2_E


def _defers_scale(scoring: Scoring, mask: tk.Global | None) -> bool:
    return scoring.scale > 1e-20 and (mask is None or mask.dtype == dtypes.bool)
