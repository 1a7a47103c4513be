"""The layers that move information along time. Each takes whole sequences, or with a `memory`, one token."""

from __future__ import annotations

from typing import Any, NamedTuple

from layers import Maker, Norm, Projection, gated
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

from tinytk import kernels
from tinytk.speed import plain


class Memory(NamedTuple):
    """What a mixer keeps of the tokens before `position`, in up to `capacity` places.

    The sampler realizes `kept` after each token.
    """

    kept: dict[str, Tensor]
    position: Tensor
    capacity: int

    def get(self, name: str, shape: tuple[int, ...], dtype: DType = dtypes.float32) -> Tensor:
        if name not in self.kept:
            self.kept[name] = Tensor.zeros(shape, dtype=dtype).contiguous().realize()
        return self.kept[name]

    def state(self, shape: tuple[int, ...], name: str = "state") -> Tensor:
        return (self.position.reshape(()) > 0).where(self.get(name, shape), 0)

    def appended(self, name: str, token: Tensor) -> Tensor:
        """A cache of [batch, heads, capacity, dim], with this token's entry in it."""
        batch, heads, _, dim = map(int, token.shape)
        cache = self.get(name, (batch, heads, self.capacity, dim), token.dtype)
        return cache.assign((Tensor.arange(self.capacity) == self.position)[:, None].where(token, cache))


class _Mixer:
    def __init__(self, maker: Maker):
        self.baseline = maker.baseline

    @property
    def ops(self) -> Any:
        return plain if self.baseline else kernels


class _Heads(_Mixer):
    def __init__(self, maker: Maker, width: int):
        super().__init__(maker)
        self.heads = maker.settings.heads
        self.query, self.key, self.value = (Projection(maker, width, width) for _ in range(3))
        self.out = Projection(maker, width, width, residual=True)

    def split(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)

    def projected(self, x: Tensor) -> list[Tensor]:
        return [self.split(layer(x)) for layer in (self.query, self.key, self.value)]

    @staticmethod
    def joined(x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(2)


class Attention(_Heads):
    def __call__(self, x: Tensor, memory: Memory | None) -> Tensor:
        q, k, v = self.projected(x)
        if memory is None:
            return self.out(self.joined(q.scaled_dot_product_attention(k, v, is_causal=True)))
        keys, values = memory.appended("keys", k), memory.appended("values", v)
        o = kernels.flash_attention(q, keys, values, is_causal=True, q_offset=memory.position)
        return self.out(self.joined(o))


class Linear(_Heads):
    """Linear attention, with a learned rate of forgetting for each head and token."""

    def __init__(self, maker: Maker, width: int):
        super().__init__(maker, width)
        self.forget, self.norm = Projection(maker, width, self.heads), Norm(maker)

    def __call__(self, x: Tensor, memory: Memory | None) -> Tensor:
        q, k, v = self.projected(x)
        g = (self.forget(x).float() + 1).logsigmoid().transpose(1, 2)
        # Positive, or the norm would magnify scores that cancel.
        q, k = ((y.float().elu() + 1).cast(y.dtype) for y in (q, k))
        if memory is None:
            o, _ = self.ops.linear_attention(q, k, v, g=g)
        else:
            before = memory.state((*map(int, q.shape[:2]), int(k.shape[3]), int(v.shape[3])))
            o, state = self.ops.linear_attention(q, k, v, initial_state=before, output_final_state=True, g=g)
            memory.kept["state"].assign(state)
        return self.out(self.norm(self.joined(o)))


class Delta(_Mixer):
    """Gated DeltaNet: a short convolution and SiLU on the queries, keys and values, and then the delta rule."""

    TAPS = 4

    def __init__(self, maker: Maker, width: int):
        super().__init__(maker)
        self.heads, self.norm = maker.settings.heads, Norm(maker)
        self.inputs, self.taps = Projection(maker, width, 3 * width), maker.weight(3 * width, self.TAPS, size=0.3)
        self.forget, self.strength = (Projection(maker, width, self.heads) for _ in range(2))
        self.gate, self.out = Projection(maker, width, width), Projection(maker, width, width, residual=True)

    def __call__(self, x: Tensor, memory: Memory | None) -> Tensor:
        g = (self.forget(x).float() + 1).logsigmoid().transpose(1, 2)
        beta = self.strength(x).float().sigmoid().transpose(1, 2)
        q, k, v = self.convolved(x, memory).reshape(*x.shape[:2], 3 * self.heads, -1).transpose(1, 2).chunk(3, 1)
        if memory is None:
            o, _ = self.ops.delta_rule(q, k, v, beta, g, normalize_qk=True)
        else:
            before = memory.state((*map(int, q.shape[:2]), int(k.shape[3]), int(v.shape[3])))
            o, state = self.ops.delta_rule(
                q, k, v, beta, g, initial_state=before, output_final_state=True, normalize_qk=True
            )
            memory.kept["state"].assign(state)
        return self.out(gated(self.gate(x), self.norm(_Heads.joined(o))))

    def convolved(self, x: Tensor, memory: Memory | None) -> Tensor:
        inputs = self.inputs(x)
        found: Tensor
        if memory is None:
            found, _ = self.ops.causal_conv1d(inputs, self.taps, silu=True)
            return found
        recent = memory.state((int(x.shape[0]), self.TAPS - 1, int(inputs.shape[2])), "recent").cast(inputs.dtype)
        found, latest = self.ops.causal_conv1d(
            inputs, self.taps, initial_state=recent, output_final_state=True, silu=True
        )
        memory.kept["recent"].assign(latest.float())
        return found


class Path(_Heads):
    def __init__(self, maker: Maker, width: int):
        super().__init__(maker, width)
        self.direction, self.strength = Projection(maker, width, width), Projection(maker, width, self.heads)

    def __call__(self, x: Tensor, memory: Memory | None) -> Tensor:
        q, k, v = self.projected(x)
        w = self.split(self.direction(x).float())
        w = w * (w.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
        beta = 2 * self.strength(x).float().sigmoid().transpose(1, 2)
        if memory is None:
            return self.out(self.joined(self.ops.path_attention(q, k, v, w, beta)[0]))
        keys = memory.get("keys", (*map(int, k.shape[:2]), memory.capacity, int(k.shape[3])))
        o, carried = kernels.path_attention_step(q, k, w, beta, keys, memory.appended("values", v), memory.position)
        keys.assign(carried)
        return self.out(self.joined(o))


class Hgrn(_Mixer):
    def __init__(self, maker: Maker, width: int):
        super().__init__(maker)
        self.norm = Norm(maker)
        self.input, self.forget, self.gate = (Projection(maker, width, width) for _ in range(3))
        self.out = Projection(maker, width, width, residual=True)

    def __call__(self, x: Tensor, memory: Memory | None) -> Tensor:
        forget = self.forget(x).float()
        written, g = gated(self.input(x), (-forget).sigmoid()), forget.logsigmoid()
        if memory is None:
            h, _ = self.ops.hgrn(written, g)
        else:
            before = memory.state((int(x.shape[0]), int(x.shape[2])))
            h, state = self.ops.hgrn(written, g, before, output_final_state=True)
            memory.kept["state"].assign(state)
        return self.out(gated(self.gate(x), self.norm(h)))


MIXERS = {"attention": Attention, "delta": Delta, "hgrn": Hgrn, "linear": Linear, "path": Path}
