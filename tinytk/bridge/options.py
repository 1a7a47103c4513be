"""A call's keywords, in a form that can key a cache."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from tinygrad import Tensor, UOp

from .output import Output

Options: TypeAlias = tuple[tuple[str, object, Hashable], ...]  # each a name, a kind and a value


def frozen(options: Mapping[str, Any]) -> Options:
    for name, value in options.items():
        if isinstance(value, Tensor | Output | UOp):
            kind = type(value).__name__
            raise TypeError(f"{name} is a {kind}, but keywords are compiled in. Pass tensors by position")
        check_hashable(name, value)
    return tuple((name, _kind(value), value) for name, value in sorted(options.items()))


def _kind(value: object) -> object:
    """Tells apart what is equal: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_kind, value)
    return (float, math.copysign(1, value)) if type(value) is float else type(value)


def thawed(options: Options) -> dict[str, Any]:
    return {name: value for name, _, value in options}


def check_hashable(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"{name} must be hashable, since kernels are cached by it; got a {kind}") from None
