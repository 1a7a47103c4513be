"""Step 6: an op of your own, with a gradient: silu(x @ weight + bias) in one kernel.

Forward also writes what goes into the silu. Backward sends the gradient through it in a second kernel, and leaves the two products to the
shipped matmul.
"""
from collections.abc import Mapping

from tinygrad import Tensor, dtypes

import tinytk as tk
from tinytk.kernels import matmul


@tk.kernel
def dense_forward(ker: tk.Block, y: tk.Global, z: tk.Global, x: tk.Global, weight: tk.Global, bias: tk.Global) -> None:
    dtype = ker.target.operand_dtype(x.dtype, weight.dtype)
    for rows, cols in ker.work(tk.blocks(y.shape[0], 64), tk.blocks(y.shape[1], 64)):
        total = ker.zeros(64, 64)
        for _, (left, right) in ker.pipeline(tk.blocks(x.shape[1], 32), x[rows].cast(dtype).T, weight[:, cols].cast(dtype)):
            ker.mma(left.T, right, into=total)
        total += bias[None, cols]  # the result is still in registers, so the rest costs no pass over memory
        z[rows, cols], y[rows, cols] = total, total * tk.sigmoid(total)


@tk.kernel
def silu_backward(ker: tk.Block, dz: tk.Global, dbias: tk.Global, dy: tk.Global, z: tk.Global) -> None:
    for rows, cols in ker.work(tk.blocks(z.shape[0], 32), tk.blocks(z.shape[1], 64), persistent=False):
        before = ker.load(z[rows, cols], wide=True)  # laid out for memory, since there is no product here
        gate = tk.sigmoid(before)
        dz[rows, cols] = grad = gate * (1 + before * (1 - gate)) * dy[rows, cols]
        dbias[None, cols].atomic_add(grad.sum(0))  # many blocks add to the same columns


@dense_forward.gradient
def _(grads: Mapping[str, Tensor], y: Tensor, z: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Gets the outputs' gradients by name and the kernel's own arguments, and returns the inputs' gradients by name."""
    dz, dbias = silu_backward(tk.Output.like(z), tk.Output(bias.shape, dtypes.float32, zeroed=True), grads["y"], z)
    return {"x": matmul(dz, weight.T), "weight": matmul(x.T, dz), "bias": dbias}


def dense(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    output = tk.Output((x.shape[0], weight.shape[1]), x.dtype)
    return dense_forward(output, output, x, weight, bias)[0]


inputs = x, weight, bias = Tensor.randn(100, 72).realize(), (Tensor.randn(72, 88) / 8).realize(), Tensor.randn(88).realize()
ours, theirs = ([y, *y.square().sum().gradient(*inputs)] for y in (dense(*inputs), (x @ weight + bias).silu()))

for name, got, want in zip(("y", "dx", "dweight", "dbias"), ours, theirs, strict=True):
    error = ((got - want).square().sum() / want.square().sum()).sqrt().item()
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-2
