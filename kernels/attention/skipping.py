"""Finds the blocks of scores that a bool mask or `mask_mod` leaves, and lists them for each job. See visits.py."""

from __future__ import annotations

from tinygrad import Tensor, dtypes
from tinygrad.helpers import round_up

import tinytk as tk

from ..sizes import ceildiv, is_one, largest
from .jobs import Jobs
from .scores import Patch, Scores
from .scoring import BATCH, HEAD, Scoring, is_bool_mask
from .tensors import WHOLE, Inputs, key_count, runtime_axes
from .visits import LISTED_BLOCK

_HIDDEN, _WHOLE, _PARTIAL = range(3)
FEW_QUERIES = 16
# With fewer keys, two more launches cost more than skipping saves.
_LEAST_KEYS, _LEAST_KEYS_FOR_FEW_QUERIES = 257, 4096
_MOST_SPLITS = 32  # of a row of blocks, among jobs
_CHUNK = 128  # blocks that are listed at a time


def with_visits(
    inputs: Inputs[Tensor], cu_seqlens: Tensor | None, block_table: Tensor | None, scoring: Scoring, *, by_keys: bool
) -> Inputs[Tensor]:
    """With a list for each block of queries, or of keys, where that pays."""
    if inputs.visits is not None:
        return inputs._replace(visits=inputs.key_visits if by_keys else inputs.visits, key_visits=None)
    queries, keys = inputs.q.max_shape[2], largest(key_count(inputs.k, block_table))
    has_masks = scoring.mask_mod is not None or is_bool_mask(inputs.mask)
    is_few = queries <= FEW_QUERIES
    if not has_masks or 0 in inputs.q.max_shape or keys < (_LEAST_KEYS_FOR_FEW_QUERIES if is_few else _LEAST_KEYS):
        return inputs
    distinct = _distinct(inputs, scoring)
    sequences = 0 if cu_seqlens is None else cu_seqlens.max_shape[0]
    # A size of 1, and rows that are aligned otherwise, would each be a kernel of their own.
    down, across = (round_up(ceildiv(size, LISTED_BLOCK) + sequences, 4) for size in (queries, keys))
    kinds_output = tk.Output((*distinct.q.shape[:2], down, across), dtypes.int32)
    rows = FEW_QUERIES if is_few else LISTED_BLOCK
    (kinds,) = attention_classify(kinds_output, distinct, cu_seqlens, block_table, scoring=scoring, rows=rows)
    lists, entries = (across, down) if by_keys else (down, across)
    output = tk.Output((*distinct.q.shape[:2], lists, 4 + entries), dtypes.int32)
    (visits,) = attention_list(output, kinds, distinct, cu_seqlens, block_table, scoring=scoring, by_keys=by_keys)
    return inputs._replace(visits=visits)


def _distinct(inputs: Inputs[Tensor], scoring: Scoring) -> Inputs[Tensor]:
    """With one batch, or one head, if the masks are the same for all."""
    if isinstance(inputs.q.device, tuple):
        return inputs

    def varies(axis: int, argument: int) -> bool:
        is_dense = inputs.mask is not None and is_bool_mask(inputs.mask) and not is_one(inputs.mask.shape[axis])
        return is_dense or (scoring.mask_mod is not None and scoring.mask_mod.uses(argument - 1))

    q, k = inputs.q, inputs.k
    if not varies(0, BATCH) and (inputs.q_offset is None or inputs.q_offset.shape[0] == 1):
        q = q[:1]
    if not varies(1, HEAD):
        q, k = q[:, :1], k[:, :1]
    return inputs._replace(q=q, k=k, seeds=None, descales=None)


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(kinds=(0, 2, 3)))
def attention_classify(
    ker: tk.Block,
    kinds: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    block_table: tk.Global | None,
    *,
    scoring: Scoring,
    rows: int,
) -> None:
    """Whether each block is hidden, whole or partial, by the masks and the edges together."""
    ker.launch(8 if rows == LISTED_BLOCK else 4)
    splits = tk.minimum(kinds.shape[3], _MOST_SPLITS)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens, block_table)
    for scores, own, split in jobs.by_queries_and_splits(rows, splits, persistent=False):
        row = scores.visits_of(kinds, scores.queries, own)
        for block in ker.range(split, ceildiv(scores.keys.length, LISTED_BLOCK), splits):
            patch, kind = Patch(own, tk.Span(block * LISTED_BLOCK, LISTED_BLOCK)), ker.zeros(1, 1, dtypes.int32)
            with ker.when(scores.overlaps(patch)):
                kind.assign(_kind(ker, scores, patch))
            row[tk.Span(block, 1)] = kind


def _kind(ker: tk.Block, scores: Scores, patch: Patch) -> tk.RegisterTile:
    logits = ker.zeros(patch.rows.size, patch.cols.size, wide=16)
    scores.apply_masks(logits, patch)
    scores.hide_edges(logits, patch, always=True)
    visible = tk.where((logits == 0) & (patch.rows.indices < scores.query_count), 1, 0).sum(1).sum(0)
    found: tk.RegisterTile = tk.where(visible == LISTED_BLOCK**2, _WHOLE, tk.where(visible > 0, _PARTIAL, _HIDDEN))
    return found


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(visits=(0, 2, 3), kinds=(0, 2, 3)))
def attention_list(
    ker: tk.Block,
    visits: tk.Global,
    kinds: tk.Global,
    inputs: Inputs[tk.Global],
    cu_seqlens: tk.Global | None,
    block_table: tk.Global | None,
    *,
    scoring: Scoring,
    by_keys: bool,
) -> None:
    """A job compacts one row or one column of `kinds`."""
    ker.launch(1)
    jobs = Jobs(ker, scoring, inputs, cu_seqlens, block_table)
    if not by_keys:
        for scores, rows in jobs.by_queries(LISTED_BLOCK, persistent=False):
            row = scores.visits_of(kinds, scores.queries, rows)
            _compact(ker, scores.visits_of(visits, scores.queries, rows), row, scores.keys.length)
        return
    for first, cols in jobs.by_keys(LISTED_BLOCK, persistent=False):
        for scores in jobs.heads_of_group(first):
            column = scores.of_broadcast(kinds)[scores.queries.first_slot(LISTED_BLOCK) :, cols.start // LISTED_BLOCK]
            _compact(ker, scores.visits_of(visits, scores.keys, cols), column, scores.query_count)


def _compact(ker: tk.Block, entries: tk.Global, kinds: tk.Global, tokens: tk.Int) -> None:
    blocks = ceildiv(tokens, LISTED_BLOCK)
    count = ker.zeros(1, 1, dtypes.int32)
    for span in ker.range(tk.blocks(blocks, _CHUNK)):
        kind = ker.load(kinds[:blocks][None, span], wide=1)
        is_listed = tk.where(kind != _HIDDEN, 1, 0)
        places = tk.where(is_listed == 1, is_listed.cumsum(1) + count, -1)
        entries[places] = span.indices.T * 2 + tk.where(kind == _PARTIAL, 1, 0)
        count += is_listed.sum(1)
    entries[tk.Span(0, 1)] = count
