"""A recipe's steps as they are added: each is held once, and simplified where models rely on tinygrad to."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType, truncate
from tinygrad.uop.ops import Ops, python_alu

from .templates.recipe import Step
from .views import HALVES

COMPARISONS = (Ops.CMPLT, Ops.CMPNE, Ops.CMPEQ)
_FOLDED = (Ops.ADD, Ops.MUL, Ops.RECIPROCAL, *COMPARISONS)
_WRAPPING = (Ops.ADD, Ops.MUL, Ops.AND, Ops.OR, Ops.XOR)
_DEEPEST_FACTOR, _DEEPEST_SUM = 5, 3
_LARGEST_POWER = 64  # that is multiplied out
_MILD_FACTOR = 2**20  # two constants within this of 1 can be multiplied first


class Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._varying: set[int] = set()  # the steps that are not constants
        self._positional: set[int] = set()  # those that depend on an element's position, other than through a load

    def add(self, op: Ops, dtype: DType, *sources: int, argument: Any = None) -> int:
        step = Step(op, dtype, sources, argument)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            if op in (Ops.LOAD, Ops.RANGE, Ops.WMMA) or not self._varying.isdisjoint(sources):
                self._varying.add(self._numbers[step])
            if op is Ops.RANGE or not self._positional.isdisjoint(sources):
                self._positional.add(self._numbers[step])
        return self._numbers[step]

    def constant(self, value: Any, dtype: DType) -> int:
        return self.add(Ops.CONST, dtype, argument=dtype.const(value))

    def cast(self, number: int, dtype: DType) -> int:
        """Also rounds a value that has that dtype already, since arithmetic between casts is in float32."""
        step = self.steps[number]
        if step.op is Ops.CONST and dtypes.is_float(dtype):
            return self.constant(dtypes.float32.const(step.argument), dtype)
        is_rounded = dtype not in HALVES or step.op in (Ops.LOAD, Ops.CAST, Ops.BITCAST)
        return number if step.dtype == dtype and is_rounded else self.add(Ops.CAST, dtype, number)

    def unrounded(self, number: int) -> int:
        """For a store, which rounds by itself."""
        step = self.steps[number]
        is_rounding = (
            step.op is Ops.CAST
            and step.dtype in HALVES
            and self.steps[step.sources[0]].dtype in (step.dtype, dtypes.float32)
        )
        return step.sources[0] if is_rounding else number

    def computed(self, op: Ops, dtype: DType, *sources: int) -> int:
        """An element-wise step, or a simpler one with its value."""
        values = [self._constant_of(source) for source in sources]
        if op in _FOLDED and None not in values and dtype not in dtypes.ints:
            return self.constant(python_alu[op](*values), dtype)
        if op is Ops.WHERE and values[0] is not None:
            chosen = sources[1 if values[0] else 2]
            return chosen if self.steps[chosen].dtype == dtype else self.cast(chosen, dtype)
        if op in _WRAPPING and dtype in dtypes.ints:  # as in a uint32 + -1, where the language refuses the constant
            pairs = zip(sources, values, strict=True)
            sources = tuple(x if value is None else self.constant(truncate[dtype](value), dtype) for x, value in pairs)
        if op is Ops.POW:
            return self._power(sources[0], sources[1], dtype)
        if op is Ops.ADD and dtypes.is_float(dtype) and sources[0] == sources[1]:
            return self.computed(Ops.MUL, dtype, sources[0], self.constant(2, dtype))
        if op is Ops.MUL and dtypes.is_float(dtype):
            for x, other in (sources, sources[::-1]):
                if (found := self._simpler_product(x, other, dtype)) is not None:
                    return found
        return self.add(op, dtype, *sources)

    def _constant_of(self, number: int) -> Any:
        step = self.steps[number]
        if step.op is not Ops.CONST:
            return None
        return float(step.argument) if dtypes.is_float(step.dtype) else step.argument

    def _power(self, base: int, exponent: int, dtype: DType) -> int:
        """As in tinygrad, a constant exponent that is a multiple of one half takes no logarithm."""
        power = self._constant_of(exponent)
        if power is None or not abs(power) <= _LARGEST_POWER or power % 0.5:
            return self.add(Ops.POW, dtype, base, exponent)
        if power < 0:
            base = self.add(Ops.RECIPROCAL, dtype, base)
        whole, half = divmod(abs(float(power)), 1)
        found = self.add(Ops.SQRT, dtype, base) if half else self.constant(1, dtype)
        for bit in range(int(whole).bit_length()):
            found = self.add(Ops.MUL, dtype, found, base) if int(whole) >> bit & 1 else found
            base = self.add(Ops.MUL, dtype, base, base)
        return found

    def _simpler_product(self, x: int, other: int, dtype: DType) -> int | None:
        if (factor := self._constant_of(x)) is not None:
            return self._scaled(other, factor, dtype)
        if (gate := self._gate(x)) is not None:
            return self.add(Ops.WHERE, dtype, gate, other, self.constant(0, dtype))
        rules: dict[Ops, Callable[[int, int, DType], int | None]]
        rules = {Ops.EXP2: self._times_logistic, Ops.RECIPROCAL: self._cancelled}
        for part in self._factors(x):
            if (rule := rules.get(self.steps[part].op)) and (found := rule(part, other, dtype)) is not None:
                return self._replacing(x, part, found, dtype)
        return None

    def _scaled(self, number: int, factor: float, dtype: DType) -> int | None:
        """Models rely on a product with 0 being 0. Gradients are full of one constant factor after another."""
        step = self.steps[number]
        if factor == 0 and number in self._varying:
            return self.constant(0, dtype)
        if factor == 1 and step.dtype == dtype:
            return number
        for x, rest in (step.sources, step.sources[::-1]) if (step.op, step.dtype) == (Ops.MUL, dtype) else ():
            inner = self._constant_of(x)
            if inner is not None and all(1 / _MILD_FACTOR < abs(each) < _MILD_FACTOR for each in (inner, factor)):
                return self.computed(Ops.MUL, dtype, rest, self.constant(inner * factor, dtypes.weakfloat))
        return None

    def _gate(self, number: int) -> int | None:
        """The condition on positions, if the step is that as 1 or 0. What such a mask hides may be infinite."""
        op, dtype, sources, _ = self.steps[number]
        if dtype == dtypes.bool:
            return number if number in self._positional else None
        is_one_or_zero = op is Ops.WHERE and [self._constant_of(x) for x in sources[1:]] == [1, 0]
        return self._gate(sources[0]) if op is Ops.CAST or is_one_or_zero else None

    def _cancelled(self, reciprocal: int, other: int, dtype: DType) -> int | None:
        """reciprocal * other, if that has the divisor's factors. The gradient of a norm's square is then 0 at 0."""
        divisors, factors = self._factors(self.steps[reciprocal].sources[0]), self._factors(other)
        constants = [x for x in divisors if x not in self._varying]
        cancelled, given = Counter(x for x in divisors if x in self._varying), Counter(factors)
        if not cancelled or not cancelled <= given:
            return None
        inverses = (self.computed(Ops.RECIPROCAL, dtype, x) for x in constants)
        return self._product([*(given - cancelled).elements(), *inverses], dtype)

    def _times_logistic(self, power: int, other: int, dtype: DType, depth: int = _DEEPEST_SUM) -> int | None:
        """power * other, if each term of that has a factor 1 / (1 + power). The two become 1 - 1 / (1 + power).

        This is in every sigmoid's gradient, which would otherwise be NaN where the power overflows.
        """
        for factor in self._factors(other):
            op, _, sources, _ = self.steps[factor]
            if op is Ops.RECIPROCAL and self._is_one_plus(sources[0], power):
                complement = self.add(Ops.SUB, dtype, self.constant(1, dtype), factor)
                return self._replacing(other, factor, complement, dtype)
            if op is Ops.ADD and depth:
                terms = (self._times_logistic(power, term, dtype, depth - 1) for term in sources)
                if (first := next(terms)) is not None and (second := next(terms)) is not None:
                    return self._replacing(other, factor, self.add(Ops.ADD, dtype, first, second), dtype)
        return None

    def _is_one_plus(self, total: int, term: int) -> bool:
        op, _, sources, _ = self.steps[total]
        return op is Ops.ADD and term in sources and 1 in map(self._constant_of, sources)

    def _factors(self, number: int, depth: int = _DEEPEST_FACTOR) -> list[int]:
        step = self.steps[number]
        return (
            [x for side in step.sources for x in self._factors(side, depth - 1)]
            if step.op is Ops.MUL and depth
            else [number]
        )

    def _replacing(self, product: int, old: int, new: int, dtype: DType) -> int:
        """The product, with one of its factors replaced."""
        others = self._factors(product)
        others.remove(old)
        return self._product([new, *others], dtype)

    def _product(self, factors: list[int], dtype: DType) -> int:
        """It has `dtype` even if its one factor does not. The compiler drops the 1."""
        return functools.reduce(lambda a, b: self.add(Ops.MUL, dtype, a, b), factors, self.constant(1, dtype))
