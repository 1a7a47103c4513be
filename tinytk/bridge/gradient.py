"""Gives results a gradient: finds the saved tensors again in backward, and checks what the author's rule returns."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tinygrad import Device, Tensor, UOp
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import argsort
from tinygrad.uop.ops import Ops

from ..adapter import marks
from ..targets.choose import forced_name, use_target
from .groups import Structure, put_together, take_apart
from .options import Options, check_hashable, thawed
from .sharding import axis_of, resharded
from .views import Strided, local_shape, locate, placed_as

_FREE_VIEWS = (Ops.RESHAPE, Ops.PERMUTE, Ops.SHRINK)
_in_backward = ContextVar("tinytk_in_backward", default=False)


@dataclass(frozen=True)
class Rule:
    """`gradient(grads, saved, **options)` gives the inputs' gradients by name. It must be hashable."""

    name: str
    gradient: Callable[..., object] | None
    options: Options


def with_gradient(rule: Rule, inputs: Mapping[str, Tensor], results: Any, saved: object) -> Any:
    """`results`, with gradients that `rule` takes to `inputs`."""
    result_structure, result_tensors = take_apart(results, Tensor)
    saved_structure, saved_tensors = take_apart(saved, Tensor)
    check_hashable(f"all that {rule.name} returns and saves", (result_structure, saved_structure))
    given = [_concrete(x) for x in inputs.values()]
    found = [_concrete(x) for x in result_tensors.values()]
    kept = [_concrete(x) for x in saved_tensors.values()]
    device = next((x.device for x in (*found, *given) if x.device is not None), None) or Device.DEFAULT
    places = [locate(x, x.device or device) for x in kept]
    backward = _Backward(
        rule,
        inputs=tuple(inputs),
        results=tuple(result_tensors),
        saved=tuple(saved_tensors),
        result_structure=result_structure,
        saved_structure=saved_structure,
        views=tuple(view for _, view in places),
        forced_target=forced_name(),
        is_of_gradient=_in_backward.get(),
    )
    hub = marks.hub([*given, *found, *kept, *(base for base, _ in places)], backward)
    attached = {path: Tensor(_attached(found, index, hub, given)) for index, path in enumerate(result_tensors)}
    return put_together(result_structure, attached)


@dataclass(frozen=True)
class _Backward:
    rule: Rule
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    saved: tuple[str, ...]
    result_structure: Structure
    saved_structure: Structure
    views: tuple[Strided, ...]  # of each saved tensor, in its buffer
    forced_target: str | None
    is_of_gradient: bool  # whether another op's gradient launched this

    def __call__(self, hub: UOp, gradients: Sequence[UOp | None]) -> tuple[UOp | None, ...]:
        arguments = iter(marks.hub_arguments(hub))
        given, found, kept, bases = (
            [next(arguments) for _ in paths] for paths in (self.inputs, self.results, self.saved, self.saved)
        )
        if self.rule.gradient is None:
            self._report_missing(found, given)
            return (None,) * len(marks.hub_arguments(hub))
        grads = {
            path: Tensor(_seen_as(result, gradient, given))
            for path, result, gradient in zip(self.results, found, gradients, strict=True)
            if gradient is not None
        }
        # A saved result keeps its mark, so that a second derivative can pass through it.
        saved = {
            path: Tensor(_attached(found, found.index(x), hub, given) if x in found else x)
            for path, x in zip(self.saved, kept, strict=True)
        }
        places = {
            x: (base, view)
            for x, base, view in zip(kept, bases, self.views, strict=True)
            if local_shape(x) == view.shape and 0 not in view.shape
        }
        target = use_target(self.forced_target) if self.forced_target else contextlib.nullcontext()
        with placed_as(places), target, _backward():
            whole = put_together(self.result_structure, grads), put_together(self.saved_structure, saved)
            returned = self.rule.gradient(*whole, **thawed(self.rule.options))
        unused = [None] * (len(found) + len(kept) + len(bases))
        return *self._checked(returned, given), *unused

    def _report_missing(self, results: Sequence[UOp], inputs: Sequence[UOp]) -> None:
        """Computed results are data to tinygrad, so they get only a warning, unless this is a second derivative."""
        name = self.rule.name
        problem = f"{name} has no gradient. Define one with @{name}.gradient, or detach() its results"
        computed = all(_under_views(result, inputs)[0].base.op is Ops.BUFFER for result in results)
        if self.is_of_gradient or not computed:
            raise RuntimeError(problem)
        warnings.warn(f"{problem}. They have been computed, so they count as constants", stacklevel=1)

    def _checked(self, returned: object, given: Sequence[UOp]) -> list[UOp | None]:
        _, gradients = take_apart(returned, Tensor)
        if not isinstance(returned, Mapping) or not set(gradients) <= set(self.inputs):
            keys = sorted(self.inputs)
            raise TypeError(f"the gradient of {self.rule.name} must return a dict with keys among {keys}")
        return [
            self._fitted(path, gradients[path], like) if path in gradients else None
            for path, like in zip(self.inputs, given, strict=True)
        ]

    def _fitted(self, path: str, gradient: Tensor, like: UOp) -> UOp:
        if gradient.max_shape != like.max_shape:
            raise ValueError(
                f"the gradient of {self.rule.name} gave {path} the shape {gradient.shape}, but {path} has {like.shape}"
            )
        return resharded(gradient.cast(like.dtype).uop.shrink_to(like.shape), like.device or "", axis_of(like))


@contextlib.contextmanager
def _backward() -> Iterator[None]:
    token = _in_backward.set(True)
    try:
        yield
    finally:
        _in_backward.reset(token)


def _concrete(x: Tensor) -> UOp:
    return x.uop.cast(strong_dtype(x.dtype))


def _under_views(result: UOp, inputs: Sequence[UOp]) -> tuple[UOp, list[UOp]]:
    """The mark goes under these views, so that realizing the result moves nothing."""
    views = []
    while result.op in _FREE_VIEWS and result not in inputs:
        views.append(result)
        result = result.src[0]
    return result, views


def _under(views: Sequence[UOp], value: UOp) -> UOp:
    for view in reversed(views):
        value = view.replace(src=(value, *view.src[1:]))
    return value


def _attached(results: Sequence[UOp], index: int, hub: UOp, inputs: Sequence[UOp]) -> UOp:
    value, views = _under_views(results[index], inputs)
    return _under(views, marks.marked(value, hub, index, len(results)))


def _seen_as(result: UOp, gradient: UOp, inputs: Sequence[UOp]) -> UOp:
    """The result's gradient, from that of the marked value under it."""
    value, views = _under_views(result, inputs)
    gradient = resharded(gradient, value.device or "", axis_of(value))
    while views and _undoes(gradient, views[-1]):
        gradient, views = gradient.src[0], views[:-1]
    return _under(views, gradient)


def _undoes(gradient: UOp, view: UOp) -> bool:
    """Whether `gradient` was just taken back through `view`. Slicing what was just padded would cost a copy."""
    if gradient.op is not (Ops.PAD if view.op is Ops.SHRINK else view.op) or gradient.src[0].shape != view.shape:
        return False
    if view.op is Ops.SHRINK:
        return [start for start, _ in gradient.marg] == [start for start, _ in view.marg]
    return view.op is Ops.RESHAPE or list(gradient.marg) == list(argsort(view.marg))
