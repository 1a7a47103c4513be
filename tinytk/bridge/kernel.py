"""Turns a kernel function, and its gradient, into `Tensor.custom_kernel` with a `grad_fxn`."""
from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from tinygrad import Tensor, dtypes
from tinygrad.device import canonicalize_device
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import to_tuple
from tinygrad.uop.ops import Ops, UOp, sint, to_max_shape

from ..language.block import Block
from ..language.global_memory import Global
from ..language.spans import blocks
from ..targets.choose import forced_name, target_for
from . import sharding, tuning
from .gradient import Backward, NoGradient, interned, standing_for
from .output import Output, Storage
from .program import Argument, Specialisation, build, render, trace
from .views import Devices, Strided, allocate, locate

Gradient: TypeAlias = Callable[..., Mapping[str, Tensor | None]]


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel takes. The CPU's compiler does not report the first two, which are then None."""
    registers: int | None  # of each thread, at launch
    spilled_bytes: int | None  # of each thread
    shared_bytes: int  # of each block
    threads: int  # of each block, loading warps included
    blocks: int


class Kernel:
    """Call it with an `Output`, a Tensor or None for each positional parameter after `ker`; it returns the outputs, as a tuple.

    Keyword arguments reach the function as they are. It is traced and compiled once for each set of them, and of shapes and strides.
    """

    def __init__(self, function: Callable[..., None], independent: int = 0, whole: Sequence[str] = ()):
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._independent, self._whole = independent, frozenset(whole)
        self._gradient: Gradient | None = None
        if unknown := self._whole - set(self._signature.parameters):
            raise TypeError(f"whole must list parameters of {function.__name__}, got {sorted(unknown)}")

    def gradient(self, function: Gradient) -> Gradient:
        """Decorates `function(grads, *tensors, **options)`, which gets the kernel's own arguments, with its outputs filled in.

        `grads` maps the name of each output that has a gradient to that gradient. It returns the inputs' gradients, by name too.
        """
        self._gradient = function
        return function

    def source(self, *arguments: Output | Tensor | None, **options: Any) -> str:
        """The C, CUDA or HIP that this call would compile."""
        return render(_Call(self, arguments, options).kernel)

    def resources(self, *arguments: Output | Tensor | None, **options: Any) -> Resources:
        """Compiles this call, without running it. Under a simulated target it compiles for the real GPU."""
        kernel = _Call(self, arguments, options).kernel
        program = trace(kernel)
        return Resources(*kernel.target._backend.usage(render(kernel), kernel.target), program.shared_bytes, program.threads, program.blocks)

    def tune(self, candidates: Iterable[Mapping[str, Any]], /, *arguments: Output | Tensor | None, **options: Any) -> dict[str, Any]:
        """The fastest of `candidates`, each a dict of keywords to add to this call. Those that raise a KernelError are passed over.

        The answer is kept on disk, for this kernel's source, target, shapes, strides, dtypes, keywords and candidates.
        """
        listed = list(candidates) if isinstance(candidates, Iterable) and not isinstance(candidates, Tensor) else []
        if not listed or not all(isinstance(candidate, Mapping) for candidate in listed):
            raise TypeError(f"tune first takes a list of dicts of keywords, such as [{{'rows': 64}}, {{'rows': 128}}]; got {candidates!r}")
        calls = [_Call(self, arguments, {**options, **candidate}) for candidate in listed]
        if calls[0].kernel.target.simulated:
            return dict(listed[tuning.first_that_fits([call.kernel for call in calls])])
        measure = functools.partial(tuning.measure, [call.kernel for call in calls], calls[0]._bases, list(calls[0]._sizes), calls[0]._device)
        return dict(listed[tuning.winner(calls[0].kernel, listed, measure)])

    def __call__(self, *arguments: Output | Tensor | None, **options: Any) -> tuple[Tensor, ...]:
        return _Call(self, arguments, options).launch()

    def _names(self, arguments: Sequence[Any], options: dict[str, Any]) -> list[str]:
        try:
            bound = self._signature.bind(None, *arguments, **options)
        except TypeError as problem:
            raise TypeError(f"{self._function.__name__}: {problem}") from None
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
        for name, argument in zip(names, arguments, strict=False):
            if not isinstance(argument, Tensor | Output | None):
                raise TypeError(f"{name} must be a Tensor, an Output or None, got {type(argument).__name__}. Pass options by keyword")
        if not any(isinstance(argument, Output) for argument in arguments):
            raise TypeError(f"{self._function.__name__} needs at least one tinytk.Output among its arguments")
        return names[:len(arguments)]


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(*, independent: int = 0, whole: Sequence[str] = ()) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(function: Callable[..., None] | None = None, /, *, independent: int = 0, whole: Sequence[str] = ()) -> Any:
    """Decorates `function(ker, *tensors, **options)`, written in the tile language.

    To take sharded tensors, say how many leading axes, such as batch and head, are `independent`: the same in every tensor but those named
    in `whole`, and never mixed by the kernel. An input of size 1 there is broadcast, and an output of size 1 is summed over the devices.
    """
    return functools.partial(Kernel, independent=independent, whole=whole) if function is None else Kernel(function, independent, whole)


