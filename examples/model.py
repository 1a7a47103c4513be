"""A small byte-level transformer."""
from __future__ import annotations

from collections.abc import Callable

from tinygrad import Tensor, nn

Attention = Callable[..., Tensor]


class Layer:
    def __init__(self, width: int, heads: int):
        self.heads = heads
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def __call__(self, x: Tensor, attention: Attention) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.before_attention(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = (qkv[:, :, i].transpose(1, 2) for i in range(3))
        x = x + self.mix(attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, width))
        return x + self.down(self.up(self.before_mlp(x)).gelu())


class Transformer:
    def __init__(self, layers: int, width: int, heads: int, length: int):
        self.embed, self.positions = nn.Embedding(256, width), Tensor.randn(length, width) * 0.02
        self.layers = [Layer(width, heads) for _ in range(layers)]
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, bias=False)

    def __call__(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = self.embed(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, attention)
        return self.head(self.norm(x))
