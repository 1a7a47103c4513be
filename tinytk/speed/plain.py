"""The ops in plain tinygrad, as baselines: here, and for the mixers of examples/train.py. They have few options.

Sequences are [batch, heads, time, dim].
"""

from __future__ import annotations

from tinygrad import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """With its operands and its gradient in memory.

    Otherwise tinygrad would fuse other work into the product, and lose the tensor cores.
    """
    return (a.contiguous() @ b).contiguous().contiguous_backward()


def flash_attention(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool) -> Tensor:
    return q.scaled_dot_product_attention(k, v, is_causal=is_causal)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return x.silu() * y


def hgrn(x: Tensor, g: Tensor) -> tuple[Tensor, None]:
    """Each round doubles the number of steps that an entry has gathered."""
    h, decay, length = x.float(), g.float().exp(), int(x.shape[1])
    for distance in (2**bit for bit in range((length - 1).bit_length())):
        earlier_h, earlier_decay = (each.pad((None, (distance, 0), None))[:, :length] for each in (h, decay))
        h = (h + decay * earlier_h).contiguous().contiguous_backward()
        decay = (decay * earlier_decay).contiguous().contiguous_backward()
    return h.cast(x.dtype), None


def _positions(x: Tensor) -> tuple[Tensor, Tensor]:
    positions = Tensor.arange(x.shape[2])
    return positions[:, None], positions[None]


def _decays(g: Tensor) -> Tensor:
    """From each token to each later one, and zeros above the diagonal."""
    (row, col), sums = _positions(g), g.float().cumsum(2).contiguous()
    return (row >= col).where(sums[..., None] - sums[..., None, :], -1e4).exp()


def _solved(lower: Tensor, right: Tensor) -> Tensor:
    """inverse(1 - lower) @ right, for a strictly lower triangle. Each round doubles the inverted diagonal blocks."""
    row, col = _positions(lower)
    inverse = ((row == col) + (row // 2 == col // 2).where(lower, 0)).contiguous()
    for bit in range(1, (int(lower.shape[2]) - 1).bit_length()):
        corners = ((row ^ col) >> bit == 1).where(matmul(inverse, lower), 0)
        inverse = (inverse + matmul(corners, inverse)).contiguous()
    return matmul(inverse, right.contiguous())


def linear_attention(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor) -> tuple[Tensor, None]:
    return matmul((matmul(q, k.transpose(2, 3)) * _decays(g) * int(q.shape[3]) ** -0.5).cast(v.dtype), v), None


def causal_conv1d(x: Tensor, weight: Tensor, *, silu: bool) -> tuple[Tensor, None]:
    """x is [batch, time, width]."""
    length, taps = int(x.shape[1]), int(weight.shape[1])
    padded = x.float().pad((None, (taps - 1, 0), None))
    y = Tensor.usum(*(padded[:, tap : tap + length] * weight[:, tap] for tap in range(taps)))
    return (y.silu() if silu else y).cast(x.dtype).contiguous().contiguous_backward(), None


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, *, normalize_qk: bool) -> tuple[Tensor, None]:
    """The chunkwise formula, with the whole sequence as the chunk."""
    (row, col), dtype, decays = _positions(q), q.dtype, _decays(g).contiguous()
    q, k, v, strength = (x.float().contiguous() for x in (q, k, v, beta[..., None]))
    if normalize_qk:
        q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).contiguous() for x in (q, k))
    lower = (row > col).where(-strength * decays * matmul(k, k.transpose(2, 3)), 0).contiguous()
    scores = matmul(q, k.transpose(2, 3)) * decays * int(q.shape[3]) ** -0.5
    return matmul(scores, _solved(lower, strength * v)).cast(dtype), None


def path_attention(q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor) -> tuple[Tensor, None]:
    """docs/path.md's formula for one block, with the whole sequence as the block."""
    (row, col), dtype = _positions(q), q.dtype
    q, k, v, w, strength = (x.float().contiguous() for x in (q, k, v, w, beta[..., None]))
    lower = (row > col).where(-strength * matmul(w, w.transpose(2, 3)), 0).contiguous()
    z = _solved(lower, (row > col).where(strength * matmul(w, k.transpose(2, 3)), 0))
    logits = matmul(q, k.transpose(2, 3)) - matmul((row >= col).where(matmul(q, w.transpose(2, 3)), 0), z)
    return matmul((row >= col).where(logits * int(q.shape[3]) ** -0.5, -1e30).softmax(), v).cast(dtype), None
