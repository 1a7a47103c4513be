"""Changes to tinygrad's classes that the user asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tinygrad import Tensor

_methods: dict[str, list[Callable[..., Tensor] | None]] = {}  # Tensor's own, if it has one, and then the replacements


def replace_tensor_method(name: str, replacement: Callable[..., Tensor]) -> contextlib.ExitStack:
    """Closing the result undoes it, in any order. Of several replacements, the newest acts."""
    methods = _methods.setdefault(name, [vars(Tensor).get(name)])

    def remove() -> None:
        methods.remove(replacement)
        if methods[-1] is None:  # inherited from a mixin
            delattr(Tensor, name)
        else:
            setattr(Tensor, name, methods[-1])
        if len(methods) == 1:
            del _methods[name]

    methods.append(replacement)
    setattr(Tensor, name, replacement)
    undo = contextlib.ExitStack()
    undo.callback(remove)
    return undo
