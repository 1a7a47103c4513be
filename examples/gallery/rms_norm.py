"""RMSNorm and its gradient. The number of rows is a run-time value, so a new length compiles nothing."""

from tinygrad import Tensor

import tinytk as tk


def padded_row(x: tk.Global) -> tk.Span:
    return tk.Span(0, 1 << (x.shape[1] - 1).bit_length())


@tk.kernel(runtime=(0,))
def rms_norm(ker: tk.Block, out: tk.Global, x: tk.Global, gain: tk.Global) -> None:
    cols = padded_row(x)
    for rows in ker.work(tk.blocks(x.shape[0], 4), persistent=False):
        tile = ker.load(x[rows, cols], wide=True)
        out[rows, cols] = tile * tk.rsqrt((tile * tile).sum(1) / x.shape[1] + 1e-6) * gain[None, cols]


@tk.kernel(runtime=(0,))
def backward(ker: tk.Block, dx: tk.Global, dgain: tk.Global, dy: tk.Global, x: tk.Global, gain: tk.Global) -> None:
    cols = padded_row(x)
    for rows in ker.work(tk.blocks(x.shape[0], 4), persistent=False):
        tile, upstream = ker.load(x[rows, cols], wide=True), ker.load(dy[rows, cols], wide=True)
        inverse = tk.rsqrt((tile * tile).sum(1) / x.shape[1] + 1e-6)
        unit, scaled = tile * inverse, upstream * gain[None, cols]
        dx[rows, cols] = (scaled - unit * (scaled * unit).sum(1) / x.shape[1]) * inverse
        dgain[None, cols].atomic_add((upstream * unit).sum(0))


@rms_norm.gradient
def _(grads: dict[str, Tensor], out: Tensor, x: Tensor, gain: Tensor) -> dict[str, Tensor]:
    dx, dgain = backward(tk.Output.like(x), tk.Output.like(gain, zeroed=True), grads["out"], x, gain)
    return {"x": dx, "gain": dgain}


x, gain = Tensor.randn(37, 1000), Tensor.randn(1000)
ours, theirs = rms_norm(tk.Output.like(x), x, gain)[0], x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain
for got, want in zip(*([y, *y.square().sum().gradient(x, gain)] for y in (ours, theirs)), strict=True):
    assert (got - want).abs().max().item() < 1e-4 * want.abs().max().item()
