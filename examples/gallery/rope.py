"""Rotary position embedding, in place. The first position is a run-time number."""

import numpy as np
from tinygrad import Tensor

import tinytk as tk


@tk.kernel(runtime=(1,))
def rope(ker: tk.Block, x: tk.Global, first: tk.Scalar, *, base: float = 10_000.0) -> None:
    heads, length, dim = x.shape
    for head, rows in ker.work(heads, tk.blocks(length, 16), persistent=False):
        pairs = tk.Span(0, dim // 2).indices.T
        angles = (first + rows.indices) * base ** (-2 * pairs / dim)
        tile = ker.load(x[head, rows], wide=True)
        even, odd = tile[:, ::2], tile[:, 1::2]
        tile[:, ::2] = even * tk.cos(angles) - odd * tk.sin(angles)
        tile[:, 1::2] = even * tk.sin(angles) + odd * tk.cos(angles)
        x[head, rows] = tile


q = Tensor.randn(3, 20, 64).realize()
before = q.numpy().view(np.complex64)
rope(tk.InPlace(q), 100)

turns = np.exp(1j * np.arange(100, 120)[:, None] * 10_000.0 ** -np.linspace(0, 1, 32, endpoint=False))
assert abs(q.numpy().view(np.complex64) - before * turns).max() < 1e-3
