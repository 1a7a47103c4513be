"""Carries gradients through a kernel call, and past the views that it looked under."""
from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from tinygrad import Tensor
from tinygrad.uop.ops import Ops, UOp

from ..targets.choose import use_target
from .output import Storage
from .program import Specialisation
from .sharding import axis_of, resharded
from .views import Place, known_places, local_shape

if TYPE_CHECKING:
    from .kernel import Kernel


def standing_for(tensor: UOp, base: UOp) -> UOp:
    """The buffer under a view, as an identity function of it whose gradient goes to the view instead."""
    return base.param_like(0).call(base, tensor, grad_fxn=_to_view).gettuple(0)


def _to_view(boxed: UOp, call: UOp) -> tuple[None, UOp]:
    return None, boxed.src[0]


@dataclass(frozen=True)
class NoGradient:
    name: str

    def __call__(self, *_: UOp, call: UOp | None = None) -> NoReturn:
        raise RuntimeError(f"{self.name} has no gradient. Define one with @{self.name}.gradient, or detach() its inputs")


@dataclass(frozen=True)
class Backward:
    """A grad_fxn. It finds its tensors in the call rather than keeping them, since @function replaces them with parameters."""
    owner: Kernel
    kernel: Specialisation
    outputs: tuple[tuple[int, Storage], ...]
    forced_target: str | None

    def __call__(self, *given: UOp, call: UOp | None = None) -> tuple[UOp | None, ...]:
        *gradients, call = given if call is None else (*given, call)
        name, arguments, sources = self.kernel.function.__name__, self.kernel.tensors, call.src[1:]
        if self.owner._gradient is None:
            return NoGradient(name)()
        tensors, grads, places = self._unpack(call, {len(g.shape): g for g in gradients})
        token = known_places.set(places)
        try:
            with use_target(self.forced_target) if self.forced_target else contextlib.nullcontext():
                found = self.owner._gradient(grads, *(a and tensors[a.name] for a in self.kernel.arguments), **self.kernel.keywords)
        finally:
            known_places.reset(token)
        slots = {argument.name: slot for slot, argument in enumerate(arguments) if not argument.written}
        if not isinstance(found, Mapping) or any(g is not None and key not in slots for key, g in found.items()):
            raise TypeError(f"the gradient of {name} must return a dict with keys among {sorted(slots)}")
        boxes: list[UOp | None] = [None] * len(sources)
        for key, gradient, like in ((key, g, tensors[key].uop) for key, g in found.items() if g is not None):
            if gradient.max_shape != like.max_shape:
                raise ValueError(f"the gradient of {name} gave {key} the shape {gradient.shape}, but {key} has {like.shape}")
            value = gradient.cast(like.dtype).uop.shrink_to(like.shape)
            # A TUPLE has no shape, so tinygrad passes it on as it is rather than summing it to the buffer's shape.
            boxes[slots[key]] = UOp(Ops.TUPLE, src=(resharded(value, like.device or "", axis_of(like)),))
        return tuple(boxes)

    def _unpack(self, call: UOp, by_rank: dict[int, UOp]) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[UOp, Place]]:
        outputs, arguments, tensors, grads, places = dict(self.outputs), self.kernel.tensors, {}, {}, {}
        sizes = [source.src[0].src[2] for source in call.src[1 + len(arguments):][:self.kernel.sizes]]
        for slot, (argument, source) in enumerate(zip(arguments, call.src[1:], strict=False)):
            if (storage := outputs.get(slot)) is None:
                base, view = source.src[0].src[1:]
                tensors[argument.name] = Tensor(view)
                if local_shape(view) == argument.view.shape and 0 not in argument.view.shape:
                    places[view] = base, argument.view
                continue
            shape = [size if length is None else sizes[length] for size, length in zip(storage.shape, argument.lengths, strict=True)]
            tensors[argument.name] = storage.view(source.after(call), shape)  # without after(), backward could run before forward
            if storage.rank in by_rank:
                grads[argument.name] = storage.view(resharded(by_rank[storage.rank], source.device or "", storage.buffer_axis), shape)
        return tensors, grads, places


@functools.cache
def interned(backward: Backward | NoGradient) -> Backward | NoGradient:
    """tinygrad's schedule cache knows a grad_fxn by its id."""
    return backward
