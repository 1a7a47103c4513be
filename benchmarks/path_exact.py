"""PaTH attention in float64 PyTorch, for lengths at which the op's step-by-step reference would not fit.

docs/path.md has the formulas.
"""

from __future__ import annotations

from typing import Any

from tinytk.kernels.sizes import power_of_two_from

BLOCK = 64


def path_attention(xp: Any, q: Any, k: Any, v: Any, w: Any, beta: Any, head_first: bool) -> Any:
    """One head of one sequence. It is padded to a power of two, which causality hides from the real tokens."""
    shape, length, dim = v.shape, q.shape[1], q.shape[-1]
    padded = max(power_of_two_from(length), BLOCK)
    q, k, v, w, beta = (xp.cat([x, x.new_zeros(1, padded - length, *x.shape[2:])], 1) for x in (q, k, v, w, beta))
    q, k, w = (x.reshape(-1, BLOCK, dim) for x in (q, k, w))
    scaled = w * beta.reshape(-1, BLOCK, 1)
    inverse = xp.linalg.inv(xp.eye(BLOCK, dtype=q.dtype) + (scaled @ w.mT).tril(-1))
    u, z, qw = inverse @ scaled, inverse @ (scaled @ k.mT).tril(-1), (q @ w.mT).tril()
    logits = (q @ k.mT - qw @ z).masked_fill(xp.ones(BLOCK, BLOCK, dtype=xp.bool).triu(1), -xp.inf)
    q, k, crossing = q - qw @ u, k - z.mT @ w, xp.eye(dim, dtype=q.dtype) - w.mT @ u
    while len(crossing) > 1:
        between = q[1::2] @ k[0::2].mT
        logits = xp.cat(
            [xp.cat([logits[0::2], xp.full_like(between, -xp.inf)], 2), xp.cat([between, logits[1::2]], 2)], 1
        )
        q, k = xp.cat([q[0::2], q[1::2] @ crossing[0::2]], 1), xp.cat([k[0::2] @ crossing[1::2].mT, k[1::2]], 1)
        crossing = crossing[1::2] @ crossing[0::2]
    return ((logits[0] * dim**-0.5).softmax(-1) @ v.reshape(-1, shape[-1]))[:length].reshape(shape)
