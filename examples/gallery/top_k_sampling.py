"""Draws a token from each row's k likeliest, in one pass over the logits."""

import math

import numpy as np
from tinygrad import Tensor, dtypes

import tinytk as tk


@tk.kernel(runtime=(0,))
def sample(ker: tk.Block, tokens: tk.Global, logits: tk.Global, heat: tk.Scalar, seed: tk.Scalar, *, k: int) -> None:
    for row in ker.work(logits.shape[0], persistent=False):
        best, ids = ker.full(1, k, -math.inf), ker.zeros(1, k, dtypes.int32)
        for span in ker.range(tk.blocks(logits.shape[1], 1024)):
            new = tk.where(logits.shape[1] > span.indices.T, logits[row, None, span], -math.inf)
            ker.continue_(new.max(1).item() <= best[0, -1].item())
            values, places = tk.topk(new, k)
            merged, order = tk.topk(tk.concatenate([best, values], axis=1), k)
            best.assign(merged)
            ids.assign(tk.concatenate([ids, span.start + places], axis=1)[0, order])
        cumulative = tk.exp((best - best[0, 0]) / heat).cumsum(1)
        drawn = (cumulative >= tk.uniform(seed, row, 0) * cumulative[0, -1]).argmax(1)
        tokens[row] = ids[0, drawn]


logits = Tensor.randn(1, 2500).realize()
(tokens,) = sample(tk.Output((64,), dtypes.int32), logits.expand(64, 2500), 0.7, 1234, k=4)
assert set(tokens.numpy()) == set(np.argsort(logits.numpy()[0])[-4:])
