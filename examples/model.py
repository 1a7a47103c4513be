"""A language model: GPT-2's shape with RMS norms, a SwiGLU MLP and a choice of mixer.

Weights and the residual stream are float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layers import Maker, Norm, Projection, Settings, gated
from mixers import MIXERS, Memory
from tinygrad import Tensor
from tinygrad.helpers import ceildiv, round_up


class Layer:
    def __init__(self, maker: Maker, width: int):
        hidden = round_up(ceildiv(8 * width, 3), 32)  # as many weights as an MLP of two matrices and 4 * width
        self.before_mixer, self.before_mlp = Norm(maker), Norm(maker)
        self.mixer: Any = MIXERS[maker.settings.mixer](maker, width)
        self.up, self.down = Projection(maker, width, 2 * hidden), Projection(maker, hidden, width, residual=True)

    def __call__(self, stream: Tensor, memory: Memory | None) -> Tensor:
        stream = stream + self.mixer(self.before_mixer(stream), memory)
        return stream + self.down(gated(*self.up(self.before_mlp(stream)).chunk(2, -1)))


class LanguageModel:
    def __init__(self, settings: Settings, baseline: bool = False, seed: int = 0):
        maker, width = Maker(settings, baseline, seed), settings.width
        self.settings, self.baseline = settings, baseline
        self.tokens = Projection(maker, width, settings.vocabulary)  # both the embedding and the last layer
        # The other mixers know order by themselves.
        self.positions = maker.weight(settings.length, width) if settings.mixer == "attention" else None
        self.layers = [Layer(maker, width) for _ in range(settings.layers)]
        self.norm = Norm(maker)

    def __call__(self, tokens: Tensor, memories: Sequence[Memory] | None = None) -> Tensor:
        """The logits for tokens [batch, time]. With a memory for each layer, time is 1."""
        stream = self.tokens.weight[tokens]
        if self.positions is not None:
            if memories is None:
                stream = stream + self.positions[: tokens.shape[1]]
            else:
                stream = stream + self.positions[memories[0].position[None]]
        for index, layer in enumerate(self.layers):
            stream = layer(stream, memories[index] if memories else None)
        return self.tokens(self.norm(stream))

    def loss(self, tokens: Tensor) -> Tensor:
        """Of predicting each token after the first."""
        return self(tokens[:, :-1]).float().sparse_categorical_crossentropy(tokens[:, 1:])
