"""Turns a kernel function, and its gradient, into `Tensor.custom_kernel` with a `grad_fxn`."""
from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from tinygrad import Device, Tensor, dtypes
from tinygrad.dtype import DType, strong_dtype
from tinygrad.helpers import argsort
from tinygrad.uop.ops import Ops, UOp

from ..language.block import Block
from ..language.global_memory import Global
from ..language.spans import blocks
from ..targets.choose import forced_name, target_for, use_target
from .program import Argument, Specialisation, build, render
from .views import Strided, allocate, locate

Gradient: TypeAlias = Callable[..., Mapping[str, Tensor | None]]


@dataclass(frozen=True)
class Output:
    """Stands in a kernel call for a tensor that the kernel writes.

    Its memory is uninitialised unless `zeroed`. `order` lists the axes from the slowest in memory to the fastest.
    """
    shape: tuple[int, ...]
    dtype: DType
    zeroed: bool = False
    order: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "order", tuple(range(len(self.shape)) if self.order is None else self.order))
        if not all(isinstance(size, int) and size >= 0 for size in self.shape) or not isinstance(self.dtype, DType):
            raise ValueError(f"an Output needs a shape of plain integers and a tinygrad dtype, got {self.shape} and {self.dtype!r}")
        if sorted(self._order) != list(range(len(self.shape))):
            raise ValueError(f"order must list each of the {len(self.shape)} axes once, got {self.order}")

    @staticmethod
    def like(tensor: Tensor, *, shape: Sequence[Any] | None = None, dtype: DType | None = None, zeroed: bool = False) -> Output:
        """With `tensor`'s outer axes in the same order in memory, so that undoing a transpose on the result costs nothing.

        The last axis stays the fastest, except in a transposed matrix of the same shape.
        """
        _check_tensor("tensor", tensor)
        strides = locate(tensor.uop, cast(str, Device.canonicalize(cast(str, tensor.device))))[1].strides
        transposed = shape is None and tensor.ndim == 2 and strides[0] == 1 < strides[1]
        movable = [axis for axis, stride in enumerate(strides if transposed else strides[:-1]) if stride > 0]
        by_stride = iter(sorted(movable, key=lambda axis: -strides[axis]))
        order = tuple(next(by_stride) if axis in movable else axis for axis in range(tensor.ndim))
        return Output(cast(tuple[int, ...], tuple(tensor.shape if shape is None else shape)), dtype or tensor.dtype, zeroed, order)

    @property
    def _order(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.order)

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._order)

    def _allocate(self, rank: int, device: str) -> UOp:
        stored = self._stored_shape if all(self.shape) else ()
        shape = (1,) * (rank - len(stored)) + stored
        buffer = allocate(shape, self.dtype, device)
        return _zeroed(buffer, device) if self.zeroed else buffer

    def _view(self, buffer: UOp) -> Tensor:
        tensor = Tensor(buffer) if all(self.shape) else Tensor(buffer).flatten()[:0]
        return tensor.reshape(self._stored_shape).permute(argsort(self._order)) if self.shape else tensor.reshape(())


class Kernel:
    """Call it with an `Output`, a Tensor or None for each positional parameter after `ker`; it returns the outputs, as a tuple.

    Keyword arguments reach the function as they are. It is traced and compiled once for each set of them, and of shapes and strides.
    """

    def __init__(self, function: Callable[..., None]):
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._gradient: Gradient | None = None

    def gradient(self, function: Gradient) -> Gradient:
        """Decorates `function(grads, *tensors, **options)`, which gets the kernel's own arguments, with its outputs filled in.

        `grads` maps the name of each output that has a gradient to that gradient. It returns the inputs' gradients, by name too.
        """
        self._gradient = function
        return function

    def source(self, *arguments: Output | Tensor | None, **options: Any) -> str:
        """The C or CUDA that this call would compile."""
        return render(self._specialise(arguments, options)[0])

    def __call__(self, *arguments: Output | Tensor | None, **options: Any) -> tuple[Tensor, ...]:
        kernel, device, bases = self._specialise(arguments, options)
        program, scratch_bytes = build(kernel, device)
        given = [argument for argument in arguments if argument is not None]
        outputs = {slot: argument for slot, argument in enumerate(given) if isinstance(argument, Output)}
        # tinygrad does not tell grad_fxn which outputs have gradients, so each output's buffer gets a rank of its own.
        first_rank = max(2, *(len(output.shape) for output in outputs.values()))
        buffers = bases | {slot: output._allocate(first_rank + n, device) for n, (slot, output) in enumerate(outputs.items())}
        sources = [Tensor(buffers[slot] if isinstance(argument, Output) else _standing_for(argument.uop, buffers[slot]))
                   for slot, argument in enumerate(given)]
        if scratch_bytes:
            sources.append(Tensor(allocate((1, scratch_bytes), dtypes.uint8, device)))
        backward = _Backward(self, kernel, tuple(outputs.items()), forced_name())
        results = Tensor.custom_kernel(*sources, fxn=lambda *_: program, grad_fxn=_interned(backward))
        return tuple(output._view(results[slot].uop) for slot, output in outputs.items())

    def _specialise(self, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Specialisation, str, dict[int, UOp]]:
        names = self._names(arguments, options)
        device = _common_device({name: x for name, x in zip(names, arguments, strict=True) if not isinstance(x, Output | None)})
        described: list[Argument | None] = []
        bases = {}
        for name, x in zip(names, arguments, strict=True):
            if isinstance(x, Output):
                view = Strided.dense(x.dtype, x._stored_shape).permuted(tuple(argsort(x._order)))
                described.append(Argument(name, view, written=True, initialised=x.zeroed))
            elif x is not None:
                bases[sum(a is not None for a in described)], view = locate(x.uop.cast(strong_dtype(x.dtype)), device)
                described.append(Argument(name, view))
            else:
                described.append(None)
        frozen = tuple((name, type(value), value) for name, value in sorted(options.items()))
        return Specialisation(self._function, tuple(described), frozen, target_for(device)), device, bases

    def _names(self, arguments: Sequence[Any], options: dict[str, Any]) -> list[str]:
        try:
            bound = self._signature.bind(None, *arguments, **options)
        except TypeError as problem:
            raise TypeError(f"{self._function.__name__}: {problem}") from None
        if not any(isinstance(argument, Output) for argument in arguments):
            raise TypeError(f"{self._function.__name__} needs at least one tinytk.Output among its arguments")
        for name, value in options.items():
            if isinstance(value, Tensor | Output | UOp):
                raise TypeError(f"{name} is a {type(value).__name__}, but keywords are compiled in. Pass tensors by position")
            try:
                hash(value)
            except TypeError:
                raise TypeError(f"{name} must be hashable, since kernels are cached by it; got a {type(value).__name__}") from None
        names = []
        for name, value in list(bound.arguments.items())[1:]:
            variadic = self._signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}{i}" for i in range(len(value))] if variadic else [name]
        return names[:len(arguments)]


