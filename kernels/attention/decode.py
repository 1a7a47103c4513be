"""A few queries against many keys. That is bound by memory, so the keys are split among blocks (flash decoding)."""

from __future__ import annotations

import math
from dataclasses import replace

from tinygrad import Tensor, dtypes

import tinytk as tk

from ..sizes import ceildiv, clamped, largest, size_class
from . import work
from .forward import Unnormalised, attend, attention_forward, normalise
from .jobs import Jobs
from .scoring import Scoring
from .skipping import with_visits
from .tensors import WHOLE, Inputs, Outputs, key_count, runtime_axes
from .tiles import Tiles, decode_splits, decode_tiles, head_span, merge_tile, widest_head

_MOST_QUERIES = 16
_PEAK, _TOTAL = range(2)  # the last axis of the parts' statistics


def in_parts(
    outputs: Outputs[tk.Output],
    inputs: Inputs[Tensor],
    sinks: Tensor | None,
    block_table: Tensor | None,
    scoring: Scoring,
) -> Outputs[Tensor] | None:
    """Forward with the keys split, or None where that gains nothing."""
    batch, heads, length, _ = inputs.q.shape
    key_heads = inputs.k.shape[1]
    if not isinstance(length, int) or length > _MOST_QUERIES or 0 in inputs.q.shape or inputs.seeds is not None:
        return None
    group_may_span_devices = key_heads == 1 and isinstance(inputs.q.device, tuple)
    if length == 1 and heads != key_heads and not group_may_span_devices:
        inputs = _heads_as_rows(inputs)
        scoring = replace(scoring, shared_position=True)
    q, k, v = inputs.q, inputs.k, inputs.v
    target = tk.target_for(q.device)
    keys = largest(key_count(k, block_table))
    splits = decode_splits(target, q.max_shape[0] * q.max_shape[1], keys)
    if splits == 1 and not scoring.shared_position:
        return None
    scoring = replace(scoring, sees_last_key=False, ends_on_diagonal=False)
    listed = with_visits(inputs, None, block_table, scoring, by_keys=False)
    tiles = tuple(decode_tiles(target, widest_head(k, v), scoring.is_heavy(inputs.mask), q.max_shape[2]))
    if splits == 1 and sinks is None:  # a sink belongs to a head, and the heads are rows by now
        return _unsplit(outputs, listed, block_table, scoring, tiles)
    values, stats = attention_parts(
        tk.Output((*q.shape[:3], splits, v.shape[-1]), dtypes.float32),
        tk.Output((*q.shape[:3], splits, 2), dtypes.float32),
        listed,
        block_table,
        scoring=scoring,
        tiles=tiles,
    )
    by_head = (batch, heads, length, splits, -1)
    factor = scoring.factor(inputs.mask)
    parts = values.reshape(by_head), stats.reshape(by_head)
    (found,) = attention_merge(outputs, *parts, sinks, factor=factor, most=size_class(splits, (1, 4, 16, 64)))
    return found


def _unsplit(
    outputs: Outputs[tk.Output],
    inputs: Inputs[Tensor],
    block_table: Tensor | None,
    scoring: Scoring,
    tiles: tuple[Tiles, ...],
) -> Outputs[Tensor]:
    """With heads as rows, and nothing to merge."""
    rows = inputs.q.shape[:3]
    as_rows: Outputs[tk.Output] = Outputs._make(
        None if x is None else tk.Output((*rows, *x.shape[3:]), x.dtype) for x in outputs
    )
    (found,) = attention_forward(as_rows, inputs, None, None, block_table, scoring=scoring, tiles=tiles, early=True)
    return Outputs._make(
        None if like is None else x.reshape(like.shape) for x, like in zip(found, outputs, strict=True)
    )


