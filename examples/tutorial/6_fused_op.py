"""Step 6: an op of your own, with a gradient: silu(x @ weight + bias) in one kernel.

Forward also writes what goes into the silu, and saves it. Backward sends the gradient through the silu in a second
kernel, and leaves the two products to the shipped matmul.
"""
from typing import Generic, NamedTuple, TypeVar

from tinygrad import Tensor, dtypes

import tinytk as tk
from tinytk.kernels import matmul

T = TypeVar("T")


class Results(NamedTuple, Generic[T]):
    """Tensors that travel together. The caller passes Outputs, the kernel gets Globals, and Tensors come back."""
    y: T
    z: T  # what goes into the silu


class Saved(NamedTuple):
    x: Tensor
    weight: Tensor
    z: Tensor


@tk.kernel
def dense_forward(ker: tk.Block, out: Results[tk.Global], x: tk.Global, weight: tk.Global, bias: tk.Global) -> None:
    dtype = ker.target.operand_dtype(x.dtype, weight.dtype)
    for rows, cols in ker.work(tk.blocks(x.shape[0], 64), tk.blocks(weight.shape[1], 64)):
        total = ker.zeros(64, 64)
        for _, (left, right) in ker.pipeline(tk.blocks(x.shape[1], 32), x[rows].cast(dtype).T, weight[:, cols].cast(dtype)):
            ker.mma(left.T, right, into=total)
        total += bias[None, cols]  # the result is still in registers, so the rest costs no pass over memory
        out.z[rows, cols] = total
        out.y[rows, cols] = total * tk.sigmoid(total)


@tk.kernel
def silu_backward(ker: tk.Block, dz: tk.Global, dbias: tk.Global, dy: tk.Global, z: tk.Global) -> None:
    for rows, cols in ker.work(tk.blocks(z.shape[0], 32), tk.blocks(z.shape[1], 64), persistent=False):
        before = ker.load(z[rows, cols], wide=True)  # laid out for memory, since there is no product here
        gate = tk.sigmoid(before)
        grad = gate * (1 + before * (1 - gate)) * dy[rows, cols]
        dz[rows, cols] = grad
        dbias[None, cols].atomic_add(grad.sum(0))  # many blocks add to the same columns


@tk.op
def dense(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Saved]:
    """Launches any kernels, and returns its result and what its gradient needs. A caller gets the result alone."""
    output = tk.Output((x.shape[0], weight.shape[1]), x.dtype)
    (out,) = dense_forward(Results(y=output, z=output), x, weight, bias)
    return out.y, Saved(x, weight, out.z)


@dense.gradient
def _(dy: Tensor, saved: Saved) -> dict[str, Tensor]:
    """Gets the result's gradient and what was saved, and returns the inputs' gradients by name."""
    zeros = tk.Output((saved.z.shape[1],), dtypes.float32, zeroed=True)
    dz, dbias = silu_backward(tk.Output.like(saved.z), zeros, dy, saved.z)
    return {"x": matmul(dz, saved.weight.T), "weight": matmul(saved.x.T, dz), "bias": dbias}


x = Tensor.randn(100, 72).realize()
weight = (Tensor.randn(72, 88) / 8).realize()
bias = Tensor.randn(88).realize()


def with_gradients(y: Tensor) -> list[Tensor]:
    return [y, *y.square().sum().gradient(x, weight, bias)]


ours = with_gradients(dense(x, weight, bias))
theirs = with_gradients((x @ weight + bias).silu())

for name, got, want in zip(("y", "dx", "dweight", "dbias"), ours, theirs, strict=True):
    error = ((got - want).square().sum() / want.square().sum()).sqrt().item()
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-2