def kernel(function: Callable[..., None]) -> Kernel:
    """Decorates `function(ker, *tensors, **options)`, written in the tile language."""
    return Kernel(function)


def _check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, an Output or None, got {type(tensor).__name__}. Pass options by keyword")
    if not all(isinstance(size, int) for size in tensor.shape):
        raise ValueError(f"{name} has the symbolic shape {tensor.shape}, and a kernel needs plain integers")
    if isinstance(tensor.device, tuple):
        raise ValueError(f"{name} is sharded over {tensor.device}, and a kernel needs it on one device")


def _common_device(tensors: dict[str, Any]) -> str:
    for name, tensor in tensors.items():
        _check_tensor(name, tensor)
    placed = {name: tensor.device for name, tensor in tensors.items() if tensor.device is not None}
    if len(set(placed.values())) > 1:
        raise ValueError(f"all tensors must be on one device, but {', '.join(f'{name} is on {device}' for name, device in placed.items())}")
    return Device.canonicalize(next(iter(placed.values()), None))


def _zero_fill(ker: Block, memory: Global) -> None:
    for span in ker.work(blocks(memory.shape[0], 4096), persistent=False):
        memory[None, span] = ker.zeros(1, span.size, memory.dtype, wide=True)


def _zeroed(buffer: UOp, device: str) -> UOp:
    """tinygrad's own fill reaches a fifth of a GPU's bandwidth."""
    memory = Argument("memory", Strided.dense(buffer.dtype, (buffer.max_numel(),)), written=True, initialised=False)
    program, _ = build(Specialisation(_zero_fill, (memory,), (), target_for(device)), device)
    return buffer.custom_kernel(fxn=lambda _: program)[0]


def _standing_for(tensor: UOp, base: UOp) -> UOp:
    """The buffer under a view, as an identity function of it whose gradient goes to the view instead."""
    return base.param_like(0).call(base, tensor, grad_fxn=_to_view).gettuple(0)


def _to_view(boxed: UOp, call: UOp) -> tuple[None, UOp]:
    return None, boxed.src[0]


@dataclass(frozen=True)
class _Backward:
    """A grad_fxn. It finds its tensors in the call rather than keeping them, since @function replaces them with parameters."""
    owner: Kernel
    kernel: Specialisation
    outputs: tuple[tuple[int, Output], ...]
    forced_target: str | None

    def __call__(self, *given: UOp, call: UOp | None = None) -> tuple[UOp | None, ...]:
        *gradients, call = given if call is None else (*given, call)
        name, sources, outputs = self.kernel.function.__name__, call.src[1:], dict(self.outputs)
        if self.owner._gradient is None:
            raise RuntimeError(f"{name} has no gradient. Define one with @{name}.gradient, or detach() its inputs")
        names = [argument.name for argument in self.kernel.tensors]
        by_rank = {len(sources[slot].shape): slot for slot in outputs}
        grads = {names[slot]: outputs[slot]._view(g) for g in gradients for slot in [by_rank[len(g.shape)]]}
        # Without after(), backward could be scheduled before forward.
        tensors = {names[slot]: outputs[slot]._view(source.after(call)) if slot in outputs else Tensor(source.src[0].src[2])
                   for slot, source in enumerate(sources[:len(names)])}
        with use_target(self.forced_target) if self.forced_target else contextlib.nullcontext():
            found = self.owner._gradient(grads, *(a and tensors[a.name] for a in self.kernel.arguments), **self.kernel.keywords)
        inputs = {a.name for a in self.kernel.arguments if a is not None and not a.written}
        if not isinstance(found, Mapping) or any(g is not None and key not in inputs for key, g in found.items()):
            raise TypeError(f"the gradient of {name} must return a dict with keys among {sorted(inputs)}")
        boxes: list[UOp | None] = [None] * len(sources)
        for key, gradient in ((key, g) for key, g in found.items() if g is not None):
            if gradient.shape != tensors[key].shape:
                raise ValueError(f"the gradient of {name} gave {key} the shape {gradient.shape}, but {key} has {tensors[key].shape}")
            # A TUPLE has no shape, so tinygrad passes it on as it is rather than summing it to the buffer's shape.
            boxes[names.index(key)] = UOp(Ops.TUPLE, src=(gradient.cast(tensors[key].dtype).uop,))
        return tuple(boxes)


@functools.cache
def _interned(backward: _Backward) -> _Backward:
    """tinygrad's schedule cache knows a grad_fxn by its id."""
    return backward
