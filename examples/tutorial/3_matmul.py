"""Step 3: a matmul with nothing hidden: shared tiles, register tiles, barriers and a product for each warp.

The block copies a tile of each operand to shared memory. Each warp then multiplies its own rows, on the tensor cores.
"""
from tinygrad import Tensor

import tinytk as tk

ROWS, COLS, DEPTH = 64, 64, 32


@tk.kernel
def matmul(ker: tk.Block, c: tk.Global, a: tk.Global, b: tk.Global) -> None:
    ker.launch(warps=4)
    warp, dtype = ker.warp, ker.target.operand_dtype(a.dtype, b.dtype)  # tensor cores take 16-bit floats
    a_shared, b_shared = ker.shared(ROWS, DEPTH, dtype), ker.shared(DEPTH, COLS, dtype)

    for rows, cols in ker.work(tk.blocks(c.shape[0], ROWS), tk.blocks(c.shape[1], COLS)):
        own_rows = warp.part(rows)  # a quarter of them on a GPU, and all on the CPU
        total = warp.zeros(own_rows.size, COLS)
        for depth in ker.range(tk.blocks(a.shape[1], DEPTH)):
            a_shared.store(a[rows, depth])
            b_shared.store(b[depth, cols])
            ker.sync()  # every warp has written its share
            a_registers, b_registers = warp.load(warp.part(a_shared)), warp.load(b_shared)
            warp.mma(a_registers, b_registers, into=total)
            ker.sync()  # every warp has read, so the next step may overwrite
        c[own_rows, cols] = total


a, b = Tensor.randn(100, 90), Tensor.randn(90, 130)
(c,) = matmul(tk.Output((100, 130), a.dtype), a, b)

error = ((c - a @ b).square().sum() / (a @ b).square().sum()).sqrt().item()
print(f"relative error: {error:.1e}")
assert error < 5e-3
