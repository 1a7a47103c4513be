"""Attention that is plain tinygrad while it is differentiated, and flash attention once it is scheduled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad.helpers import argsort

import tinytk as tk
from tinytk.adapter import deferred

from .idioms import without_repeats
from .passes import Results, Saved, backward_pass, forward_pass
from .plain import plain_attention
from .scoring import Scoring, is_bias
from .tensors import Inputs


def late_attention(inputs: Inputs[Tensor], scoring: Scoring, plain: Tensor | None) -> Tensor:
    """The result lies in memory as q does, so that realizing it needs no copy."""
    order = tk.Output.like(inputs.q).order
    call = Forward(scoring, tk.target_for(inputs.q.device), tuple(x is not None for x in inputs), order)
    plain = (plain_attention(inputs, scoring) if plain is None else plain).permute(order)
    arguments = [x.uop for x in inputs if isinstance(x, Tensor)]
    result = deferred.defer(plain.uop, call, arguments, grad_fxn=_Gradient(call))
    return Tensor(result).permute(argsort(order))


@dataclass(frozen=True)
class Forward:
    scoring: Scoring
    target: tk.Target  # as it was at the call
    given: tuple[bool, ...]  # for each of the Inputs
    order: tuple[int, ...]  # of the result's axes in memory

    def __call__(self, arguments: Sequence[UOp], shared: dict[Any, Any]) -> UOp | None:
        try:
            return self.saved(arguments, shared).forward.o.permute(self.order).uop
        except tk.KernelError:  # wide heads in float32 need more shared memory than some cards have
            return None

    def inputs(self, arguments: Sequence[UOp]) -> Inputs[Tensor]:
        remaining = iter(arguments)
        return Inputs(*(Tensor(next(remaining)) if is_given else None for is_given in self.given))  # type: ignore[arg-type]

    def saved(self, arguments: Sequence[UOp], shared: dict[Any, Any]) -> Saved:
        """A graph that holds only the gradient computes the forward pass again, as tinygrad would."""
        if (key := (self, *arguments)) not in shared:
            inputs = self.inputs(arguments)
            k, v = without_repeats(inputs.k, inputs.v)
            with self.on_target(inputs.q):
                _, saved = forward_pass(inputs._replace(k=k, v=v), None, None, scoring=self.scoring, with_lse=False)
            shared[key] = saved._replace(inputs=inputs)
        return shared[key]

    @contextlib.contextmanager
    def on_target(self, q: Tensor) -> Iterator[None]:
        name = "sim:" * self.target.simulated + self.target.name
        is_gpus_own = not self.target.simulated and self.target.is_gpu and tk.target_for(q.device) == self.target
        with contextlib.nullcontext() if is_gpus_own else tk.use_target(name):
            yield


@dataclass(frozen=True)
class Backward:
    """Its arguments are the result's gradient and then forward's."""

    forward: Forward
    index: int  # of the input whose gradient it is

    def __call__(self, arguments: Sequence[UOp], shared: dict[Any, Any]) -> UOp | None:
        if (key := ("gradients", self.forward, *arguments)) not in shared:
            shared[key] = self._gradients(arguments, shared)
        return None if shared[key] is None else shared[key][self.index].uop

    def _gradients(self, arguments: Sequence[UOp], shared: dict[Any, Any]) -> Inputs[Tensor] | None:
        try:
            saved = self.forward.saved(arguments[1:], shared)
            with self.forward.on_target(saved.inputs.q):
                return backward_pass(Results(Tensor(arguments[0]), None), saved, self.forward.scoring)[0]
        except tk.KernelError:
            return None


@dataclass(frozen=True)
class _Gradient:
    forward: Forward

    def __call__(self, gradient: UOp, call: UOp) -> tuple[UOp | None, ...]:
        """q, k and v may be one tensor, or come from one another, so stand-ins are differentiated."""
        arguments = deferred.arguments_of(call)
        inputs = self.forward.inputs(arguments)
        shape = (*inputs.q.shape[:3], inputs.v.shape[3])
        do = gradient.permute(argsort(self.forward.order)).shrink_to(shape)
        real = _differentiable(inputs)
        stand_ins = [_stand_in(x, inputs.q) for x in real]
        replaced: dict[str, Any] = dict(zip(inputs._fields, stand_ins, strict=False))
        result = plain_attention(inputs._replace(**replaced), self.forward.scoring)
        grads = UOp.sink(*(x.uop for x in result.gradient(*stand_ins, gradient=Tensor(do))))
        plain = grads.substitute({x.uop: y.uop for x, y in zip(stand_ins, real, strict=True)}, walk=True).src
        found = [deferred.defer(u, Backward(self.forward, i), [do, *arguments]) for i, u in enumerate(plain)]
        return None, *found, *[None] * (len(arguments) - len(found))


def _differentiable(inputs: Inputs[Tensor]) -> list[Tensor]:
    bias = [inputs.mask] if inputs.mask is not None and is_bias(inputs.mask) else []
    return [inputs.q, inputs.k, inputs.v, *bias]


def _stand_in(x: Tensor, neighbour: Tensor) -> Tensor:
    memory = x.uop.pad_to(x.max_shape).empty_like(device=x.device or neighbour.device)
    return Tensor(memory.shrink_to(x.shape))
