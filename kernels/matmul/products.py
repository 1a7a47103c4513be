"""The plain product as an op. Its gradient is two more, on transposed views."""

from __future__ import annotations

import functools

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import all_int

import tinytk as tk

from ..repack import repack, repacked
from ..sizes import Size
from .launches import launch
from .tiles import Axis

_SMALLEST_TILE = 64  # fewer tokens take as long as this many
# What each axis of a product becomes.
_IN_DA: dict[Axis, Axis] = {"rows": "rows", "cols": "depth", "depth": "cols"}
_IN_DB: dict[Axis, Axis] = {"rows": "depth", "cols": "cols", "depth": "rows"}
_TRANSPOSED: dict[Axis, Axis] = {"rows": "cols", "cols": "rows", "depth": "depth"}


@tk.op
def multiply(
    a: Tensor,
    b: Tensor,
    *,
    operand_dtype: DType,
    dtype: DType,
    rank: int,
    order: tuple[int, ...] = (),
    tokens: Axis = "rows",
    is_gradient: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """a @ b, for operands with the same batches. `dtype`, `rank` and `order` are the result's.

    An operand may have no batches, and is then broadcast. If the result has none, it is summed over them.
    """
    if is_gradient and _is_one_token(a, b, tokens):
        return _as_two_tokens(a, b, operand_dtype, dtype, tokens), (a, b)
    result = tk.Output(_shape_of(a, b)[-rank:], dtype, order=order)
    left, right = loadable_operands(a, b, operand_dtype, tokens)
    return launch(result, left, right, operand_dtype, tokens, is_gradient), (a, b)


def _is_one_token(a: Tensor, b: Tensor, tokens: Axis) -> bool:
    is_plain = a.ndim == b.ndim == 2 and isinstance(a.device, str) and isinstance(b.device, str)
    return is_plain and all_int(a.shape + b.shape) and _token_count(a, b, tokens) == 1


def _as_two_tokens(a: Tensor, b: Tensor, operand_dtype: DType, dtype: DType, tokens: Axis) -> Tensor:
    """A size of 1 is compiled in, and one token is too rare in training for kernels of its own."""

    def with_zeros(row: Tensor) -> Tensor:
        return repack(tk.Output((2, row.shape[1]), row.dtype), row, None, width=256)[0]

    left = with_zeros(a) if tokens == "rows" else with_zeros(a.T).T if tokens == "depth" else a
    right = with_zeros(b) if tokens == "depth" else with_zeros(b.T).T if tokens == "cols" else b
    result = tk.Output(_shape_of(left, right), dtype)
    product = launch(result, *loadable_operands(left, right, operand_dtype, tokens), operand_dtype, tokens, True)
    return product[: a.shape[0], : b.shape[1]]


def _token_count(a: Tensor, b: Tensor, tokens: Axis) -> Size:
    return {"rows": a.shape[-2], "cols": b.shape[-1], "depth": a.shape[-1]}[tokens]


@multiply.gradient
def _gradients(
    dc: Tensor, operands: tuple[Tensor, Tensor], *, dtype: DType, tokens: Axis, **_: object
) -> dict[str, Tensor]:
    return product_gradients(dc.cast(dtype), *operands, tokens)


def product_gradients(dc: Tensor, a: Tensor, b: Tensor, tokens: Axis) -> dict[str, Tensor]:
    """da = dc @ b^T, and db = a^T @ dc."""
    # A float32 gradient may be of any size, so it must not be rounded to float16.
    dc_rounded = dtypes.bfloat16 if dc.dtype == dtypes.float32 else dc.dtype
    target = tk.target_for(dc.device)
    da = _product_like(a, dc, transposed(b), target.operand_dtype(dc_rounded, b.dtype), _IN_DA[tokens])
    db = _product_like(b, transposed(a), dc, target.operand_dtype(dc_rounded, a.dtype), _IN_DB[tokens])
    return {"a": da, "b": db}


def _product_like(like: Tensor, left: Tensor, right: Tensor, operand_dtype: DType, tokens: Axis) -> Tensor:
    """left @ right, stored as `like` is. So a weight that came transposed gets its gradient transposed."""
    order = tk.Output.like(like).order
    product = functools.partial(
        multiply, operand_dtype=operand_dtype, dtype=like.dtype, rank=like.ndim, is_gradient=True
    )
    if order[-1] == like.ndim - 1:
        return product(left, right, order=order, tokens=tokens)
    return transposed(product(transposed(right), transposed(left), tokens=_TRANSPOSED[tokens]))


def loadable_operands(a: Tensor, b: Tensor, dtype: DType, tokens: Axis = "rows") -> tuple[Tensor, Tensor]:
    """With the same batches, and repacked where that pays."""
    shape = _shape_of(a, b)
    count = _token_count(a, b, tokens)
    idle = _SMALLEST_TILE / count if isinstance(count, int) and 1 < count < _SMALLEST_TILE else 1
    left, right = _loadable(a, dtype, shape[-1], b, idle), _loadable(b, dtype, shape[-2], a, idle)
    return broadcast(left, shape), broadcast(right, shape)


def _shape_of(a: Tensor, b: Tensor) -> tuple[Size, ...]:
    return *max(a.shape[:-2], b.shape[:-2], key=len), a.shape[-2], b.shape[-1]


def _loadable(x: Tensor, dtype: DType, uses: Size, partner: Tensor, idle: float) -> Tensor:
    copy = repacked(x, dtype, uses, partner, idle=idle)
    return x if copy is None else copy


def broadcast(x: Tensor, result_shape: tuple[Size, ...]) -> Tensor:
    return x.expand(*result_shape[:-2], *x.shape[-2:])


def transposed(x: Tensor) -> Tensor:
    return x.transpose(-1, -2)
