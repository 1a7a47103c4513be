"""Operands in fp8, and their scales. A matrix here is [rows, depth], with the summed axis last."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import round_up

import tinytk as tk

from ..sizes import EVERY_AXIS, ceildiv

T = TypeVar("T")
Scaling: TypeAlias = Literal["tensor", "row", "block"]

BLOCK = 128
_LARGEST = {dtypes.fp8e4m3: 448.0, dtypes.fp8e5m2: 57344.0}
_LEAST_SCALE = 2.0**-120  # so that zeros have one to divide by
_ROWS = 64  # of a tile, which is BLOCK wide
_LOAD_BYTES = 16


class Sharing(NamedTuple):
    """How many rows, and how many columns, have one scale. None is all of them."""

    rows: int | None = None
    depth: int | None = None


class Scaled(NamedTuple, Generic[T]):
    """Stands for `values` times `scales`, each of which is repeated over its block."""

    values: T
    scales: T | None = None


def sharing_for(scaling: Scaling, *, is_weight: bool) -> Sharing:
    return {"tensor": Sharing(), "row": Sharing(1), "block": Sharing(BLOCK if is_weight else 1, BLOCK)}[scaling]


def quantized(x: Tensor, sharing: Sharing, dtype: DType = dtypes.fp8e4m3) -> Scaled[Tensor]:
    """Each block's largest magnitude becomes the dtype's."""
    shape = tuple(1 if size is None else ceildiv(whole, size) for whole, size in zip(x.shape, sharing, strict=True))
    options = {"sharing": sharing, "by_columns": _is_by_columns(x)}
    (peaks,) = fp8_peaks(tk.Output(shape, dtypes.float32, zeroed=True), x, **options)
    (found,) = fp8_convert(Scaled(_aligned_like(x, dtype), tk.Output(shape, dtypes.float32)), x, peaks, **options)
    return Scaled(found.values.shrink_to(x.shape), found.scales)


def along_depth(x: Tensor) -> Tensor:
    """An fp8 matrix whose depth is adjacent in memory, in aligned rows: x, or a copy."""
    place = tk.placement(x)
    if place.strides[1] == 1 and (place.strides[0] | place.offset) % _LOAD_BYTES == 0:
        return x
    (found,) = fp8_convert(Scaled(_aligned_like(x, x.dtype)), x, None, sharing=Sharing(), by_columns=_is_by_columns(x))
    copy: Tensor = found.values.shrink_to(x.shape)
    return copy


def scale_at(scales: tk.Global, sharing: Sharing, rows: tk.Span, depth: tk.Int) -> tk.Global:
    """A column, or one element. The rows lie within one block."""
    across = 0 if sharing.depth is None else depth // sharing.depth
    if sharing.rows == 1:
        return scales[rows, across]
    return scales[tk.Span(0 if sharing.rows is None else rows.start // sharing.rows, 1), across]


@tk.kernel(runtime=EVERY_AXIS)
def fp8_peaks(ker: tk.Block, peaks: tk.Global, x: tk.Global, *, sharing: Sharing, by_columns: bool) -> None:
    """The largest magnitude of each block."""
    ker.launch(8)
    for rows, cols in ker.work(tk.blocks(x.shape[0], _ROWS), tk.blocks(x.shape[1], BLOCK), persistent=False):
        window = x[rows, cols]
        tile = tk.abs(ker.load(window.T if by_columns else window, wide=True))
        of_rows = tile.max(0).T if by_columns else tile.max(1)
        scale_at(peaks, sharing, rows, cols.start).atomic_max(of_rows if sharing.rows == 1 else of_rows.max(0))


@tk.kernel(runtime=EVERY_AXIS)
def fp8_convert(
    ker: tk.Block, out: Scaled[tk.Global], x: tk.Global, peaks: tk.Global | None, *, sharing: Sharing, by_columns: bool
) -> None:
    """scales = peaks / the dtype's largest,  values = x / scales."""
    ker.launch(8)
    for rows, cols in ker.work(tk.blocks(x.shape[0], _ROWS), tk.blocks(out.values.shape[1], BLOCK), persistent=False):
        window = x[rows, cols]
        tile = ker.load(ker.load(window.T, wide=True).T if by_columns else window, wide=_LOAD_BYTES)
        if peaks is not None and out.scales is not None:
            peak = scale_at(peaks, sharing, rows, cols.start)
            held = ker.load(peak, wide=True)
            scale = tk.maximum(held * (1 / _LARGEST[out.values.dtype]), _LEAST_SCALE)
            with ker.when(_starts_block(rows, sharing.rows) & _starts_block(cols, sharing.depth)):
                scale_at(out.scales, sharing, rows, cols.start).store(scale)
            tile = tile / scale
        out.values[rows, cols] = tile


def _starts_block(span: tk.Span, size: int | None) -> tk.Scalar | bool:
    return span.start == 0 if size is None else span.start % size == 0


def _is_by_columns(x: Tensor) -> bool:
    down, across = tk.placement(x).strides
    return down == 1 and across != 1


def _aligned_like(x: Tensor, dtype: DType) -> tk.Output:
    return tk.Output((x.shape[0], round_up(x.max_shape[1], _LOAD_BYTES)), dtype)
