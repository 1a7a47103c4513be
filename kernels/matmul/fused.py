"""The product that has scales, a bias or an epilogue, and the kernels that differentiate the epilogue."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from tinygrad.dtype import DType

import tinytk as tk

from ..closed import add_at
from ..sizes import EVERY_AXIS
from .fp8 import BLOCK, Sharing, T, scale_at
from .order import Bands, finished, summed
from .passes import operations
from .tiles import Tiles

_ROWS, _COLS = 32, 128  # of the epilogue's gradient


class Results(NamedTuple, Generic[T]):
    c: T
    before_epilogue: T | None = None


class Extras(NamedTuple, Generic[T]):
    scale_a: T | None = None  # [rows, depth], in blocks
    scale_b: T | None = None  # [columns, depth]
    bias: T | None = None  # [columns]
    closed: tuple[T, ...] = ()  # what the epilogue reads


class Form(NamedTuple):
    """What is compiled in."""

    dtypes: tuple[DType, DType]  # in which a and b are multiplied
    sharings: tuple[Sharing, Sharing]
    epilogue: tk.Inlined | None
    fast_sums: bool = False

    @property
    def is_stepwise(self) -> bool:
        return any(sharing.depth is not None for sharing in self.sharings)

    @property
    def is_in_blocks(self) -> bool:
        return any(BLOCK in sharing for sharing in self.sharings)


@tk.kernel(
    independent=1,
    whole=["extras"],
    runtime=EVERY_AXIS,
    operations=lambda results, a, b, *_, **__: operations(results.c, a, b),
)
def finished_product(
    ker: tk.Block,
    results: Results[tk.Global],
    a: tk.Global,
    b: tk.Global,
    extras: Extras[tk.Global],
    *,
    form: Form,
    tiles: tuple[Tiles, ...],
) -> None:
    """c = epilogue((a * scale_a) @ (b * scale_b) + bias). A scale that varies along the sum applies to each step's."""
    tile = ker.choose(*tiles)
    ker.launch(tile.warps, cluster=tile.cluster)
    *batches, m, n = results.c.shape
    bands = Bands(ker, tile, m, n)
    along = tk.blocks(a.shape[-1], tile.depth)
    reads_tensors = bool(extras.closed) or any(isinstance(x, tk.Global) for x in extras)

    for batch, *job in bands.work(*batches):
        rows, cols = bands.own_part(*job)
        loaded, rows = (rows, rows) if form.is_in_blocks else bands.moved_inside(rows)  # to keep to one scale

        def operands(step: tk.Scalar) -> tuple[tk.Global, tk.Global]:
            left, right = a[*batch, loaded, along[step]], b[*batch, along[step], cols]
            return left.cast(form.dtypes[0]), right.cast(form.dtypes[1])

        def add(total: tk.RegisterTile, a_tile: tk.SharedTile, b_tile: tk.SharedTile, step: tk.Scalar) -> None:
            if form.is_stepwise:
                term = ker.mma(a_tile, b_tile)
                total.assign(tk.apply(_add_scaled, total, term, *_scales(extras, form, rows, cols, along[step].start)))
            else:
                ker.mma(a_tile, b_tile, into=total, fast_sums=form.fast_sums)

        total, own_cols = summed(ker, tile, along.count, operands, cols, add)
        finish = functools.partial(_finish, results, extras, form, batch, rows)
        tiles_of_results = finished(ker, total, own_cols, finish, reads_tensors=reads_tensors)
        for out, values in zip(results, tiles_of_results, strict=False):
            assert out is not None
            out[*batch, rows, own_cols] = values


def _finish(
    results: Results[tk.Global],
    extras: Extras[tk.Global],
    form: Form,
    batch: Sequence[tk.Scalar],
    rows: tk.Span,
    total: tk.RegisterTile,
    cols: tk.Span,
) -> list[tk.Tile]:
    """A tile for each result."""
    bias = 0.0 if extras.bias is None else extras.bias[None, cols]
    scales = (1.0, 1.0) if form.is_stepwise else _scales(extras, form, rows, cols, 0)
    before = after = tk.apply(lambda total, bias, *scales: _add_scaled(bias, total, *scales), total, bias, *scales)
    if form.epilogue is not None:
        after = before.like(form.epilogue([before, *batch, rows.indices, cols.indices.T], extras.closed))
    return [x.cast(out.dtype) for x, out in zip((after, before), results, strict=True) if out is not None]


def _scales(extras: Extras[tk.Global], form: Form, rows: tk.Span, cols: tk.Span, depth: tk.Int) -> tuple[Any, Any]:
    of_a = 1.0 if extras.scale_a is None else scale_at(extras.scale_a, form.sharings[0], rows, depth)
    of_b = 1.0 if extras.scale_b is None else scale_at(extras.scale_b, form.sharings[1], cols, depth).T
    return of_a, of_b


def _add_scaled(total: tk.Scalar, term: tk.Scalar, of_a: tk.Scalar, of_b: tk.Scalar) -> tk.Scalar:
    return total + term * (of_a * of_b)


@tk.kernel(independent=1, whole=["closed"], runtime=EVERY_AXIS)
def epilogue_backward(
    ker: tk.Block,
    grad: tk.Global,
    dc: tk.Global,
    before: tk.Global | None,
    closed: tuple[tk.Global, ...],
    *,
    epilogue: tk.Inlined,
    tensor: int | None,
) -> None:
    """dc times the epilogue's derivative: by its input, or by one `tensor`, at whose indices the terms are added."""
    *batches, m, n = dc.shape
    for *batch, rows, cols in ker.work(*batches, tk.blocks(m, _ROWS), tk.blocks(n, _COLS), persistent=False):
        given = ker.load(dc[*batch, rows, cols], wide=True)
        x = None if before is None else given.like(before[*batch, rows, cols])
        arguments = [x, *batch, rows.indices, cols.indices.T]
        if tensor is None:
            grad[*batch, rows, cols] = given * epilogue.derivative(0)(arguments, closed)
            continue
        exists = (rows.indices < m) & (n > cols.indices.T)
        for read in epilogue.reads(tensor):
            terms = tk.where(exists, given * read.derivative(arguments, closed), 0.0)
            add_at(ker, grad, read.key(arguments, closed), terms)
