"""Multiplies a vector by packed weights in two instructions for each, without ever making the weights.

Most formats are scale * code + bias, with a scale and a bias that 16 or 32 lanes share. So

    sum(x * weight) = scale * sum(x * code) + bias * sum(x)

and each block finds sum(x) once. A code's bits, masked where they lie, are a subnormal float32: the code times about
2 ** -149. GPUs multiply by those at full speed, and exactly, once x has been scaled up to meet them.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tinygrad import dtypes
from tinygrad.uop.ops import Ops

import tinytk as tk

from ...kernels.units import unit_for
from ..indices import Index
from .bits import Bits
from .unpacking import Column, InRun, Value

LANES, FACTS = 32, 4  # of x, that are scaled together, and the numbers that follow them
_HALF = LANES // 2
_RAISED = 2.0**32  # what the largest of them is scaled to
_GREATEST_OFFSET = 32  # that is taken out of the sum. A larger one would cancel too many of its bits


def raised(x: list[tk.Scalar]) -> list[tk.Scalar]:
    """The lanes scaled up, and then what `dot` needs to know of them."""
    unit = unit_for(functools.reduce(tk.maximum, map(tk.abs, x)))
    plain = [each / unit for each in x]
    first, second = _sum(plain[:_HALF]), _sum(plain[_HALF:])
    return [*(each * _RAISED for each in plain), unit, first, second, first + second]


class _Affine(NamedTuple):
    """scale * (factor * code + offset) + bias"""

    code: tk.Scalar
    factor: float = 1
    offset: float = 0
    scale: tk.Scalar | None = None
    bias: tk.Scalar | None = None


class Factoring(Column):
    """A value that differs from lane to lane stays an _Affine, for as long as the recipe lets it."""

    def dot(self, start: int, row: Sequence[tk.Scalar]) -> tk.Scalar:
        """Of the lanes from `start`, with what `raised` made of x's."""
        x, (unit, *sums) = row[:LANES], row[LANES:]
        known_sums = dict(zip(map(tuple, (range(_HALF), range(_HALF, LANES), range(LANES))), sums, strict=True))
        groups: dict[Hashable, dict[int, _Affine]] = collections.defaultdict(dict)
        for lane in range(LANES):
            weight = self._affine(self.value(start + lane))
            groups[weight.offset, id(weight.scale), id(weight.bias)][lane] = weight
        terms = []
        for group in groups.values():
            x_sum = known_sums[lanes] if (lanes := tuple(group)) in known_sums else _sum(x[i] for i in lanes) / _RAISED
            terms.append(_group_sum(group, x, x_sum))
        return _sum(terms) * unit

    def scalar(self, value: Any, dtype: Any) -> tk.Scalar:
        if not isinstance(value, _Affine):
            return super().scalar(value, dtype)
        # A subnormal's factor is beyond float32, and so takes two steps.
        found = value.code if value.factor == 1 else value.code * _RAISED * (value.factor / _RAISED) + value.offset
        found = found if value.scale is None else found * value.scale
        return found if value.bias is None else found + value.bias

    def applied(self, which: int, sources: Sequence[Value]) -> Any:
        step = self.steps[which]
        are_fine = [source in self._fine_steps for source in step.sources]
        if step.dtype != dtypes.float32 or sum(are_fine) != 1:
            return super().applied(which, sources)
        fine = sources[are_fine.index(True)]
        if step.op is Ops.CAST and isinstance(fine, Bits) and abs(fine.offset) <= _GREATEST_OFFSET:
            found = fine.as_subnormal(self.word)
            return super().applied(which, sources) if found is None else _Affine(*found, offset=fine.offset)
        if step.op not in (Ops.MUL, Ops.ADD):
            return super().applied(which, sources)
        affine, shared = self._affine(fine), self.scalar(sources[are_fine.index(False)], dtypes.float32)
        if step.op is Ops.ADD:
            return affine._replace(bias=self._once(operator.add, affine.bias, shared))
        bias = None if affine.bias is None else self._once(operator.mul, affine.bias, shared)
        return affine._replace(scale=self._once(operator.mul, affine.scale, shared), bias=bias)

    def _affine(self, value: Any) -> _Affine:
        return value if isinstance(value, _Affine) else _Affine(self.scalar(value, dtypes.float32))

    def _once(self, op: Callable[..., Any], a: tk.Scalar | None, b: tk.Scalar) -> Any:
        """Lanes are grouped by their scales' identities."""
        return b if a is None else self.remembered(op, [a, b], lambda: op(a, b))

    @functools.cached_property
    def _fine_steps(self) -> set[int]:
        """Those that may differ between neighbouring lanes."""
        found: set[int] = set()
        for which, step in enumerate(self.steps):
            place = step.argument.offset if isinstance(step.argument, InRun) else Index()
            if any(digit.step < _HALF for digit, _ in place.terms) or not found.isdisjoint(step.sources):
                found.add(which)
        return found


def _group_sum(group: dict[int, _Affine], x: Sequence[tk.Scalar], x_sum: tk.Scalar) -> tk.Scalar:
    by_factor = collections.defaultdict(list)
    for lane, weight in group.items():
        by_factor[weight.factor].append(x[lane] * weight.code)
    _, _, offset, scale, bias = weight
    total = _sum(_sum(terms) * (factor / _RAISED) for factor, terms in by_factor.items())
    total = total + offset * x_sum if offset else total
    total = total if scale is None else total * scale
    return total if bias is None else total + bias * x_sum


def _sum(terms: Iterable[tk.Scalar]) -> tk.Scalar:
    return functools.reduce(operator.add, terms)
