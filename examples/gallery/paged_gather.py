"""Gathers each sequence's keys from the pages of a cache. A page of -1, like any index outside, gives zeros."""

import numpy as np
from tinygrad import Tensor, dtypes

import tinytk as tk


@tk.kernel(runtime={"out": (0, 1), "pages": (0,), "table": (0, 1)})
def paged_gather(ker: tk.Block, out: tk.Global, pages: tk.Global, table: tk.Global) -> None:
    page_size = pages.shape[1]
    for sequence in ker.work(out.shape[0]):

        def keys_at(tokens: tk.Span) -> tk.Global:
            return pages[table[sequence, tokens.indices // page_size], tokens.indices % page_size]

        for tokens, (keys,) in ker.pipeline(tk.blocks(out.shape[1], 64), keys_at):
            out[sequence, tokens] = keys


pages = np.random.default_rng(0).standard_normal((40, 16, 64), np.float32)
table = np.array([[7, 3, 39, 0, 12], [5, 21, -1, -1, -1]], np.int32)
(keys,) = paged_gather(tk.Output((2, 75, 64), dtypes.float32), Tensor(pages), Tensor(table))

want = np.where(table[..., None, None] >= 0, pages[table], 0).reshape(2, 80, 64)
assert np.array_equal(keys.numpy(), want[:, :75])
