"""The baseline's mixers: tinytk's ops in plain tinygrad, as far as the model uses them.

Sequences are [batch, heads, time, dim].
"""

from __future__ import annotations

from tinygrad import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """With its operands and its gradient in memory.

    Otherwise tinygrad would fuse other work into the product, and lose the tensor cores.
    """
    return (a.contiguous() @ b).contiguous().contiguous_backward()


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


def linear_attention(q: Tensor, k: Tensor, v: Tensor, *, g: Tensor) -> tuple[Tensor, None]:
    (row, col), sums = _positions(q), g.float().cumsum(2).contiguous()
    decay = (row >= col).where(sums[..., None] - sums[..., None, :], -1e4).exp()
    return matmul((matmul(q, k.transpose(2, 3)) * decay * int(q.shape[3]) ** -0.5).cast(v.dtype), v), None


def path_attention(q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor) -> tuple[Tensor, None]:
    """docs/path.md's formula for one block, with the whole sequence as the block.

    Each round doubles the inverted diagonal blocks.
    """
    (row, col), dtype = _positions(q), q.dtype
    q, k, v, w, strength = (x.float().contiguous() for x in (q, k, v, w, beta[..., None]))
    lower = (row > col).where(-strength * matmul(w, w.transpose(2, 3)), 0).contiguous()
    inverse = ((row == col) + (row // 2 == col // 2).where(lower, 0)).contiguous()
    for bit in range(1, (int(q.shape[2]) - 1).bit_length()):
        corners = ((row ^ col) >> bit == 1).where(matmul(inverse, lower), 0)
        inverse = (inverse + matmul(corners, inverse)).contiguous()
    z = matmul(inverse, (row > col).where(strength * matmul(w, k.transpose(2, 3)), 0).contiguous())
    logits = matmul(q, k.transpose(2, 3)) - matmul((row >= col).where(matmul(q, w.transpose(2, 3)), 0), z)
    return matmul((row >= col).where(logits * int(q.shape[3]) ** -0.5, -1e30).softmax(), v).cast(dtype), None
