"""Small random programs in plain tinygrad. A seed decides the steps and the numbers."""
import math

import numpy as np
from tinygrad import Tensor

from .support import tensor

SIZES = [1, 2, 3, 8, 17, 24, 40, 64, 70, 160]
MOST_ELEMENTS = 12_000


class Program:
    def __init__(self, seed):
        self.random, self.weights, self.earlier, self.is_rounded = np.random.default_rng(seed), [], [], False

    def results(self, steps):
        """Its value, and the gradient of every weight."""
        x = self.weight(*self.shape(self.random.integers(2, 5)))
        for _ in range(steps):
            self.earlier.append(x)
            y = self.pick(STEPS)(self, x)
            x = y if y.ndim and y.numel() <= MOST_ELEMENTS else x
        self.earlier.append(x)
        total = sum((y * self.numbers(*y.shape)).sum() for y in (x, self.pick(self.earlier))) + sum(w.square().sum() for w in self.weights) / 64
        found = [x + 1, *total.gradient(*self.weights)]
        Tensor.realize(*found)
        return found

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def shape(self, rank):
        while math.prod(shape := [self.pick(SIZES) for _ in range(rank)]) > MOST_ELEMENTS // 2 or math.prod(shape) < 16:
            pass
        return shape

    def axis(self, x):
        return int(self.random.integers(x.ndim))

    def numbers(self, *shape, size=1.0):
        return tensor(self.random.standard_normal(shape) * size)

    def weight(self, *shape, size=1.0):
        self.weights.append(self.numbers(*shape, size=size))
        return self.weights[-1]

    def activation(self, x):
        return self.pick([Tensor.tanh, Tensor.silu, Tensor.gelu, Tensor.sigmoid, Tensor.sin, lambda x: (x.square() + 1).rsqrt()])(x)

    def broadcast(self, x):
        other = self.weight(*(self.pick([1, size]) for size in x.shape))
        return x * other if self.pick([0, 1]) else x + other

    def residual(self, x):
        return x + self.pick([y for y in self.earlier if y.shape == x.shape]).tanh()

    def transposed(self, x):
        return x.permute(self.random.permutation(x.ndim).tolist())

    def reshaped(self, x):
        rows = self.pick([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
        return x.reshape(rows, -1)

    def sliced(self, x):
        axis = self.axis(x)
        return x[(slice(None),) * axis + (slice(int(self.random.integers(x.shape[axis])), None, self.pick([1, 1, 2, -1])),)]

    def padded(self, x):
        axis = self.axis(x)
        return x.pad([(self.pick([0, 3]), self.pick([0, 8])) if i == axis else None for i in range(x.ndim)], value=self.pick([0, 0.5]))

    def joined(self, x):
        return self.pick([Tensor.cat, Tensor.stack])(x, x.cos(), dim=self.axis(x))

    def stored(self, x):
        return self.pick([Tensor.contiguous, Tensor.contiguous_backward, Tensor.clone])(x)

    def averaged(self, x):
        return x.mean(tuple({self.axis(x), self.axis(x)}), keepdim=self.pick([False, True]))

    def normalised(self, x):
        return self.pick([Tensor.softmax, Tensor.log_softmax, lambda x, axis: x.layernorm(axis, eps=0.1)])(x, self.axis(x))

    def extreme(self, x):
        """Rounding may change which element wins, and with it the gradient, so this follows no product."""
        return x if self.is_rounded else x - (x + self.numbers(*x.shape)).max(self.axis(x), keepdim=True).relu()

    def gathered(self, x):
        return x[tensor(self.random.integers(x.shape[0], size=self.pick([(5,), (3, 7)])))]

    def multiplied(self, x):
        self.is_rounded, depth, cols = True, x.shape[-1], self.pick(SIZES)
        shape = self.pick([(depth, cols), (*x.shape[:-2], depth, cols)])
        if self.pick([0, 1]):
            return x @ self.weight(*shape, size=depth**-0.5)
        return x @ self.weight(*shape[:-2], cols, depth, size=depth**-0.5).transpose(-1, -2)

    def contracted(self, x):
        self.is_rounded, axis, letters = True, self.axis(x), "abcdefghij"[: x.ndim]
        formula = f"{letters},z{letters[axis]}->{letters.replace(letters[axis], 'z')}"
        return Tensor.einsum(formula, x, self.weight(self.pick(SIZES), x.shape[axis], size=x.shape[axis] ** -0.5))

    def attended(self, x):
        if x.ndim < 2 or x.shape[-1] > 64:
            return x
        self.is_rounded = True
        return x.scaled_dot_product_attention(x.tanh(), self.weight(*x.shape), is_causal=self.pick([False, True]))


STEPS = [
    Program.activation, Program.activation, Program.broadcast, Program.residual, Program.transposed, Program.reshaped, Program.sliced,
    Program.padded, Program.joined, Program.stored, Program.averaged, Program.normalised, Program.normalised, Program.extreme,
    Program.gathered, Program.multiplied, Program.multiplied, Program.contracted, Program.attended,
]
