"""Attention's forward pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import FP8
from ..factors import times
from ..repack import loadable
from ..units import FLOAT16_HEADROOM, unit_for
from . import work
from .jobs import Jobs
from .pages import PagedTokens
from .scores import Patch, Scores
from .scoring import Scoring
from .skipping import with_visits
from .sweeps import LOG2_E, OnlineSoftmax, Operands, offset_for, sweep_keys, sweep_latents
from .tensors import WHOLE, Inputs, Outputs, runtime_axes
from .tiles import Tiles, forward_tiles, head_span, narrow_tiles, padded, widest_head

_SLACK = 4  # weights reach 2 ** this
_LEAST_DESCALE = 2.0**-100  # so that the softmax can divide by it


class Unnormalised(NamedTuple):
    """Attention over some keys, with the weights exp2(factor * (logit - peak))."""

    out: tk.RegisterTile  # the weighted values
    peak: tk.RegisterTile  # a logit near each row's largest
    total: tk.RegisterTile  # the sum of the weights
    factor: float


def empty_outputs(inputs: Inputs[Tensor], sinks: Tensor | None, *, with_lse: bool) -> Outputs[tk.Output]:
    rows = inputs.q.shape[:3]
    per_query = tk.Output(rows, dtypes.float32)
    return Outputs(
        o=tk.Output.like(
            inputs.q,
            shape=(*rows, inputs.v.shape[-1]),
            dtype=dtypes.bfloat16 if inputs.q.dtype in FP8 else inputs.q.dtype,
        ),
        lse=per_query if with_lse else None,
        offset=per_query,
        log_total=per_query,
        sink_weight=None if sinks is None else per_query,
    )


def in_one_sweep(
    outputs: Outputs[tk.Output],
    inputs: Inputs[Tensor],
    sinks: Tensor | None,
    cu_seqlens: Tensor | None,
    block_table: Tensor | None,
    scoring: Scoring,
) -> Outputs[Tensor]:
    q, k, v = inputs.q, inputs.k, inputs.v
    key_dtype, value_dtype = _operand_dtypes(tk.target_for(q.device), scoring, inputs)
    if rescales_queries(scoring, inputs):
        k, v = loadable(k, key_dtype, q), loadable(v, value_dtype, q)
    elif block_table is None:
        q, k = loadable(q, key_dtype, k), loadable(k, key_dtype, q)
        v = v if scoring.values_in_keys else loadable(v, value_dtype, q)
    else:  # most pages may be other sequences', so they are never copied
        q = loadable(q, key_dtype, k.flatten(2, 3))
    repacked = with_visits(inputs, cu_seqlens, block_table, scoring, by_keys=False)._replace(q=q, k=k, v=v)
    tiles = _tiles_for(
        repacked, scoring, is_plain=block_table is None and cu_seqlens is None and repacked.visits is None
    )
    (found,) = attention_forward(outputs, repacked, sinks, cu_seqlens, block_table, scoring=scoring, tiles=tiles)
    return found


def _tiles_for(inputs: Inputs[Tensor], scoring: Scoring, *, is_plain: bool) -> tuple[Tiles, ...]:
    target, dim, heavy = tk.target_for(inputs.q.device), widest_head(inputs.k, inputs.v), scoring.is_heavy(inputs.mask)
    usual = tuple(forward_tiles(target, dim, heavy))
    if not (target.overlaps_products and dim <= 64 and is_plain) or heavy or scoring.has_hooks or scoring.tf32:
        return usual
    heads, is_masked = math.prod(inputs.q.max_shape[:2]), scoring.left is not None or scoring.right is not None
    return narrow_tiles(target, heads, inputs.q.shape[2], inputs.k.shape[2], is_triangular=is_masked), *usual


@tk.kernel(independent=2, whole=WHOLE, runtime=runtime_axes(), operations=work.FORWARD)
def attention_forward(
    ker: tk.Block,
    outputs: Outputs[tk.Global],
    inputs: Inputs[tk.Global],
    sinks: tk.Global | None,
    cu_seqlens: tk.Global | None,
    block_table: tk.Global | None,
    *,
    scoring: Scoring,
    tiles: tuple[Tiles, ...],
    early: bool = False,
) -> None:
    """o = softmax(logits) @ v,  lse = log(sum(exp(logits))).

    A job holds a block of queries, and sweeps the keys that they see with an online softmax.
    """
    tile = ker.choose(*tiles)
    ker.launch(tile.warps, occupancy=tile.occupancy, early=early)
    for scores, rows in Jobs(ker, scoring, inputs, cu_seqlens, block_table).by_queries(tile.rows):
        found = attend(ker, tile, scores, rows)
        sink = None if sinks is None else sinks[0, scores.head].item()
        normalise(outputs, lambda x: scores.of_queries(x)[rows], found, sink)


def attend(
    ker: tk.Block, tile: Tiles, scores: Scores, rows: tk.Span, split: tk.Int = 0, splits: tk.Int = 1
) -> Unnormalised:
    """The queries in `rows`, against the keys that `scores` has as seen. Listed blocks are cut into `splits`."""
    inputs = scores.inputs
    key_dtype, value_dtype = _operand_dtypes(ker.target, scores.scoring, inputs)
    q: tk.Global | tk.SharedTile = padded(scores.of_queries(inputs.q), key_dtype)[rows]
    units = None
    if rescales_queries(scores.scoring, inputs):
        wide = ker.load(padded(scores.of_queries(inputs.q), dtypes.float32)[rows])
        units = unit_for(tk.abs(wide).max(1), FLOAT16_HEADROOM)
        q = ker.share((wide / units).cast(key_dtype))
    operands = Operands(
        q=q,
        k=_seen_tokens(scores, inputs.k, key_dtype),
        v=_seen_tokens(scores, inputs.v, value_dtype),
    )
    early_descale, late_descale = _descales(scores)
    slack = 0 if scores.scoring.dropout else _SLACK  # dropout enlarges the weights too, and they must fit in float16
    out = ker.zeros(tile.rows, head_span(inputs.v).size)
    factor = scores.factor if late_descale is None else ker.let(scores.factor * late_descale)
    softmax = OnlineSoftmax(ker, tile, factor, slack=slack, unbounded=True)
    steps = scores.key_steps(rows, tile.cols, split, splits)
    blocks = steps.reversed() if isinstance(steps, tk.Blocks) else steps

    def logits(products: tk.RegisterTile, cols: tk.Span, before_last_key: bool = False) -> tk.RegisterTile:
        products = times(times(products, units), early_descale)
        scores.logits(products, Patch(rows, cols, before_last_key=before_last_key))
        return products

    def dropped(weights: tk.RegisterTile, cols: tk.Span) -> tk.RegisterTile:
        return scores.dropped(weights, Patch(rows, cols))

    if scores.scoring.values_in_keys:
        sweep_latents(ker, tile, out, softmax, operands, blocks, logits, dropped)
    else:
        later_logits = functools.partial(logits, before_last_key=True)
        sweep_keys(ker, tile, out, softmax, operands, blocks, logits, dropped, later_logits)
    if inputs.descales is not None:
        out *= scores.descale("v")
    return Unnormalised(out, times(softmax.peak, late_descale), softmax.total.sum(1), scores.factor)


def _descales(scores: Scores) -> tuple[tk.Scalar | None, tk.Scalar | None]:
    """q's times k's, for the products; or, if the scale waits for the exponential, for that."""
    if scores.inputs.descales is None:
        return None, None
    both = scores.ker.let(scores.descale("q") * scores.descale("k"))
    if scores.factor == LOG2_E:
        return both, None
    return None, scores.ker.let(tk.where(both >= 0, tk.maximum(both, _LEAST_DESCALE), math.nan))


def normalise(
    outputs: Outputs[tk.Global], rows_of: Callable[[tk.Global], tk.Global], found: Unnormalised, sink: tk.Scalar | None
) -> None:
    """o = out / total. A sink is one more logit, of a key with no value. A row with nothing to weigh gives zeros."""
    out, peak, total, factor = found
    finite_peak = tk.where(peak == -math.inf, 0, peak)
    offset = offset_for(finite_peak, factor)
    exponent = (finite_peak - offset) * factor  # of the weight that `total` counts as 1
    highest = peak * (factor / LOG2_E)  # that weight's logit, fully scaled
    decay: tk.RegisterTile | int = 1

    if sink is not None:
        lead = tk.where(sink == -math.inf, -math.inf, sink - highest)
        decay = tk.where(lead > 0, tk.exp(-lead), 1)
        sink_weight = tk.where(lead > 0, 1, tk.exp(lead))
        total = total * decay + sink_weight
        exponent += tk.maximum(lead, 0) * LOG2_E
        highest = tk.maximum(highest, sink)
        assert outputs.sink_weight is not None
        rows_of(outputs.sink_weight).store(tk.where(total == 0, 0, sink_weight / total))

    if outputs.lse is not None:
        rows_of(outputs.lse).store(highest + tk.log(total))
    rows_of(outputs.offset).store(offset)
    rows_of(outputs.log_total).store(exponent + tk.log2(total))
    rows_of(outputs.o)[:, : out.shape[1]] = out * tk.where(total == 0, 0, decay / total)


def _seen_tokens(scores: Scores, tensor: tk.Global, dtype: DType) -> tk.Global | PagedTokens:
    if scores.block_table is None:
        return padded(scores.of_seen_keys(tensor), dtype)
    return PagedTokens(scores, tensor, dtype)


def rescales_queries(scoring: Scoring, inputs: Inputs[Tensor] | Inputs[tk.Global]) -> bool:
    """A float16 cache is read as it is. Queries of a wider range are scaled into float16's, row by row."""
    return scoring.tf32 and scoring.key_dtype is None and inputs.k.dtype == inputs.v.dtype == dtypes.float16


def _operand_dtypes(
    target: tk.Target, scoring: Scoring, inputs: Inputs[Tensor] | Inputs[tk.Global]
) -> tuple[DType, DType]:
    """Of the product with the keys, and of that with the values."""
    if scoring.tf32 and not rescales_queries(scoring, inputs):
        return dtypes.float32, dtypes.float32
    if inputs.q.dtype == inputs.k.dtype and inputs.q.dtype in set(FP8).intersection(target.native_operands):
        return inputs.q.dtype, target.operand_dtype(inputs.v.dtype)
    key_dtype = scoring.key_dtype or target.operand_dtype(inputs.q.dtype, inputs.k.dtype)
    return key_dtype, target.operand_dtype(inputs.v.dtype)
