"""SwiGLU's two kernels, on matrices. Without `y`, `x` holds the gate and then y in each row, and so does its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tinytk as tk

from ..checks import power_of_two_from

_TILE_ELEMENTS, _WIDEST = 2048, 256


def _tiles(ker: tk.Block, matrix: tk.Global) -> Iterator[Any]:
    rows, width = matrix.shape
    cols = min(power_of_two_from(width), _WIDEST)
    return ker.work(tk.blocks(rows, _TILE_ELEMENTS // cols), tk.blocks(width, cols), persistent=False)


def _halves(x: tk.Global, y: tk.Global | None) -> tuple[tk.Global, tk.Global]:
    return (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]) if y is None else (x, y)


@tk.kernel(independent=1)
def swiglu_forward(ker: tk.Block, out: tk.Global, x: tk.Global, y: tk.Global | None) -> None:
    for here in _tiles(ker, out):
        gate, value = (ker.load(half[here], wide=True) for half in _halves(x, y))
        out[here] = gate * tk.sigmoid(gate) * value


@tk.kernel(independent=1)
def swiglu_gradients(
    ker: tk.Block,
    dx: tk.Global,
    dy: tk.Global | None,
    out: tk.Global | None,
    grad: tk.Global,
    x: tk.Global,
    y: tk.Global | None,
) -> None:
    gate_grad, value_grad = _halves(dx, dy)
    for here in _tiles(ker, grad):
        gate, value, upstream = (ker.load(source[here], wide=True) for source in (*_halves(x, y), grad))
        sigmoid = tk.sigmoid(gate)
        silu = gate * sigmoid
        gate_grad[here] = upstream * value * (sigmoid + silu * (1 - sigmoid))
        value_grad[here] = upstream * silu
        if out is not None:
            out[here] = silu * value
