"""A call's keywords, in a form that can key a cache."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from tinygrad import Tensor, UOp

from .output import Output

Options: TypeAlias = tuple[tuple[str, type, Hashable], ...]  # with their types, since 1 == 1.0 == True


def frozen(options: Mapping[str, Any]) -> Options:
    for name, value in options.items():
        if isinstance(value, Tensor | Output | UOp):
            kind = type(value).__name__
            raise TypeError(f"{name} is a {kind}, but keywords are compiled in. Pass tensors by position")
        check_hashable(name, value)
    return tuple((name, type(value), value) for name, value in sorted(options.items()))


def thawed(options: Options) -> dict[str, Any]:
    return {name: value for name, _, value in options}


def check_hashable(name: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"{name} must be hashable, since kernels are cached by it; got a {kind}") from None
