"""A recipe's steps as they are added: each is held once, and simplified as tinygrad would simplify it."""

from __future__ import annotations

import functools
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops, python_alu

from .templates.recipe import Step
from .views import HALVES

COMPARISONS = (Ops.CMPLT, Ops.CMPNE, Ops.CMPEQ)
_FOLDED = (Ops.ADD, Ops.MUL, Ops.RECIPROCAL, *COMPARISONS)
_DEEPEST_FACTOR = 5
_LARGEST_POWER = 64  # that is multiplied out
_MILD_FACTOR = 2**20  # two constants within this of 1 can be multiplied first


class Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._varying: set[int] = set()  # the steps that are not constants

    def add(self, op: Ops, dtype: DType, *sources: int, argument: Any = None) -> int:
        step = Step(op, dtype, sources, argument)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            if op in (Ops.LOAD, Ops.RANGE, Ops.WMMA) or not self._varying.isdisjoint(sources):
                self._varying.add(self._numbers[step])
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
        if op is Ops.POW:
            return self._power(sources[0], sources[1], dtype)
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
        for power in self._factors(x):
            if self.steps[power].op is Ops.EXP2 and (found := self._times_logistic(power, other, dtype)) is not None:
                return self._replacing(x, power, found, dtype)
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

    def _times_logistic(self, power: int, other: int, dtype: DType) -> int | None:
        """power * other, if that has a factor 1 / (1 + power). The two become 1 - 1 / (1 + power).

        This is in every sigmoid's gradient, which would otherwise be NaN where the power overflows.
        """
        for factor in (factor for factor in self._factors(other) if factor > power):
            op, _, sources, _ = self.steps[factor]
            if op is Ops.ADD:
                first, second = (self._times_logistic(power, term, dtype) for term in sources)
                if first is not None and second is not None:
                    return self._replacing(other, factor, self.add(Ops.ADD, dtype, first, second), dtype)
            if op is Ops.RECIPROCAL and (total := self.steps[sources[0]]).op is Ops.ADD and power in total.sources:
                one = total.sources[total.sources[0] == power]
                if self.steps[one].op is Ops.CONST and float(self.steps[one].argument) == 1:
                    return self._replacing(other, factor, self.add(Ops.SUB, dtype, one, factor), dtype)
        return None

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
        return functools.reduce(lambda a, b: self.add(Ops.MUL, dtype, a, b), others, new)
