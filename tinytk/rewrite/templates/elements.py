"""Computes a recipe's steps in the language, with the meaning that tinygrad gives them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..indices import Axis
from .recipe import Access, Recipe, Step

_OPERATIONS: dict[Ops, Callable[..., Any]] = {
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.NEG: operator.neg,
    Ops.FDIV: operator.truediv,
    Ops.FLOORDIV: operator.floordiv,
    Ops.FLOORMOD: operator.mod,
    Ops.CDIV: lambda a, b: (a - tk.fmod(a, b)) // b,
    Ops.CMOD: tk.fmod,
    Ops.POW: operator.pow,
    Ops.MAX: lambda a, b: tk.where(a < b, b, a),  # unlike the language's, it keeps a NaN
    Ops.CMPLT: operator.lt,
    Ops.CMPNE: operator.ne,
    Ops.CMPEQ: operator.eq,
    Ops.AND: operator.and_,
    Ops.OR: operator.or_,
    Ops.XOR: operator.xor,
    Ops.SHL: operator.lshift,
    Ops.SHR: operator.rshift,
    Ops.WHERE: tk.where,
    Ops.RECIPROCAL: lambda x: 1 / x,
    Ops.EXP2: tk.exp2,
    Ops.LOG2: tk.log2,
    Ops.SQRT: tk.sqrt,
    Ops.SIN: tk.sin,
}
_ON_BOOLS: dict[Ops, Callable[..., Any]] = {Ops.ADD: operator.or_, Ops.MAX: operator.or_, Ops.MUL: operator.and_}

ELEMENTWISE = frozenset((*_OPERATIONS, Ops.CAST, Ops.BITCAST))


def held_as(dtype: DType) -> DType:
    return dtypes.float32 if dtypes.is_float(dtype) else dtype


class Elements:
    """A recipe over one tile.

    `layout` is a register tile of that shape, and `axes` has each axis's value. `given(number)` is a step's tile, or
    None for one that is computed here. A load without a tile reads each element with `read`.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: tk.RegisterTile,
        axes: Mapping[Axis, Any],
        given: Callable[[int], tk.Tile | None],
        read: Callable[[Access, Mapping[Axis, Any]], tk.Scalar] | None = None,
    ):
        self._recipe, self._layout, self._axes, self._given, self._read = recipe, layout, axes, given, read

    def tile(self, result: int, then: Callable[..., Any] = lambda x: x, *more: Any) -> tk.RegisterTile:
        """A step's values. `then` maps each, together with the elements of `more`."""
        tiles = {which: tile for which in self._recipe.inputs(result) if (tile := self._given(which)) is not None}

        def element(_: tk.Scalar, *scalars: tk.Scalar) -> Any:
            known = dict(zip(tiles, scalars, strict=False))
            axes = dict(zip(self._axes, scalars[len(tiles) :], strict=False))
            return then(self._value(result, known, axes), *scalars[len(tiles) + len(axes) :])

        found: tk.RegisterTile = tk.apply(element, self._layout, *tiles.values(), *self._axes.values(), *more)
        return found

    def _value(self, which: int, known: dict[int, tk.Scalar], axes: Mapping[Axis, Any]) -> tk.Scalar:
        if which in known:
            return known[which]
        step = self._recipe.steps[which]
        if step.op is Ops.INDEX:
            key = self._value(step.sources[0], known, axes)
            is_inside = (key >= 0) & (key < step.argument.size)
            found = self._value(step.sources[1], dict(known), {**axes, step.argument: tk.where(is_inside, key, 0)})
            known[which] = tk.where(is_inside, found, number(0, step.dtype))
        elif step.op is Ops.LOAD:
            assert self._read is not None
            known[which] = self._read(step.argument, axes)
        elif step.op is Ops.RANGE:
            known[which] = tk.apply(operator.pos, step.argument.at(axes))
        else:
            sources = [self._value(source, known, axes) for source in step.sources]
            known[which] = computed(step, sources, [self._recipe.steps[source].dtype for source in step.sources])
        return known[which]


def computed(step: Step, sources: Sequence[tk.Scalar], kinds: Sequence[DType]) -> tk.Scalar:
    """Floats are rounded only where a step casts them, but integers always wrap."""
    if step.op is Ops.CONST:
        return number(step.argument, step.dtype)
    if step.op is Ops.CAST:
        return sources[0] != 0 if step.dtype == dtypes.bool else sources[0].cast(step.dtype)
    if step.op is Ops.BITCAST:
        return sources[0].cast(kinds[0]).bitcast(step.dtype)
    is_logic = kinds[0] == dtypes.bool and step.op in _ON_BOOLS
    found: tk.Scalar = (_ON_BOOLS if is_logic else _OPERATIONS)[step.op](*sources)
    return found.cast(step.dtype) if step.dtype in dtypes.ints else found


def number(value: float, dtype: DType) -> tk.Scalar:
    if dtype in dtypes.ints:
        return tk.apply(functools.partial(tk.Scalar.cast, dtype=dtype), value)
    exact = bool(value) if dtype == dtypes.bool else float(value) if dtypes.is_float(dtype) else value
    return tk.apply(lambda x: x, exact)


def at_position(tensor: tk.Global, at: Any) -> tk.Global:
    """One element of a tensor that is [runs, lanes]."""
    at = tk.apply(lambda x: x, at)  # a Python int outside the tensor would be refused
    return tensor[at // tensor.shape[1], at % tensor.shape[1]]


def identity(reduction: Step) -> float:
    return 0 if reduction.argument is Ops.ADD else held_as(reduction.dtype).min


def reduced(reduction: Step, terms: tk.RegisterTile, axis: int) -> tk.RegisterTile:
    return terms.sum(axis) if reduction.argument is Ops.ADD else terms.max(axis)
