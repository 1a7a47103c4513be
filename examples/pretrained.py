"""Llama-style and GPT-2 models from Hugging Face, with a key-value cache that tinytk's attention reads in place."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tinytk.kernels import flash_attention, swiglu

# isort: split
import tensor_files
from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import sint

# Each family's names for its layers, heads, width and longest sequence.
SIZE_KEYS = {
    "llama": ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings"),
    "gpt2": ("n_layer", "n_head", "n_embd", "n_positions"),
}


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


class Model:
    """Called with tokens [1, T] that stand at `start`, it adds them to the cache and returns their logits.

    `start` may be symbolic.
    """

    def __init__(self, folder: Path, capacity: int):
        self.config = config = read_json(folder / "config.json")
        if config.get("model_type") not in SIZE_KEYS or config.get("rope_scaling") or config.get("attention_bias"):
            raise ValueError(
                "this example runs gpt2, and llama without scaled positions or biases; "
                f"{folder} holds {config.get('model_type')}"
            )
        if not (files := sorted(folder.glob("*.safetensors"))):
            raise ValueError(f"{folder} has no .safetensors file")
        self.weights = {
            name.removeprefix("model.").removeprefix("transformer."): x.to(None).float().contiguous()
            for file in files
            for name, x in tensor_files.load(file)[1].items()
            if not name.endswith(".attn.bias")
        }
        self.is_llama = config["model_type"] == "llama"
        layers, self.heads, width, self.longest = (config[key] for key in SIZE_KEYS[config["model_type"]])
        if capacity > self.longest:
            raise ValueError(f"the prompt and the new tokens come to {capacity}, and this model takes {self.longest}")
        self.key_heads = config.get("num_key_value_heads", self.heads)
        self.dim = config.get("head_dim") or width // self.heads
        cache_shape = 2, 1, capacity, self.key_heads, self.dim
        self.caches = [Tensor.empty(cache_shape, dtype=dtypes.float16) for _ in range(layers)]
        base = config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
        angles = Tensor(
            [[[position * base ** (-i / self.dim) for i in range(0, self.dim, 2)]] for position in range(capacity)]
        )
        self.cos, self.sin = angles.cos().contiguous(), angles.sin().contiguous()
        Tensor.realize(self.cos, self.sin, *self.weights.values())

    def __call__(self, tokens: Tensor, start: sint) -> Tensor:
        return (self._llama if self.is_llama else self._gpt2)(tokens, start)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, start: sint) -> Tensor:
        cache, length = self.caches[layer], q.shape[1]
        written = cache[:, :, start : start + length].uop.store(Tensor.stack(k, v).cast(cache.dtype).uop)
        keys, values = (Tensor(cache.uop.after(written))[i] for i in range(2))
        o = flash_attention(q, keys, values, is_causal=True, q_offset=start, head_first=False)
        return o.reshape(1, length, self.heads * self.dim)

    def _rotated(self, x: Tensor, start: sint) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        positions = slice(start, start + x.shape[1])
        cos, sin = self.cos[positions], self.sin[positions]
        return (first * cos - second * sin).cat(second * cos + first * sin, dim=-1)

    def _llama(self, tokens: Tensor, start: sint) -> Tensor:
        def normed(x: Tensor, name: str) -> Tensor:
            inverse_rms = (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
            return (x * inverse_rms * self.weights[f"{name}.weight"]).contiguous()

        def linear(x: Tensor, name: str) -> Tensor:
            return x @ self.weights[f"{name}.weight"].T

        x = self.weights["embed_tokens.weight"][tokens]
        for layer in range(len(self.caches)):
            here, length = f"layers.{layer}", x.shape[1]
            h = normed(x, f"{here}.input_layernorm")
            q, k, v = (
                linear(h, f"{here}.self_attn.{name}_proj").reshape(1, length, heads, self.dim)
                for name, heads in zip("qkv", (self.heads, self.key_heads, self.key_heads), strict=True)
            )
            attended = self._attend(layer, self._rotated(q, start), self._rotated(k, start), v, start)
            x = x + linear(attended, f"{here}.self_attn.o_proj")
            h = normed(x, f"{here}.post_attention_layernorm")
            hidden = swiglu(linear(h, f"{here}.mlp.gate_proj"), linear(h, f"{here}.mlp.up_proj"))
            x = (x + linear(hidden, f"{here}.mlp.down_proj")).contiguous()
        return linear(normed(x, "norm"), "lm_head" if "lm_head.weight" in self.weights else "embed_tokens")

    def _gpt2(self, tokens: Tensor, start: sint) -> Tensor:
        def normed(x: Tensor, name: str) -> Tensor:
            unit = x.layernorm(eps=self.config["layer_norm_epsilon"])
            return (unit * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]).contiguous()

        def linear(x: Tensor, name: str) -> Tensor:
            return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

        length = tokens.shape[1]
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start : start + length]
        for layer in range(len(self.caches)):
            here = f"h.{layer}"
            qkv = linear(normed(x, f"{here}.ln_1"), f"{here}.attn.c_attn")
            qkv = qkv.reshape(1, length, 3, self.heads, self.dim).contiguous()
            x = x + linear(self._attend(layer, qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], start), f"{here}.attn.c_proj")
            hidden = linear(normed(x, f"{here}.ln_2"), f"{here}.mlp.c_fc").gelu()
            x = (x + linear(hidden, f"{here}.mlp.c_proj")).contiguous()
        return normed(x, "ln_f") @ self.weights["wte.weight"].T