class _Call:
    def __init__(self, owner: Kernel, arguments: Sequence[Output | Tensor | None], options: dict[str, Any]):
        self._owner, self._given = owner, dict(zip(owner._names(arguments, options), arguments, strict=True))
        self._inputs = {name: x.uop.cast(strong_dtype(x.dtype)) for name, x in self._given.items() if isinstance(x, Tensor)}
        self._outputs = {name: x for name, x in self._given.items() if isinstance(x, Output)}
        self._device = _common_device(self._inputs)
        self._axis = sharding.common_axis(owner._function.__name__, self._inputs, owner._independent, owner._whole)
        self._sizes: dict[UOp, int] = {}
        self._bases: dict[str, UOp] = {}
        self._storage: dict[str, Storage] = {}
        described = tuple(None if x is None else self._describe(name) for name, x in self._given.items())
        frozen = tuple((name, type(value), value) for name, value in sorted(options.items()))
        self.kernel = Specialisation(owner._function, described, frozen, target_for(self._device), len(self._sizes))

    def _lengths(self, shape: Sequence[sint]) -> tuple[int | None, ...]:
        return tuple(None if isinstance(size, int) else self._sizes.setdefault(size, len(self._sizes)) for size in shape)

    def _describe(self, name: str) -> Argument:
        axis, devices = None if name in self._owner._whole else self._axis, len(to_tuple(self._device))
        if name in self._inputs:
            self._bases[name], view = sharding.locate_shard(name, self._inputs[name], self._device, axis)
            return Argument(name, view, lengths=self._lengths(self._inputs[name].shape))
        output, shape = self._outputs[name], list(to_max_shape(self._outputs[name].shape))
        if self._axis is not None:
            if axis is None or axis >= len(shape):
                raise ValueError(f"the output {name} needs an axis {self._axis}, along which the inputs are sharded")
            shape[axis] = devices if shape[axis] == 1 else shape[axis]
            sharding.check_divisible(name, shape[axis], axis, self._device)
        # tinygrad does not tell grad_fxn which outputs have gradients, so each output's buffer gets a rank of its own.
        rank = max(2, *(len(x.shape) for x in self._outputs.values())) + len(self._storage)
        self._storage[name] = storage = Storage(tuple(shape), output.order, rank, axis)
        return Argument(name, storage.strided(output.dtype, devices), True, output.zeroed, self._lengths(output.shape))

    def launch(self) -> tuple[Tensor, ...]:
        program, scratch_bytes = build(self.kernel, self._device)
        slots = {argument.name: slot for slot, argument in enumerate(self.kernel.tensors)}
        sources = [standing_for(self._inputs[name], self._bases[name]) if name in self._inputs else self._allocate(name) for name in slots]
        sources += [standing_for(size, locate(size.cast(dtypes.int32).reshape(1), self._device)[0]) for size in self._sizes]
        if scratch_bytes:
            sources.append(allocate((1, scratch_bytes), dtypes.uint8, self._device))
        backward = Backward(self._owner, self.kernel, tuple((slots[name], storage) for name, storage in self._storage.items()), forced_name())
        results = Tensor.custom_kernel(*map(Tensor, sources), fxn=lambda *_: program, grad_fxn=interned(backward))
        written = [results[slots[name]].uop for name in self._outputs]
        if self._owner._gradient is None and len(written) > 1:
            written = _realized_together(written, self._owner._function.__name__)
        return tuple(map(self._result, self._outputs, written))

    def _allocate(self, name: str) -> UOp:
        storage, output = self._storage[name], self._outputs[name]
        local = tuple(size // len(self._device) if axis == storage.buffer_axis else size for axis, size in enumerate(storage.buffer_shape))
        buffer = allocate(local, output.dtype, self._device)
        buffer = _zeroed(buffer, self._device) if output.zeroed else buffer
        return buffer if storage.buffer_axis is None else buffer.unshard(storage.buffer_axis)

    def _result(self, name: str, buffer: UOp) -> Tensor:
        storage, shape = self._storage[name], self._outputs[name].shape
        if storage.axis is None or shape[storage.axis] != 1:
            return storage.view(buffer, shape)
        partial_sums = storage.view(buffer, [storage.shape[axis] if axis == storage.axis else size for axis, size in enumerate(shape)])
        return partial_sums.sum(storage.axis, keepdim=True)


def _common_device(tensors: Mapping[str, UOp]) -> Devices:
    placed = {name: u.device for name, u in tensors.items() if u.device is not None}
    if len(set(placed.values())) > 1:
        raise ValueError(f"all tensors must be on one device, but {', '.join(f'{name} is on {device}' for name, device in placed.items())}")
    return canonicalize_device(next(iter(placed.values()), None))


def _realized_together(outputs: list[UOp], name: str) -> list[UOp]:
    """tinygrad would run a kernel again for each output realized later, over the earlier ones. An empty call ties each to all.

    Realizing an output cuts its gradient, so this is only for kernels that have none, such as a backward pass.
    """
    tie = UOp(Ops.LINEAR).call(*outputs, grad_fxn=interned(NoGradient(name)))
    return [output.after(tie) for output in outputs]


def _zero_fill(ker: Block, memory: Global) -> None:
    for span in ker.work(blocks(memory.shape[0], 4096), persistent=False):
        memory[None, span] = ker.zeros(1, span.size, memory.dtype, wide=16 // memory.dtype.itemsize)


def _zeroed(buffer: UOp, device: Devices) -> UOp:
    """tinygrad's own fill reaches a fifth of a GPU's bandwidth."""
    memory = Argument("memory", Strided.dense(buffer.dtype, (buffer.max_numel(),)), written=True, initialised=False)
    program, _ = build(Specialisation(_zero_fill, (memory,), (), target_for(device)), device)
    # A kernel runs again if its outputs are realized one by one, so the fill must too. The empty tag stops tinygrad marking it as done.
    return buffer.custom_kernel(fxn=lambda _: program)[0].rtag(())
