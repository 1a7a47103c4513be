"""Step 5: make the matmul fast, and let a timer pick its tiles.

pipeline() replaces step 3's shared tiles, copies and barriers, and loads later steps while this one computes. On Hopper that means a
loading warp, TMA and wgmma; on other NVIDIA cards, cp.async and mma.sync.
"""
from tinygrad import Tensor

import tinytk as tk


@tk.kernel
def matmul(ker: tk.Block, c: tk.Global, a: tk.Global, b: tk.Global, *, height: int, width: int, stages: int) -> None:
    ker.launch(warps=height // 16)
    dtype = ker.target.operand_dtype(a.dtype, b.dtype)
    for rows, cols in ker.work(tk.blocks(c.shape[0], height), tk.blocks(c.shape[1], width)):
        total = ker.zeros(height, width)
        # A step indexes each source's rows, so `a` goes in transposed. That moves no data.
        for _, (left, right) in ker.pipeline(tk.blocks(a.shape[1], 64), a[rows].cast(dtype).T, b[:, cols].cast(dtype), stages=stages):
            ker.mma(left.T, right, into=total)
        c[rows, cols] = total


a, b = Tensor.randn(512, 256).half().realize(), Tensor.randn(256, 512).half().realize()
output = tk.Output((512, 512), a.dtype)

# The first run times each candidate that fits; DEBUG=1 shows the times. Later runs read the winner from disk.
best = matmul.tune([{"height": size, "width": size, "stages": stages} for size in (64, 128) for stages in (2, 4)], output, a, b)
(c,) = matmul(output, a, b, **best)

error = (c.float() - a.float() @ b.float()).abs().max().item()
print(f"fastest: {best}, largest error: {error:.3f}")
assert error < 0.1
