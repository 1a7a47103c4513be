"""From q @ k.T to logits: the scale, the cap, the bias, dropout, and which keys a query sees. All passes share it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..packing import Sequence
from ..sizes import is_one
from .sweeps import LOG2_E
from .tensors import Inputs

FARTHEST = 2**29  # positions and windows are held within this, so that their sums fit in 32 bits


def is_bias(mask: Tensor | tk.Global | None) -> bool:
    return mask is not None and mask.dtype != dtypes.bool


@dataclass(frozen=True)
class Scoring:
    """The options that are compiled in. A query at position p sees the keys from p - left to p + right."""

    scale: float
    left: int | None = None  # None is no limit
    right: int | None = None  # causality is 0
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    key_dtype: DType | None = None  # what queries and keys are rounded to, if not the usual
    tf32: bool = False  # every product keeps float32's range, and 10 bits of fraction
    shared_position: bool = False  # the rows are the heads of one query, not consecutive queries
    sees_last_key: bool = False  # some query is sure to, so the keys need no edge but their tensor's
    ends_on_diagonal: bool = False  # the last query's limit is the last key, so no query's lies beyond it
    values_in_keys: bool = False  # v is the first columns of k, so only k is loaded

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0

    def factor(self, mask: Tensor | tk.Global | None) -> float:
        """exp2(factor * logit) is a weight. Where it can, the scale waits to be fused with that multiplication."""
        return LOG2_E * self.deferred_scale(mask)

    def deferred_scale(self, mask: Tensor | tk.Global | None) -> float:
        """The part of the scale that is left out of the logits. It is positive, so that their order holds."""
        can_wait = abs(self.scale) > 1e-20 and self.softcap is None and not is_bias(mask)
        return abs(self.scale) if can_wait else 1.0

    def is_heavy(self, mask: tk.Global | None) -> bool:
        """Whether a block of scores needs a second tile of registers."""
        return mask is not None or self.softcap is not None or self.dropout > 0


class Patch(NamedTuple):
    """Where a tile of scores lies, counted from its sequence's first query and first key."""

    rows: tk.Span  # queries
    cols: tk.Span  # keys
    transposed: bool = False  # the tile is held keys by queries
    before_last_key: bool = False  # it is known not to reach past the keys that are seen

    def oriented(self, tile: tk.Tile) -> tk.Tile:
        """From queries by keys, to the way that the scores are held."""
        return tile.T if self.transposed else tile


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of one head of one sequence. Made by `Jobs`."""

    ker: tk.Block
    scoring: Scoring
    inputs: Inputs[tk.Global]
    head: tk.Int
    key_head: tk.Int
    queries: Sequence
    keys: Sequence
    seen: slice  # the keys that any of the queries may see. The others may hold anything, so they are never loaded
    first_position: tk.Int  # of the first query, counted from the first key
    seed: tk.Scalar | None
    block_table: tk.Global | None

    @property
    def batch(self) -> tk.Int:
        return self.queries.batch

    @property
    def query_count(self) -> tk.Int:
        return self.queries.length

    @property
    def factor(self) -> float:
        return self.scoring.factor(self.inputs.mask)

    def of_queries(self, tensor: tk.Global) -> tk.Global:
        return tensor[self.batch, self.head, self.queries.tokens]

    def of_keys(self, tensor: tk.Global) -> tk.Global:
        return tensor[self.batch, self.key_head, self.keys.tokens]

    def of_seen_keys(self, tensor: tk.Global) -> tk.Global:
        """Indexed as `of_keys` is, but the unseen keys load as zeros."""
        seen = slice(self.seen.start, None) if self.scoring.sees_last_key else self.seen
        return self.of_keys(tensor)[seen][tk.Span(-self.seen.start, 2 * FARTHEST)]

    def key_blocks(self, rows: tk.Span, size: int) -> tk.Blocks:
        """Those that some query in `rows` sees; at least one."""
        left, right = self.scoring.left, self.scoring.right
        positions = self._positions(rows)
        first = self.seen.start if left is None else tk.maximum(self.seen.start, positions.start - left)
        stop = self.seen.stop if right is None else tk.minimum(self.seen.stop, positions.stop + right)
        start = first // size * size
        return tk.blocks(self.ker.let(tk.maximum(stop, start + 1)), size, self.ker.let(start))

    def query_blocks(self, cols: tk.Span, size: int) -> tk.Blocks:
        """Those in which some query sees a key in `cols`."""
        left, right = self.scoring.left, self.scoring.right
        start = 0 if right is None else tk.maximum(cols.start - self.first_position - right, 0) // size * size
        stop = self.query_count
        if left is not None:
            stop = tk.minimum(stop, cols.stop - self.first_position + left)
        stop = tk.where(cols.start < self.seen.stop, stop, 0)
        return tk.blocks(self.ker.let(stop), size, self.ker.let(start))

    def overlaps(self, patch: Patch) -> tk.Scalar:
        """Whether the patch holds any of the queries, and any of the seen keys."""
        has_queries = (patch.rows.stop > 0) & (patch.rows.start < self.query_count)
        return has_queries & (patch.cols.stop > self.seen.start) & (patch.cols.start < self.seen.stop)

    def logits(self, products: tk.RegisterTile, patch: Patch) -> tk.RegisterTile:
        """Turns `products` into logits, in place. A hidden key's is -inf."""
        scoring, mask = self.scoring, self.inputs.mask
        if scoring.softcap is not None:
            products.assign(self.squashed(products) * scoring.softcap)
        elif scoring.scale != scoring.deferred_scale(mask):
            products *= scoring.scale / scoring.deferred_scale(mask)
        if mask is not None:
            part = patch.oriented(self._part_of_mask(mask, patch))
            products.assign(products + part if is_bias(mask) else tk.where(part, products, -math.inf))
        self._hide_edges(products, patch)
        return products

    def squashed(self, products: tk.RegisterTile) -> tk.RegisterTile:
        """The capped logits, as shares of the cap."""
        assert self.scoring.softcap is not None
        return tk.tanh(products * (self.scoring.scale / self.scoring.softcap))

    def dropped(self, weights: tk.RegisterTile, patch: Patch) -> tk.RegisterTile:
        """Dropout. Each pass draws the same mask again."""
        share = self.scoring.dropout
        if not share:
            return weights
        query = patch.rows.indices + self.queries.tokens.start
        key = patch.cols.indices.T + self.keys.tokens.start
        kept = tk.uniform(self.seed, query, key) >= share
        return tk.where(patch.oriented(kept), weights * self.scoring.dropout_gain, 0)

    def _part_of_mask(self, mask: tk.Global, patch: Patch) -> tk.Global:
        batches, heads, queries, keys = mask.shape
        part = mask[0 if is_one(batches) else self.batch, 0 if is_one(heads) else self.head]
        if not is_one(queries):
            part = part[self.queries.tokens][patch.rows]
        if not is_one(keys):
            part = part[:, self.keys.tokens][:, patch.cols]
        return part

    def _positions(self, rows: tk.Span) -> tk.Span:
        if self.scoring.shared_position:
            return tk.Span(self.first_position, 1)
        return tk.Span(rows.start + self.first_position, rows.size)

    def _hide_edges(self, logits: tk.RegisterTile, patch: Patch) -> None:
        """Each query sees the keys from `first` to `last`. Only a patch that crosses such an edge pays for it."""
        rows, cols = patch.rows, patch.cols
        left, right = self.scoring.left, self.scoring.right
        positions = self._positions(rows)
        has_ragged_end = not (patch.before_last_key or self.scoring.ends_on_diagonal)
        on_edge = has_ragged_end and cols.stop > self.seen.stop
        first: tk.Tile | int | None = None
        last: Any = self.seen.stop - 1
        if right is not None:
            on_edge |= cols.stop - 1 > positions.start + right
            last = tk.minimum(positions.indices + right, last) if has_ragged_end else positions.indices + right
        if left is not None:
            on_edge |= cols.start < positions.stop - 1 - left
            first = positions.indices - left
        if is_bias(self.inputs.mask):
            # What lies outside the sequence loads as zeros and is harmless, unless a broadcast bias overflows there.
            on_edge |= (rows.start < 0) | (rows.stop > self.query_count) | (cols.start < 0)
            first = 0 if first is None else tk.maximum(first, 0)
            last = tk.where((rows.indices >= 0) & (rows.indices < self.query_count), last, -1)
        with self.ker.when(on_edge):
            key = tk.Span(0, cols.size).indices.T  # counted from the patch's first, so that no score needs a sum
            visible = key <= last - cols.start
            if first is not None:
                visible &= key >= first - cols.start
            logits.assign(tk.where(patch.oriented(visible), logits, -math.inf))
