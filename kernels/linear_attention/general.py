"""Gates per channel, grouped heads and wide values. These run on the delta rule's kernels, with nothing erased.

Here the two steps of normalize.py, the column of ones and the division, are kernels of their own.
"""

from __future__ import annotations

from collections.abc import Iterator

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..delta import arguments as delta_arguments
from ..delta.launches import chunkwise
from ..sizes import power_of_two_from
from .arguments import Inputs
from .normalize import EPSILON

_TILE_ELEMENTS = 2048


def general_attention(
    inputs: Inputs[Tensor],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    scale: float,
    normalize: bool,
    final_shape: tuple[int, ...] | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g = inputs
    without_beta = delta_arguments.Inputs(q, k, _with_ones(v) if normalize else v, None, g)
    dtype = dtypes.float32 if normalize else q.dtype
    sums, final = chunkwise(without_beta, initial, cu_seqlens, scale=scale, dtype=dtype, final_shape=final_shape)
    return _divided(sums, dtype=q.dtype) if normalize else sums, final


@tk.op
def _with_ones(v: Tensor) -> tuple[Tensor, None]:
    (wider,) = linear_append_ones(tk.Output.like(v, shape=(*v.shape[:3], v.shape[3] + 1)), v)
    return wider, None


@_with_ones.gradient
def _with_ones_gradient(grad: Tensor, _: None) -> dict[str, Tensor]:
    return {"v": grad[..., :-1]}


@tk.op
def _divided(sums: Tensor, *, dtype: DType) -> tuple[Tensor, Tensor]:
    (o,) = linear_divide(tk.Output.like(sums, shape=(*sums.shape[:3], sums.shape[3] - 1), dtype=dtype), sums)
    return o, sums


@_divided.gradient
def _divided_gradient(do: Tensor, sums: Tensor, *, dtype: DType) -> dict[str, Tensor]:
    (sum_grads,) = linear_divide_backward(tk.Output.like(sums), do, sums)
    return {"sums": sum_grads}


@tk.kernel(independent=2, runtime=(0, 2))
def linear_append_ones(ker: tk.Block, wider: tk.Global, v: tk.Global) -> None:
    """wider = [v, 1]."""
    for rows, dims in _tiles(ker, v):
        wider[*rows, : v.shape[3]][:, dims] = ker.load(v[*rows, dims], wide=True)
        wider[*rows, v.shape[3]] = 1.0


@tk.kernel(independent=2, runtime=(0, 2))
def linear_divide(ker: tk.Block, o: tk.Global, sums: tk.Global) -> None:
    """o = numerator / (denominator + EPSILON), where sums = [numerator, denominator]."""
    for rows, dims in _tiles(ker, o):
        o[*rows, dims] = ker.load(sums[*rows, dims], wide=True) / (sums[*rows, o.shape[3]] + EPSILON)


@tk.kernel(independent=2, runtime=(0, 2))
def linear_divide_backward(ker: tk.Block, sum_grads: tk.Global, do: tk.Global, sums: tk.Global) -> None:
    """sum_grads = [do, -sum(o * do)] / (denominator + EPSILON)."""
    last = do.shape[3]
    for rows, dims in _tiles(ker, do):
        inverses = 1 / (sums[*rows, last] + EPSILON)
        numerator_grads = ker.load(do[*rows, dims], wide=True) * inverses
        sum_grads[*rows, :last][:, dims] = numerator_grads
        sum_grads[*rows, last] = -(numerator_grads * sums[*rows, dims]).sum(1) * inverses


def _tiles(ker: tk.Block, x: tk.Global) -> Iterator[tuple[tuple[tk.Scalar, tk.Scalar, tk.Span], tk.Span]]:
    """Each has whole rows of x."""
    batches, heads, length, width = x.shape
    dims = tk.Span(0, power_of_two_from(width))
    for rows in ker.work(batches, heads, tk.blocks(length, _TILE_ELEMENTS // dims.size), persistent=False):
        yield rows, dims
