"""Ops: Python functions that launch any number of kernels, and have one gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar

from tinygrad import Tensor

from .gradient import Rule, with_gradient
from .groups import take_apart
from .options import Options, frozen

Arguments = ParamSpec("Arguments")
Results = TypeVar("Results")
Gradient = TypeVar("Gradient", bound=Callable[..., Mapping[str, object]])


class Op(Generic[Arguments, Results]):
    """Made by `@op`. Call it as you would its function; it returns the results alone."""

    def __init__(self, forward: Callable[Arguments, tuple[Results, object]]):
        functools.update_wrapper(self, forward)
        self._forward, self._signature = forward, inspect.signature(forward)
        self._name = forward.__name__
        self._gradient: Callable[..., object] | None = None

    def gradient(self, function: Gradient) -> Gradient:
        """Decorates `function(grads, saved, **options)`, which returns a dict of gradients by the inputs' names.

        `grads` has the form of the results, with None for each that has no gradient. `options` are the op's
        keyword-only arguments.
        """
        self._gradient = function
        return function

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Results:
        inputs, options = self._sorted(arguments, keywords)
        returned = self._forward(*arguments, **keywords)
        if type(returned) is not tuple or len(returned) != 2:
            raise TypeError(f"{self._name} must return a pair: its results, and what its gradient needs (or None)")
        results: Results = with_gradient(Rule(self._name, self._gradient, options), inputs, *returned)
        return results

    def _sorted(self, arguments: tuple[object, ...], keywords: dict[str, Any]) -> tuple[dict[str, Tensor], Options]:
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as problem:
            raise TypeError(f"{self._name}: {problem}") from None
        bound.apply_defaults()
        positional = {
            name: value
            for name, value in bound.arguments.items()
            if self._signature.parameters[name].kind < inspect.Parameter.KEYWORD_ONLY
        }
        for name, value in bound.kwargs.items():
            if take_apart(value, Tensor)[1]:
                raise TypeError(f"{name} is keyword-only, so it can get no gradient. Make it a positional parameter")
        return take_apart(positional, Tensor)[1], frozen(bound.kwargs)


def op(forward: Callable[Arguments, tuple[Results, object]]) -> Op[Arguments, Results]:
    """Decorates `forward(*inputs, **options)`, which returns `(results, saved)`. Give it a gradient with `.gradient`.

    Each input, the results and what is saved may be a Tensor, None, or a named tuple, tuple or dict of those. Every
    Tensor that needs a gradient must be among the inputs. `saved` may also hold hashable constants.
    """
    return Op(forward)
