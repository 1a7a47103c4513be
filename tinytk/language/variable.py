"""Scalars that loops and branches can change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from tinygrad.dtype import DType

from ..ir.operators import InPlaceOperators, Operators
from ..ir.scalar import Changing, Scalar, check_dtype, check_fits, scalar
from ..ir.statements import Assign, Let
from ..ir.variables import element_variable
from .recorder import current
from .tile import Tile, check_same_kind
from .traced import Traced


class Variable(Operators[Scalar], InPlaceOperators, Changing, Traced):
    """Made by `ker.variable`. An expression takes the value that it has at that line."""

    def __init__(self, first: Scalar, dtype: DType):
        self._dtype = check_dtype(dtype)
        self._value: Scalar = element_variable("variable", dtype)
        current().add(Let(self._value, self._converted(first)), [self._value])

    @property
    def dtype(self) -> DType:
        return self._dtype

    def read(self) -> Scalar:
        recorder = current()
        recorder.check_outside_function(
            "is evaluated later, so it cannot read a variable. Read it with ker.let() first"
        )
        return recorder.let(self._value, "value")

    def assign(self, value: float | Scalar | Variable) -> Self:
        current().add(Assign(self._value, self._converted(scalar(value))))
        return self

    def cast(self, dtype: DType) -> Scalar:
        return self.read().cast(dtype)

    def bitcast(self, dtype: DType) -> Scalar:
        return self.read().bitcast(dtype)

    def __index__(self) -> int:
        return self._value.__index__()

    def __hash__(self) -> int:
        return hash(self._value)

    def __copy__(self) -> Variable:
        return Variable(self.read(), self._dtype)

    def __deepcopy__(self, _: object) -> Variable:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Variable({self._dtype})"

    def _converted(self, value: Scalar) -> Scalar:
        check_fits(self._dtype, value)
        return value.cast(self._dtype)

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Scalar:
        if any(isinstance(x, Tile) for x in operands):
            return NotImplemented
        return scalar(op(*map(scalar, operands)))

    def _update(self, function: Callable[..., Any], *others: Any) -> Self:
        result = scalar(function(self.read(), *others))
        check_same_kind(result.dtype, self._dtype)
        return self.assign(result)
