"""A product's weights, as a template takes them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from tinygrad.dtype import DType

import tinytk as tk

from ..indices import Axis, Index
from .elements import at_position
from .unpacking import Rows, Tensor, Unpacking

EXPERT = "expert"  # the name of the axis along which a key chooses


class Dense(NamedTuple, Generic[Tensor]):
    rows: Rows[Tensor]
    casts: tuple[DType, ...]

    def window(self, axes: Mapping[Axis, Any]) -> tk.Global:
        return functools.reduce(tk.Global.cast, self.casts, self.rows.window(axes))


class Key(NamedTuple, Generic[Tensor]):
    """Element `at` of `keys` chooses among `experts`. One that is out of range chooses zeros."""

    keys: Tensor
    at: Index
    experts: Axis


class Weights(NamedTuple, Generic[Tensor]):
    form: Dense[Tensor] | Unpacking[Tensor]
    key: Key[Tensor] | None


def with_expert(key: Key[tk.Global] | None, axes: Mapping[Axis, Any]) -> tuple[Mapping[Axis, Any], Any]:
    """`axes` with the chosen expert's, and whether there is such an expert."""
    if key is None:
        return axes, True
    expert = at_position(key.keys, key.at.at(axes)).item()
    exists = (expert >= 0) & (expert < key.experts.size)
    return {**axes, key.experts: tk.where(exists, expert, 0)}, exists
