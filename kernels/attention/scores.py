"""From q @ k.T to logits and back: the scale, the cap, the bias, dropout, and which keys a query sees. All passes share it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType

import tinytk as tk

from .sweeps import LOG2_E


@dataclass(frozen=True)
class Scoring:
    """A query at position p sees the keys from p - left to p + right. None is no limit, and causality is right = 0."""

    scale: float
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    key_dtype: DType | None = None  # what queries and keys are rounded to, if not the usual
    shared_position: bool = False  # the rows are the heads of one query, not consecutive queries

    def factor(self, mask: tk.Global | None) -> float:
        """exp2(factor * logit) is a weight. Where it can, the scale waits to be fused with that multiplication."""
        return LOG2_E * self.scale if self.defers_scale(mask) else LOG2_E

    def defers_scale(self, mask: tk.Global | None) -> bool:
        return self.scale > 1e-20 and self.softcap is None and not is_bias(mask)

    def is_heavy(self, mask: tk.Global | None) -> bool:
        """Whether a block of scores needs a second tile of registers."""
        return mask is not None or self.softcap is not None or self.dropout > 0


def is_bias(mask: Any) -> bool:
    return mask is not None and mask.dtype != dtypes.bool


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of one head of one sequence. Rows and columns count from that sequence's first query and first key."""

    ker: tk.Block
    scoring: Scoring
    batch: Any
    head: Any
    key_head: Any
    queries: slice
    keys: slice
    query_count: Any
    seen: slice  # the keys that any of the queries may see. The others may hold anything, so they are never loaded
    shift: Any  # the first query's position, counted from the first key
    mask: tk.Global | None
    seed: Any

    @property
    def factor(self) -> float:
        return self.scoring.factor(self.mask)

    def of_queries(self, tensor: tk.Global) -> tk.Global:
        return tensor[self.batch, self.head, self.queries]

    def of_keys(self, tensor: tk.Global) -> tk.Global:
        return tensor[self.batch, self.key_head, self.keys]

    def of_seen_keys(self, tensor: tk.Global) -> tk.Global:
        return self.of_keys(tensor)[self.seen][tk.Span(-self.seen.start, max(tensor.shape[2], 1))]

    def key_blocks(self, rows: tk.Span, size: int) -> tk.Blocks:
        """Those that some query in `rows` sees; at least one."""
        at, left, right = self._positions(rows), self.scoring.left, self.scoring.right
        start = (self.seen.start if left is None else tk.maximum(self.seen.start, at.start - left)) // size * size
        stop = self.seen.stop if right is None else tk.minimum(self.seen.stop, at.stop + right)
        return tk.blocks(self.ker.let(tk.maximum(stop, start + 1)), size, self.ker.let(start))

    def query_blocks(self, cols: tk.Span, size: int) -> tk.Blocks:
        """Those in which some query sees a key in `cols`."""
        left, right = self.scoring.left, self.scoring.right
        start = 0 if right is None else tk.maximum(cols.start - self.shift - right, 0) // size * size
        stop = self.query_count if left is None else tk.minimum(self.query_count, cols.stop - self.shift + left)
        return tk.blocks(self.ker.let(tk.where(cols.start < self.seen.stop, stop, 0)), size, self.ker.let(start))

    def logits(
        self, products: tk.RegisterTile, cols: tk.Span, rows: tk.Span, *, transposed: bool = False
    ) -> tk.RegisterTile:
        """Updates `products` in place."""
        scoring, mask = self.scoring, self.mask
        if scoring.softcap is not None:
            products.assign(self._squashed(products) * scoring.softcap)
        elif not scoring.defers_scale(mask):
            products *= scoring.scale
        if mask is not None:
            part = mask[self.batch if mask.shape[0] != 1 else 0, self.head if mask.shape[1] != 1 else 0]
            part = part[self.queries][rows] if mask.shape[2] != 1 else part
            part = part[:, self.keys][:, cols] if mask.shape[3] != 1 else part
            part = part.T if transposed else part
            products.assign(products + part if is_bias(mask) else tk.where(part, products, -math.inf))
        self._hide_edges(products, cols, rows, transposed)
        return products

    def dropped(self, weights: Any, cols: tk.Span, rows: tk.Span, *, transposed: bool = False) -> Any:
        if not (share := self.scoring.dropout):
            return weights
        kept = tk.uniform(self.seed, rows.indices + self.queries.start, cols.indices.T + self.keys.start) >= share
        return tk.where(kept.T if transposed else kept, weights * (1 / (1 - share) if share < 1 else 0), 0)

    def backward(
        self,
        products: tk.RegisterTile,
        weight_grads: tk.RegisterTile,
        rows: tk.Span,
        delta: tk.Tile,
        lse: tk.Tile,
        residue: tk.Tile | None = None,
        *,
        cols: tk.Span,
        transposed: bool = False,
        of_logits: bool = False,
    ) -> tuple[Any, Any]:
        """The weights that forward applied, and the gradient of the scaled products; with `of_logits`, of the logits."""
        squashed = None if self.scoring.softcap is None or of_logits else self._squashed(products)
        logits = self.logits(products, cols, rows, transposed=transposed)
        weights = tk.exp2(logits * self.factor - lse if residue is None else (logits - lse) * self.factor - residue)
        grads = weights * (self.dropped(weight_grads, cols, rows, transposed=transposed) - delta)
        return self.dropped(weights, cols, rows, transposed=transposed), grads if squashed is None else grads * (
            1 - squashed * squashed
        )

    def _squashed(self, products: tk.RegisterTile) -> Any:
        return tk.tanh(products * (self.scoring.scale / (self.scoring.softcap or 1)))

    def _positions(self, rows: tk.Span) -> tk.Span:
        return tk.Span(self.shift, 1) if self.scoring.shared_position else tk.Span(rows.start + self.shift, rows.size)

    def _hide_edges(self, logits: tk.RegisterTile, cols: tk.Span, rows: tk.Span, transposed: bool) -> None:
        """Only a block that crosses an edge pays for it."""
        at, left, right = self._positions(rows), self.scoring.left, self.scoring.right
        on_edge, last = cols.stop > self.seen.stop, self.seen.stop - 1
        first: Any = None
        if right is not None:
            on_edge, last = on_edge | (cols.stop - 1 > at.start + right), tk.minimum(at.indices + right, last)
        if left is not None:
            on_edge, first = on_edge | (cols.start < at.stop - 1 - left), at.indices - left
        if is_bias(
            self.mask
        ):  # what lies outside the sequence loads as zeros and is harmless, unless a broadcast bias overflows there
            on_edge |= (rows.start < 0) | (rows.stop > self.query_count) | (cols.start < 0)
            first = 0 if first is None else tk.maximum(first, 0)
            last = tk.where((rows.indices >= 0) & (rows.indices < self.query_count), last, -1)
        with self.ker.when(on_edge):
            key = cols.indices.T
            visible = key <= last if first is None else (key <= last) & (key >= first)
            logits.assign(tk.where(visible.T if transposed else visible, logits, -math.inf))
