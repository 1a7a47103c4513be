"""Background loads convert nothing and need aligned rows. A large operand is first copied into that form."""

from __future__ import annotations

import math

from tinygrad import Tensor
from tinygrad.dtype import DType
from tinygrad.helpers import all_int, round_up

import tinytk as tk

from .sizes import EVERY_AXIS, Size, size_class

_LOAD_BYTES = 16  # rows must start at a multiple of this
_SECTOR_BYTES = 32  # for rows that start off a multiple of this, TMA makes three times the requests to L2
_LEAST_WORK = 2**22  # multiply-adds; under this, another launch costs more than it saves
_LEAST_USES = 8192  # of each element, to repay a copy that only brings rows onto sectors
_LEAST_TOKENS = 256  # that a token meets
_LARGEST_EXCESS = 16  # of an operand's length over its partner's
_TILE_ELEMENTS, _WIDTHS = 4096, (32, 64, 128, 256)


@tk.kernel(independent=2, runtime=EVERY_AXIS)
def repack(ker: tk.Block, copy: tk.Global, x: tk.Global, neighbour: tk.Global | None, *, width: int) -> None:
    """copy = x, converted, and with zeros past the ends of its rows.

    Element-wise, with a block for each tile. A constant x has no device, so `neighbour` says where to run.
    """
    *batches, m, n = copy.shape
    height = _TILE_ELEMENTS // width
    for *batch, rows, cols in ker.work(*batches, tk.blocks(m, height), tk.blocks(n, width), persistent=False):
        copy[*batch, rows, cols] = ker.load(x[*batch, rows, cols], wide=8)


def repacked(x: Tensor, dtype: DType, uses: Size, partner: Tensor, *, idle: float = 1) -> Tensor | None:
    """x in `dtype`, its rows padded with zeros; or None if x itself will do. Each element meets `uses` of `partner`'s.

    `idle` is how many times the product's work its padded tiles take. The copy has no gradient, so it belongs
    inside an op.
    """
    target = tk.target_for(x.device or partner.device)
    if not isinstance(uses, int) or not all_int(x.shape):
        return None
    if not target.is_gpu or math.prod(x.max_shape) * uses * idle < _LEAST_WORK:
        return None
    neighbour = partner if x.device is None else None
    if neighbour is not None and not isinstance(neighbour.device, str):
        return None
    place = tk.placement(x)
    is_transposed = place.strides[-2] == 1 and place.strides[-1] != 1
    if is_transposed:
        copy = repacked(x.transpose(-1, -2), dtype, uses, partner, idle=idle)
        return None if copy is None else copy.transpose(-1, -2)
    if x.dtype == dtype and _rows_are_aligned(x, place, target, uses):
        return None
    *batches, rows, width = x.max_shape
    padded = round_up(width, _SECTOR_BYTES // dtype.itemsize)
    if padded > uses * width:  # writing the padding would be more work than the product
        return None
    distinct = _distinct_batches(x, place)
    output, source = tk.Output((*distinct, rows, padded), dtype), x.shrink_to(*distinct, rows, width)
    (copy,) = repack(output, source, neighbour, width=size_class(padded, _WIDTHS))
    return copy.expand(*batches, rows, padded)


def repacked_tokens(x: Tensor, dtype: DType, partner: Tensor) -> Tensor | None:
    """`repacked`, for [batch, heads, time, dim] that meets `partner`'s tokens."""
    length = x.max_shape[2]
    uses = partner.max_shape[2]
    may_be_mostly_unread = length > _LARGEST_EXCESS * uses  # as a cache is
    if uses < _LEAST_TOKENS or may_be_mostly_unread:
        return None
    copy = repacked(x, dtype, uses, partner)
    # A transposed x is padded along time, and those are not tokens.
    return None if copy is None else copy[:, :, :length]


def loadable(x: Tensor, dtype: DType, partner: Tensor) -> Tensor:
    """What a kernel should read for x: `repacked_tokens`, or x itself."""
    copy = repacked_tokens(x, dtype, partner)
    return x if copy is None else copy


def is_off_sectors(x: Tensor) -> bool:
    """Whether the rows of a matrix, or its columns if it is transposed, start off the boundaries of L2's sectors."""
    return max(tk.placement(x).strides[-2:]) * x.dtype.itemsize % _SECTOR_BYTES != 0


def _rows_are_aligned(x: Tensor, place: tk.Placement, target: tk.Target, uses: int) -> bool:
    *outer, width = x.max_shape
    *outer_strides, last_stride = place.strides
    steps = [stride for size, stride in zip(outer, outer_strides, strict=True) if size > 1]
    alignment = math.gcd(place.offset, *steps)
    has_tma = target.overlaps_products
    if not has_tma:  # only TMA takes a ragged end
        alignment = math.gcd(alignment, width)
    needed = _SECTOR_BYTES if has_tma and uses >= _LEAST_USES else _LOAD_BYTES
    return last_stride == 1 and alignment * x.dtype.itemsize % needed == 0


def _distinct_batches(x: Tensor, place: tk.Placement) -> list[int]:
    """One copy serves all the batches that x is broadcast to."""
    batches = x.max_shape[:-2]
    return [1 if place.strides[axis] == 0 and axis != x.uop.axis else size for axis, size in enumerate(batches)]
