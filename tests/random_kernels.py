"""Writes small random kernels as source, and runs that same source in numpy.

A *tame* kernel uses only what the docs promise. A wild one also does what a traced body may be unable to honour.
"""
import random
import re
import types

import numpy as np

import tinytk as tk

from .support import BF16, F16, F32, rounded

# isort: split
from tinygrad import dtypes

SLOTS, ROWS, COLS = 4, 64, 16
HEADER = f"""
def kernel(ker, out, x, n):
    a, b, k = ker.load(x[0]), ker.load(x[1]), ker.load(x[2]).cast(I32)
    tiles, named, state = [a, ker.zeros({ROWS}, {COLS})], {{"b": b}}, Namespace(tile=ker.load(x[3]), factor=1)
    count = 0

    def add(target, value):
        target += value

    def bump():
        nonlocal count
        count += 1
        return count

    def odd(steps):
        for step in ker.range(steps):
            with ker.when(step % 2 == 1):
                yield step
"""
FOOTER = ["out[0] += a + b", "out[1] += k + tiles[1]", "out[2] += state.tile * state.factor", "out[3] += count + len(tiles)"]
PLACES = ["a", "b", "tiles[0]", "tiles[1]", "named['b']", "state.tile"]


class Writer:
    def __init__(self, seed, wild):
        self.random, self.wild, self.names = random.Random(seed), wild, 0

    def source(self):
        lines = [*self.block([], [], depth=0, in_loop=False), *FOOTER]
        return HEADER + "".join(f"    {line}\n" for line in lines)

    def pick(self, *options):
        return self.random.choice(options)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def integer(self, indices):
        base = self.pick(*indices, *indices, f"n[{self.random.randrange(4)}].item()")
        return self.pick(base, base, f"({base} + {self.random.randrange(3)})", f"({base} * 3 - 2) // 2", f"(2 - {base}) % 3")

    def condition(self, indices):
        test = f"({self.integer(indices)} {self.pick('<', '>', '==', '!=', '>=')} {self.random.randrange(3)})"
        return self.pick(test, test, f"{test} | ({self.integer(indices)} == 1)")

    def tile(self, indices, temporaries, depth=0):
        """Its values stay whole numbers, so that float32 is exact."""
        if depth == 2 or self.random.random() < 0.3:
            return self.pick(*PLACES, *temporaries, "k", f"ker.load(x[({self.integer(indices)}) % {SLOTS}])")
        one, other = (self.tile(indices, temporaries, depth + 1) for _ in range(2))
        return self.pick(
            f"({one} + {other})", f"({one} - {other})", f"({one} * {self.pick(2, -1, 'state.factor')})", f"({one} + ({self.integer(indices)}))",
            f"tk.maximum({one}, {other})", f"tk.where({one} > {other}, {other}, 1)", f"({one} - {other}.max({self.pick(0, 1)}))", f"abs({one})",
            f"({one} * 37).cast({self.pick('BF16', 'F16')}).cast(F32)", f"({one} * 0.75).cast(I32)", f"({one} > 0).cumsum({self.pick(0, 1)})",
            f"({one}.cast(I32) % 5)", f"({one} + ({other} < 0).sum({self.pick(0, 1)}))")

    def block(self, indices, temporaries, depth, in_loop):
        temporaries, lines = list(temporaries), []
        for _ in range(self.random.randint(2, 4) if depth == 0 else self.random.randint(1, 3)):
            if depth < 3 and self.random.random() < 0.6 - 0.15 * depth:
                lines += self.nested(indices, temporaries, depth, in_loop)
            elif self.wild and depth and self.random.random() < 0.3:
                lines.append(self.wild_line(indices, temporaries, in_loop))
            else:
                lines.append(self.tame_line(indices, temporaries))
        return lines

    def nested(self, indices, temporaries, depth, in_loop):
        index, steps = self.name("i"), self.pick(1, 2, 3, f"({self.integer(indices)}) % 4")
        headers = [f"for {index} in ker.range({steps}):", f"for {index} in odd({steps}):", f"for {index} in range(2):", "when", "when"]
        if self.wild:
            headers += [f"for {index}, _ in enumerate(ker.range({steps})):", f"for _, {index} in zip(ker.range({steps}), [1, 1, 2, 0]):"]
        if (header := self.pick(*headers)) == "when":
            header, body = f"with ker.when({self.condition(indices)}):", self.block(indices, temporaries, depth + 1, in_loop)
        else:
            body = self.block([*indices, index], temporaries, depth + 1, in_loop=True)
        return [header, *(f"    {line}" for line in body)]

    def tame_line(self, indices, temporaries):
        place, value = self.pick(*PLACES), f"({self.tile(indices, temporaries)}).cast(I32) % 23 - 11"
        if self.random.random() < 0.2:
            temporaries.append(self.name("t"))
            return f"{temporaries[-1]} = {self.pick(value, place)}"
        return self.pick(f"{place} += {value}", f"{place} -= {value}", f"{place}.assign({value})", f"add({place}, {value})", f"k.assign({value})",
                         "k //= 2", f"k += {value}", f"out[({self.integer(indices)}) % {SLOTS}] += {value}")

    def wild_line(self, indices, temporaries, in_loop):
        place, value = self.pick(*PLACES), f"(({self.tile(indices, temporaries)}).cast(I32) % 23 * 1.0)"
        return self.pick(
            f"{place} = {place} + {value}", f"{place} = {value}", "a, b = b, a", "tiles.reverse()", f"tiles.append({value})", "state.factor = 2",
            "state.factor = 3 - state.factor", "count += 1", f"add({place}, bump() // 3)", f"add({place}, {{1: 5}}.get({self.integer(indices)}, 1))",
            f"add({place}, int({self.integer(indices)} in (0, 2)))", "return", *["continue", "break"] * in_loop)


def as_kernel(source):
    scope = {"tk": tk, "Namespace": types.SimpleNamespace, "I32": dtypes.int32, "F32": F32, "F16": F16, "BF16": BF16}
    exec(source, scope)
    return tk.kernel(scope["kernel"])


class Array(np.ndarray):
    """A register tile's methods. Floats are float64, which holds each value exactly."""

    def assign(self, value):
        self[...] = value
        return self

    def cast(self, dtype):
        return (self.astype(np.int64) if dtype == dtypes.int32 else rounded(self, dtype)).view(Array)

    def max(self, axis):
        return super().max(axis, keepdims=True)

    def sum(self, axis):
        return super().sum(axis, keepdims=True)


def in_numpy(source, x, n):
    ker = types.SimpleNamespace(range=range, load=lambda tile: tile.copy().view(Array), zeros=lambda *shape: np.zeros(shape).view(Array))
    functions = types.SimpleNamespace(maximum=np.maximum, where=lambda *operands: np.where(*operands).view(Array))
    scope = {"tk": functions, "Namespace": types.SimpleNamespace, "I32": dtypes.int32, "F32": F32, "F16": F16, "BF16": BF16}
    exec(re.sub(r"with ker.when\((.*)\):", r"if \1:", source), scope)
    scope["kernel"](ker, out := np.zeros(x.shape), x, n)
    return out
