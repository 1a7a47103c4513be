"""Ties an op's results to its gradient, in a way that outlives realizing what is computed from them.

Realizing a Tensor turns each kernel beneath it into a plain buffer, so a gradient that hung on the kernel would be
lost. tinygrad leaves a FUNCTION in place. So each result is *marked*: it passes through an identity FUNCTION, which
sends its gradient to the op's *hub*, a second FUNCTION whose arguments are all that the op's gradient needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tinygrad import dtypes, tensor
from tinygrad.function import _function
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

# From the hub and each result's gradient, to the gradient of each of the hub's arguments.
Backward: TypeAlias = Callable[[UOp, Sequence[UOp | None]], tuple[UOp | None, ...]]

_NAME = "tinytk_result"


def hub(arguments: Sequence[UOp], backward: Backward) -> UOp:
    """`backward` must be hashable, and must find its tensors in the hub: @function replaces them with parameters."""
    return UOp.const(0, dtypes.float32).call(*arguments, grad_fxn=_interned(_FromHub(backward))).gettuple(0)


def hub_arguments(hub: UOp) -> tuple[UOp, ...]:
    return hub.src[0].src[1:]


def marked(value: UOp, hub: UOp, index: int, results: int) -> UOp:
    return value.param_like(0).call(value, hub, grad_fxn=_interned(_ToHub(index, results)), name=_NAME).gettuple(0)


def unmarked(u: UOp) -> UOp:
    while u.op is Ops.GETTUPLE and u.src[0].op is Ops.FUNCTION and u.src[0].arg.name == _NAME:
        u = u.src[0].src[1]
    return u


def inside_function() -> bool:
    """Whether tinygrad's @function is tracing."""
    return _function.depth > 0


@dataclass(frozen=True)
class _ToHub:
    index: int
    results: int

    def __call__(self, gradient: UOp, call: UOp) -> tuple[None, UOp]:
        # tinygrad merges TUPLEs entry by entry, so the hub learns which results have gradients.
        entries = (gradient if index == self.index else UOp(Ops.NOOP) for index in range(self.results))
        return None, UOp(Ops.TUPLE, src=tuple(entries))


@dataclass(frozen=True)
class _FromHub:
    backward: Backward

    def __call__(self, gradients: UOp, call: UOp) -> tuple[UOp | None, ...]:
        return self.backward(call.gettuple(0), [None if g.op is Ops.NOOP else g for g in gradients.src])


@functools.lru_cache(maxsize=256)
def _interned(grad_fxn: _ToHub | _FromHub) -> _ToHub | _FromHub:
    """tinygrad's schedule cache knows a grad_fxn by its id."""
    return grad_fxn


def _drop_mark(mark: UOp) -> UOp | None:
    """Runs as a graph is realized. Without it, realizing a result would copy it and compute all that was saved."""
    if (value := unmarked(mark)) is mark:
        return None
    if value.op is Ops.AFTER:  # the tag names the Tensors that become this buffer
        return value.rtag((value.tag or ()) + mark.tag) if mark.tag else value
    return value.param_like(0).call(value).gettuple(0).rtag(mark.tag)


tensor.pm_early_transform_tensor_graph = (
    PatternMatcher([(UPat(Ops.GETTUPLE, name="mark"), _drop_mark)]) + tensor.pm_early_transform_tensor_graph
)
