"""x @ w.T, for weights packed two to a byte, with a scale for each group of 64. They are never expanded in memory."""

import numpy as np
from tinygrad import Tensor, dtypes

import tinytk as tk

GROUP = 64


@tk.kernel(runtime={"out": (0,), "x": (0,)})
def int4_product(ker: tk.Block, out: tk.Global, x: tk.Global, packed: tk.Global, scales: tk.Global) -> None:
    dtype = ker.target.operand_dtype(x.dtype)
    for rows, cols in ker.work(tk.blocks(x.shape[0], 64), tk.blocks(packed.shape[0], 64)):

        def operands(group: tk.Scalar) -> tuple[tk.Global, tk.Global]:
            return x[rows, tk.Span(group * GROUP, GROUP)].cast(dtype), packed[cols, tk.Span(group * 32, GROUP // 2)]

        total = ker.zeros(64, 64)
        for group, (inputs, pairs) in ker.pipeline(scales.shape[1], operands):
            weights = tk.concatenate([pairs & 15, pairs >> 4], axis=1).cast(dtypes.int8) - 8
            total += (inputs @ weights.cast(dtype).T) * scales[cols, group].T
        out[rows, cols] = total


random = np.random.default_rng(0)
codes, scales = random.integers(0, 16, (96, 4, GROUP), np.uint8), random.random((96, 4, 1), np.float32)
x = random.integers(-8, 8, (20, 4 * GROUP)).astype(np.float32)
packed = (codes[..., :32] | codes[..., 32:] << 4).reshape(96, -1)
(y,) = int4_product(tk.Output((20, 96), dtypes.float32), Tensor(x), Tensor(packed), Tensor(scales[..., 0]))
assert abs(y.numpy() - x @ ((codes - 8.0) * scales).reshape(96, -1).T).max() < 1e-3
