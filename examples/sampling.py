"""Continues a text a byte at a time, through each mixer's own cache or state."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
from mixers import Memory
from model import LanguageModel
from numpy.typing import NDArray
from tinygrad import Device, Tensor, TinyJit, nn


class Predictor:
    """Takes tokens in order, from position 0 up to the model's length. Position 0 starts afresh."""

    def __init__(self, trained: LanguageModel):
        on_one_device = {id(weight): weight.to(Device.DEFAULT).realize() for weight in nn.state.get_parameters(trained)}
        self._model = copy.deepcopy(trained, on_one_device)
        self._kept: list[dict[str, Tensor]] = [{} for _ in trained.layers]
        self._window = np.zeros((1, trained.settings.length), np.int32)
        self._one_token = TinyJit(self._advance)
        self._whole_window = TinyJit(lambda window: self._model(window).float())

    def __call__(self, token: int, position: int) -> NDArray[np.float32]:
        """The logits of the next token."""
        if self._model.baseline:  # plain tinygrad's mixers keep nothing, so they read everything again
            self._window[0, position] = token
            return self._whole_window(Tensor(self._window.copy()).realize()).numpy()[0, position]
        return self._one_token(Tensor([[token]]).realize(), Tensor([position]).realize()).numpy()[0, 0]

    def _advance(self, token: Tensor, position: Tensor) -> Tensor:
        memories = [Memory(kept, position, self._model.settings.length) for kept in self._kept]
        logits = self._model(token, memories).float()
        return logits.realize(*(tensor for kept in self._kept for tensor in kept.values()))


def sample(model: LanguageModel, prompt: bytes, count: int, seed: int, temperature: float = 0.8) -> Iterator[int]:
    """When the text outgrows the length that the model learned, it starts again from the last half of that."""
    predict, random, length = Predictor(model), np.random.default_rng(seed), model.settings.length
    context, read = list(prompt or b"\n"), 0
    for _ in range(count):
        if len(context) > length:
            context, read = context[-max(length // 2, 1) :], 0
        for position in range(read, len(context)):
            logits = predict(context[position], position)
        read = len(context)
        context.append(int(np.argmax(logits / temperature + random.gumbel(size=logits.shape))))
        yield context[-1]
