"""Step 1: add two tiles.

A kernel is a function that tinytk traces once. Its tensors arrive as windows on global memory, and indexing one gives a tile.
"""
from tinygrad import Tensor

import tinytk as tk


@tk.kernel
def add(ker: tk.Block, out: tk.Global, a: tk.Global, b: tk.Global) -> None:
    # work() deals the tiles out among the GPU's blocks. `rows` and `cols` are spans: a fixed size, from a start known at run time.
    for rows, cols in ker.work(tk.blocks(out.shape[0], 32), tk.blocks(out.shape[1], 64)):
        left, right = ker.load(a[rows, cols]), ker.load(b[rows, cols])  # each is now spread over the registers of the block's threads
        out[rows, cols] = left + right


# No size here is a multiple of the tile. What overhangs a tensor loads as zero, and is not stored.
a, b = Tensor.randn(100, 70).realize(), Tensor.randn(100, 70).realize()
(total,) = add(tk.Output.like(a), a, b)  # lazy, like any Tensor

error = (total - (a + b)).abs().max().item()
print(f"largest error: {error}")
assert error == 0
