"""From q @ k.T to logits: the scale, the hooks, the bias, dropout, and which keys a query sees. All passes share it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tinytk as tk

from ..packing import Sequence
from ..sizes import is_one
from .scoring import FARTHEST, SCORE, Scoring, is_bias
from .sweeps import Steps
from .tensors import Closed, Inputs
from .visits import LISTED_BLOCK, Visit, listed


class Unhooked(NamedTuple):
    """The scores as each hook got them, which its derivative needs."""

    softcap: tk.RegisterTile | None
    score_mod: tk.RegisterTile | None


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

    def key_steps(self, rows: tk.Span, size: int, split: tk.Int = 0, splits: tk.Int = 1) -> Steps:
        """`key_blocks`; or if the blocks that masks leave are listed, one share of those."""
        if self.inputs.visits is None:
            return self.key_blocks(rows, size)
        own = self.visits_of(self.inputs.visits, self.queries, rows)
        return listed(self.ker, own, size, split, splits, at_least_one=True)

    def query_steps(self, cols: tk.Span, size: int) -> Steps:
        if self.inputs.visits is None:
            return self.query_blocks(cols, size)
        return listed(self.ker, self.visits_of(self.inputs.visits, self.keys, cols), size)

    def visits_of(self, table: tk.Global, sequence: Sequence, span: tk.Span) -> tk.Global:
        """The row for a job's tokens, in a table with one for each listed block."""
        return self.of_broadcast(table)[sequence.first_slot(LISTED_BLOCK) + span.start // LISTED_BLOCK]

    def of_broadcast(self, tensor: tk.Global, head: tk.Int | None = None) -> tk.Global:
        """This batch and head of a tensor that may have only one of either."""
        batches, heads = tensor.shape[:2]
        return tensor[0 if is_one(batches) else self.batch, 0 if is_one(heads) else self.head if head is None else head]

    def overlaps(self, patch: Patch) -> tk.Scalar:
        """Whether the patch holds any of the queries, and any of the seen keys that they may reach."""
        rows, cols, positions = patch.rows, patch.cols, self._positions(patch.rows)
        found = (rows.stop > 0) & (rows.start < self.query_count)
        found &= (cols.stop > self.seen.start) & (cols.start < self.seen.stop)
        if self.scoring.right is not None:
            found &= cols.start < positions.stop + self.scoring.right
        if self.scoring.left is not None:
            found &= cols.stop > positions.start - self.scoring.left
        return found

    def logits(self, products: tk.RegisterTile, patch: Patch) -> Unhooked:
        """Turns `products` into logits, in place. A hidden key's is -inf."""
        scoring, mask = self.scoring, self.inputs.mask
        if scoring.scale != scoring.deferred_scale(mask):
            products *= scoring.scale / scoring.deferred_scale(mask)
        before_cap = self._hooked(scoring.softcap, products, patch)
        if mask is not None and is_bias(mask):
            products += patch.oriented(self._part_of_mask(mask, patch))
        before_mod = self._hooked(scoring.score_mod, products, patch)
        if before_mod is not None and is_bias(mask):  # what the bias hides stays hidden
            products.assign(tk.where(before_mod == -math.inf, -math.inf, products))
        self.hide(products, patch)
        return Unhooked(before_cap, before_mod)

    def hook_arguments(self, patch: Patch, scores: tk.Tile | None = None) -> list[Any]:
        """Those of `score_mod`. The head is a tile too, where the rows are the heads of one query."""
        batch, numbering = self.queries.number, self.inputs.numbering
        head: Any = self.head
        if numbering is not None:
            batch = batch if self.queries.is_packed else numbering.batches[batch, 0].item()
            head = numbering.heads[0, head].item()
        row: Any = self.first_position
        if not self.scoring.shared_position:
            row = patch.oriented(patch.rows.indices + row)
        else:
            head = patch.rows.indices + (head * self.query_count if numbering is None else head)
        return [scores, batch, head, row, patch.oriented(patch.cols.indices.T)]

    @property
    def closed(self) -> Closed[tk.Global]:
        return self.inputs.closed or Closed()

    def descale(self, name: str) -> tk.Scalar | float:
        factors = getattr(self.inputs.descales, name, None)
        return 1.0 if factors is None else self.of_broadcast(factors, self.key_head).item()

    def hide(self, logits: tk.RegisterTile, patch: Patch) -> None:
        """A listed block pays for the masks and the edges only if some of it is hidden."""
        if (visit := next((x for x in (patch.rows, patch.cols) if isinstance(x, Visit)), None)) is None:
            self.apply_masks(logits, patch)
            self.hide_edges(logits, patch)
            return
        with self.ker.when(visit.is_partial):
            self.apply_masks(logits, patch)
            self.hide_edges(logits, patch, always=True)

    def apply_masks(self, logits: tk.RegisterTile, patch: Patch) -> None:
        mask, mask_mod = self.inputs.mask, self.scoring.mask_mod
        if mask is not None and not is_bias(mask):
            logits.assign(tk.where(patch.oriented(self._part_of_mask(mask, patch)), logits, -math.inf))
        if mask_mod is not None:
            visible = mask_mod(self.hook_arguments(patch)[SCORE + 1 :], self.closed.mask)
            logits.assign(tk.where(visible, logits, -math.inf))

    def dropped(self, weights: tk.RegisterTile, patch: Patch) -> tk.RegisterTile:
        """Dropout. Each pass draws the same mask again."""
        share = self.scoring.dropout
        if not share:
            return weights
        query = patch.rows.indices + self.queries.tokens.start
        key = patch.cols.indices.T + self.keys.tokens.start
        kept = tk.uniform(self.seed, query, key) >= share
        return tk.where(patch.oriented(kept), weights * self.scoring.dropout_gain, 0)

    def _hooked(self, hook: tk.Inlined | None, scores: tk.RegisterTile, patch: Patch) -> tk.RegisterTile | None:
        """Applies it in place, and returns the scores as they were."""
        if hook is None:
            return None
        before = +scores
        scores.assign(hook(self.hook_arguments(patch, before), self.closed.score))
        return before

    def _part_of_mask(self, mask: tk.Global, patch: Patch) -> tk.Global:
        queries, keys = mask.shape[2:]
        part = self.of_broadcast(mask)
        if not is_one(queries):
            part = part[self.queries.tokens][patch.rows]
        if not is_one(keys):
            part = part[:, self.keys.tokens][:, patch.cols]
        return part

    def _positions(self, rows: tk.Span) -> tk.Span:
        if self.scoring.shared_position:
            return tk.Span(self.first_position, 1)
        return tk.Span(rows.start + self.first_position, rows.size)

    def hide_edges(self, logits: tk.RegisterTile, patch: Patch, *, always: bool = False) -> None:
        """Each query sees the keys from `first` to `last`. Only a patch that crosses such an edge pays for it."""
        rows, cols = patch.rows, patch.cols
        left, right = self.scoring.left, self.scoring.right
        positions = self._positions(rows)
        has_ragged_end = always or not (patch.before_last_key or self.scoring.ends_on_diagonal)
        on_edge = always or (has_ragged_end and cols.stop > self.seen.stop)
        first: tk.Tile | int | None = None
        last: Any = self.seen.stop - 1
        if right is not None:
            on_edge |= cols.stop - 1 > positions.start + right
            last = tk.minimum(positions.indices + right, last) if has_ragged_end else positions.indices + right
        if left is not None:
            on_edge |= cols.start < positions.stop - 1 - left
            first = positions.indices - left
        if self.scoring.is_shifted(self.inputs.mask):
            # What lies outside the sequence loads as zeros and is harmless, unless a bias or a hook overflows there.
            on_edge |= (rows.start < 0) | (rows.stop > self.query_count) | (cols.start < 0)
            first = 0 if first is None else tk.maximum(first, 0)
            last = tk.where((rows.indices >= 0) & (rows.indices < self.query_count), last, -1)
        with self.ker.when(on_edge):
            # Counted from the patch's first key, no score needs a sum; but Hopper's backward can then spill.
            is_absolute = patch.transposed and self.ker.target.overlaps_products
            origin = 0 if is_absolute else cols.start
            key = (cols if is_absolute else tk.Span(0, cols.size)).indices.T
            visible = key <= last - origin
            if first is not None:
                visible &= key >= first - origin
            logits.assign(tk.where(patch.oriented(visible), logits, -math.inf))
