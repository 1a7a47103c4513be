"""Step 2: reduce along rows, mask an edge, and carry values through a loop.

The rows may be of any length, so one loop finds each row's peak and sum, and another writes the weights.
"""
import math

from tinygrad import Tensor

import tinytk as tk


@tk.kernel
def softmax(ker: tk.Block, out: tk.Global, x: tk.Global) -> None:
    height, width = x.shape  # plain ints: a kernel is compiled for each shape
    for rows in ker.work(tk.blocks(height, 16)):
        peak, total = ker.full(16, 1, -math.inf), ker.zeros(16, 1)
        for cols in ker.range(tk.blocks(width, 128)):  # a real loop on the GPU. Python runs its body once
            tile = tk.where(width > cols.indices.T, ker.load(x[rows, cols]), -math.inf)  # zeros past the edge would count
            highest = tk.maximum(peak, tile.max(1))
            # `total = ...` would only rebind a Python name. assign() and += change the registers.
            total.assign(total * tk.exp(peak - highest) + tk.exp(tile - highest).sum(1))
            peak.assign(highest)
        for cols in ker.range(tk.blocks(width, 128)):
            out[rows, cols] = tk.exp(ker.load(x[rows, cols]) - peak) / total


x = Tensor.randn(50, 300)
(weights,) = softmax(tk.Output.like(x), x)

error = (weights - x.softmax()).abs().max().item()
print(f"largest error: {error:.1e}")
assert error < 1e-6
