"""NVIDIA's background loads convert nothing and need aligned rows. A large operand is first copied into that form."""

from __future__ import annotations

import math

from tinygrad import Tensor
from tinygrad.dtype import DType
from tinygrad.helpers import all_int

import tinytk as tk

from .checks import power_of_two_from, round_up, shape_of

_LOAD_BYTES, _SECTOR_BYTES = (
    16,
    32,
)  # rows must start at a multiple of the first; off the second, TMA makes three times the requests to L2
_LEAST_WORK = 2**22  # multiply-adds; under this, another launch costs more than it saves
_LEAST_USES = 4096  # of each element, to repay a copy that only brings rows onto sectors
_LEAST_TOKENS, _LARGEST_EXCESS = 256, 16


@tk.kernel(independent=2)
def repack(ker: tk.Block, copy: tk.Global, x: tk.Global, neighbour: tk.Global | None) -> None:
    """A constant x has no device, so `neighbour` says where to run."""
    *batches, m, n = copy.shape
    width = min(power_of_two_from(n), 256)
    for *batch, rows, cols in ker.work(*batches, tk.blocks(m, 4096 // width), tk.blocks(n, width), persistent=False):
        copy[*batch, rows, cols] = ker.load(x[*batch, rows, cols], wide=8)


def repacked(x: Tensor, dtype: DType, uses: int, partner: Tensor) -> Tensor | None:
    """x in `dtype`, its rows padded with zeros, without a gradient; or None if x itself will do. Each element meets `uses` of `partner`'s."""
    target, neighbour = tk.target_for(x.device or partner.device), partner.detach() if x.device is None else None
    if not target.name.startswith("sm") or not all_int(x.shape) or math.prod(x.shape) * uses < _LEAST_WORK:
        return None
    if neighbour is not None and not isinstance(neighbour.device, str):
        return None
    place = tk.placement(x)
    if place.strides[-2] == 1 != place.strides[-1]:
        copy = repacked(x.transpose(-1, -2), dtype, uses, partner)
        return None if copy is None else copy.transpose(-1, -2)
    *outer, width = shape_of(x)
    steps = [stride for size, stride in zip(outer, place.strides, strict=False) if size > 1]
    alignment = (
        math.gcd(place.offset, *steps, 0 if target.overlaps_products else width) * dtype.itemsize
    )  # only TMA takes a ragged end
    needed = _SECTOR_BYTES if target.overlaps_products and uses >= _LEAST_USES else _LOAD_BYTES
    padded = round_up(width, _SECTOR_BYTES // dtype.itemsize)
    if (x.dtype == dtype and place.strides[-1] == 1 and alignment % needed == 0) or padded > uses * width:
        return None
    # One copy serves all the batches that x is broadcast to.
    batches = [1 if place.strides[axis] == 0 and axis != x.uop.axis else size for axis, size in enumerate(outer[:-1])]
    (copy,) = repack(
        tk.Output((*batches, outer[-1], padded), dtype), x.detach().shrink_to(*batches, outer[-1], width), neighbour
    )
    return copy.expand(*outer, padded)


def repacked_tokens(x: Tensor, dtype: DType, partner: Tensor) -> Tensor | None:
    """For [batch, heads, time, dim] that meets `partner`'s tokens. If those are far fewer, x may be a cache that is mostly unread."""
    uses = partner.max_shape[2]
    copy = (
        repacked(x, dtype, uses, partner)
        if uses >= _LEAST_TOKENS and x.max_shape[2] <= _LARGEST_EXCESS * uses
        else None
    )
    return (
        None if copy is None else copy[:, :, : x.max_shape[2]]
    )  # a transposed x is padded along time, and those are not tokens


def loadable(x: Tensor, dtype: DType, partner: Tensor) -> Tensor:
    """`repacked_tokens`, or x, for a kernel that carries no gradient."""
    return x if (copy := repacked_tokens(x, dtype, partner)) is None else copy
