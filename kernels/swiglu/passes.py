"""SwiGLU's two kernels. Without `y`, each row of `x` holds the gate and then the value, as does dx's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import tinytk as tk

from ..sizes import EVERY_AXIS, power_of_two_from

T = TypeVar("T")

_TILE_ELEMENTS, _WIDEST = 2048, 256
_ALL_BUT_LAST = range(-len(EVERY_AXIS), -1)


class Gradients(NamedTuple, Generic[T]):
    dx: T
    dy: T | None
    out: T | None  # the forward result again, for a caller that did not keep it


@tk.kernel(independent=1, runtime=_ALL_BUT_LAST)
def swiglu_forward(ker: tk.Block, out: tk.Global, x: tk.Global, y: tk.Global | None) -> None:
    """out = silu(gate) * value, where silu(gate) = gate * sigmoid(gate).

    Element-wise, with a block for each tile.
    """
    gates, values = _halves(x, y)
    for here in _tiles(ker, out):
        gate = ker.load(gates[here], wide=True)
        value = ker.load(values[here], wide=True)
        out[here] = gate * tk.sigmoid(gate) * value


@tk.kernel(independent=1, runtime=_ALL_BUT_LAST)
def swiglu_gradients(
    ker: tk.Block, results: Gradients[tk.Global], grad: tk.Global, x: tk.Global, y: tk.Global | None
) -> None:
    """dgate = grad * value * silu'(gate) and dvalue = grad * silu(gate), where silu' = sigmoid + silu * (1 - sigmoid).

    Element-wise, with a block for each tile. It recomputes the sigmoid, so forward saves only its inputs.
    """
    gates, values = _halves(x, y)
    gate_grads, value_grads = _halves(results.dx, results.dy)
    for here in _tiles(ker, grad):
        gate = ker.load(gates[here], wide=True)
        value = ker.load(values[here], wide=True)
        upstream = ker.load(grad[here], wide=True)
        sigmoid = tk.sigmoid(gate)
        silu = gate * sigmoid
        gate_grads[here] = upstream * value * (sigmoid + silu * (1 - sigmoid))
        value_grads[here] = upstream * silu
        if results.out is not None:
            results.out[here] = silu * value


def _halves(x: tk.Global, y: tk.Global | None) -> tuple[tk.Global, tk.Global]:
    if y is not None:
        return x, y
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:]


def _tiles(ker: tk.Block, x: tk.Global) -> Iterator[tuple[tk.Scalar | tk.Span, ...]]:
    *batches, rows, widest = x.shape
    width = min(power_of_two_from(widest), _WIDEST)
    tiles = tk.blocks(rows, _TILE_ELEMENTS // width), tk.blocks(x.length(-1), width)
    return ker.work(*batches, *tiles, persistent=False)
