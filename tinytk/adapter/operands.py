"""Lets a Tensor meet objects of ours in Python's operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor

from .patches import replace_tensor_method

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_OPERATORS = *_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne"


def deferring_to(kind: type, indexed: Callable[[Tensor, Any], Any]) -> contextlib.ExitStack:
    """Until it is closed, a Tensor leaves an operator to an operand of `kind`, and such an index to `indexed`."""

    def operator(own: Callable[..., Tensor]) -> Callable[..., Any]:
        return lambda tensor, other: NotImplemented if isinstance(other, kind) else own(tensor, other)

    def getitem(tensor: Tensor, key: Any, own: Callable[..., Tensor] = Tensor.__getitem__) -> Any:
        is_ours = any(isinstance(each, kind) for each in (key if isinstance(key, tuple) else (key,)))
        return indexed(tensor, key) if is_ours else own(tensor, key)

    undo = replace_tensor_method("__getitem__", getitem)
    for name in (f"__{each}__" for each in _OPERATORS):
        undo.enter_context(replace_tensor_method(name, operator(getattr(Tensor, name))))
    return undo
