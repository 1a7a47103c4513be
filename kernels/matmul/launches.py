"""Chooses a product's kernels, and launches them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinygrad import Tensor, UOp, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..repack import is_off_sectors
from ..sizes import Size, largest, size_class
from .passes import product, product_sum
from .tiles import Axis, Problem, Schedule, cost, schedule_for

_SHORT = 64  # a symbolic size, when it is small


def launch(result: tk.Output, a: Tensor, b: Tensor, dtype: DType, tokens: Axis, is_gradient: bool) -> Tensor:
    """No one schedule suits every value of a symbolic size. Two are then launched, of which one finds no jobs."""
    target = tk.target_for(a.device or b.device)
    *batches, rows, cols = result.shape
    sums_batch = a.ndim > len(result.shape)
    sizes = (math.prod(batches), rows, cols, a.shape[-1], math.prod(a.shape[:-2]) if sums_batch else 1)
    longest = max((largest(size) for size in sizes if isinstance(size, UOp)), default=0)
    off_sectors = target.overlaps_products and (is_off_sectors(a) or is_off_sectors(b))
    row_major = is_row_major(b)

    def up_to(limit: int) -> Problem:
        count, m, n, *summed = (min(largest(size), limit) if isinstance(size, UOp) else size for size in sizes)
        return Problem(count, m, n, math.prod(summed), is_off_sectors=off_sectors, is_row_major=row_major)

    for_short, for_long = (schedule_for(target, up_to(limit), tokens, is_gradient) for limit in (_SHORT, longest))

    def suits_short(limit: int) -> bool:
        return cost(target, up_to(limit), for_short) < cost(target, up_to(limit), for_long)

    limits = (_SHORT << doublings for doublings in range((longest // _SHORT).bit_length()))
    limit = max(filter(suits_short, limits), default=0)
    if not limit or isinstance(a.device or b.device, tuple):
        return _run(for_long, result, result.shape, a, b, dtype, wanted=None)
    is_short = math.prod((size <= limit).where(1, 0) for size in sizes if isinstance(size, UOp))
    short_shape = (*batches, *(size.minimum(limit) if isinstance(size, UOp) else size for size in (rows, cols)))
    c = _run(for_long, result, result.shape, a, b, dtype, wanted=1 - is_short)
    return _run(for_short, tk.InPlace(c), short_shape, a, b, dtype, wanted=is_short)


def is_row_major(x: Tensor) -> bool:
    return tk.placement(x).strides[-1] == 1


def _run(
    schedule: Schedule,
    result: tk.Output | tk.InPlace,
    shape: Sequence[Size],
    a: Tensor,
    b: Tensor,
    dtype: DType,
    wanted: Size | None,
) -> Tensor:
    c: Tensor
    options = {"dtype": dtype, "tile": schedule.tile, "sums_batch": a.ndim > len(shape)}
    if schedule.parts == 1:
        (c,) = product(result, a, b, wanted, **options)
        return c
    *batches, rows, cols = shape
    per_part = tk.Output((*batches, schedule.parts, rows, cols), dtypes.float32)
    (partial,) = product(per_part, a, b, wanted, **options)
    (c,) = product_sum(result, partial, wanted, width=size_class(largest(cols), (16, 64, 256)))
    return c
