"""Changes to tinygrad's classes that the user asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tinygrad import Tensor


def replace_tensor_method(name: str, replacement: Callable[..., Tensor]) -> contextlib.ExitStack:
    """Closing the result undoes it."""
    undo = contextlib.ExitStack()
    if name in vars(Tensor):
        undo.callback(setattr, Tensor, name, vars(Tensor)[name])
    else:  # inherited from a mixin
        undo.callback(delattr, Tensor, name)
    setattr(Tensor, name, replacement)
    return undo