def _heads_as_rows(inputs: Inputs[Tensor]) -> Inputs[Tensor]:
    """For one query. The heads that share a key head become the rows of one tile, so that each key is read once."""
    batch, heads, _, dim = inputs.q.shape
    key_heads = inputs.k.shape[1]
    group = heads // key_heads
    mask = inputs.mask
    if mask is not None and mask.shape[1] != 1:
        mask = mask.reshape(mask.shape[0], key_heads, group, mask.shape[3])
    if (numbering := inputs.numbering) is not None:
        numbering = numbering._replace(heads=numbering.heads[:, ::group].contiguous())
    return inputs._replace(q=inputs.q.reshape(batch, key_heads, group, dim), mask=mask, numbering=numbering)


@tk.kernel(
    independent=2, whole=WHOLE[1:], runtime=runtime_axes(values=(0, 2, 3), stats=(0, 2, 3)), operations=work.FORWARD
)
def attention_parts(
    ker: tk.Block,
    values: tk.Global,
    stats: tk.Global,
    inputs: Inputs[tk.Global],
    block_table: tk.Global | None,
    *,
    scoring: Scoring,
    tiles: tuple[Tiles, ...],
) -> None:
    """With p = exp2(factor * (logits - peak)) over one split:  values = p @ v,  stats = (peak, sum(p)).

    Split-K: a job is forward's sweep over its own share of the keys, left unnormalised.
    """
    splits = values.shape[3]
    tile = ker.choose(*tiles)
    ker.launch(tile.warps, early=True)
    jobs = Jobs(ker, scoring, inputs, None, block_table)
    for scores, rows, split in jobs.by_queries_and_splits(tile.rows, splits):
        share = _share_of_keys(ker, scores.seen, tile.cols, split, splits) if inputs.visits is None else scores.seen
        found = attend(ker, tile, replace(scores, seen=share), rows, split, splits)
        here = (scores.batch, scores.head, rows, split)
        values[*here, head_span(inputs.v)] = found.out
        stats[*here, _PEAK] = found.peak
        stats[*here, _TOTAL] = found.total


def _share_of_keys(ker: tk.Block, seen: slice, block: int, split: tk.Scalar, splits: tk.Int) -> slice:
    """Whole blocks of what is in the cache now, rather than of its capacity, so that no split idles."""
    first = seen.start // block * block
    length = ker.let(ceildiv(tk.blocks(seen.stop, block, first).count, splits) * block)
    start = ker.let(clamped(first + split * length, seen.start, seen.stop))
    stop = ker.let(tk.minimum(first + (split + 1) * length, seen.stop))
    return slice(start, ker.let(tk.where(start < stop, stop, 0)))


@tk.kernel(independent=2, runtime={"*": (0, 2), "values": (0, 2, 3), "stats": (0, 2, 3)})
def attention_merge(
    ker: tk.Block,
    outputs: Outputs[tk.Global],
    values: tk.Global,
    stats: tk.Global,
    sinks: tk.Global | None,
    *,
    factor: float,
    most: int,
) -> None:
    """With w = exp2(factor * (peak - max(peak))) over the splits:  o = sum(w * values) / sum(w * total).

    A job is one query, and holds its splits, `most` or fewer, as the rows of a tile.
    """
    dims, warps = merge_tile(values)
    ker.launch(warps, early=True)
    count = values.shape[3]
    splits = tk.Span(0, most)
    for batch, head, query in ker.work(*values.shape[:3], persistent=False):
        here = (batch, head, query, splits)
        parts = ker.load(values[*here, dims], wide=4)
        peaks = tk.where(splits.indices < count, ker.load(stats[*here, _PEAK], wide=True), -math.inf)
        peak = peaks.max(0)
        weights = tk.exp2((peaks - tk.where(peak == -math.inf, 0, peak)) * factor)
        merged = Unnormalised((parts * weights).sum(0), peak, (weights * stats[*here, _TOTAL]).sum(0), factor)
        sink = None if sinks is None else sinks[0, head].item()
        normalise(outputs, lambda x: x[batch, head, query, None], merged, sink)
