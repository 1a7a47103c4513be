"""`@kernel`: a function in the tile language, called with Tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from tinygrad import Tensor, UOp

from ..ir.printing import as_text
from . import program, tuning
from .call import Call, Definition, Leaves
from .gradient import Rule, with_gradient
from .groups import Constant, Leaf, Structure, parts, put_together, take_apart
from .in_place import InPlace
from .main_loop import MainLoop, main_loop_of
from .numbers import RuntimeAxes
from .options import frozen
from .output import Output

Gradient: TypeAlias = Callable[..., Mapping[str, Tensor | None]]
Given: TypeAlias = Output | InPlace | Tensor | UOp | float | tuple[Any, ...] | None


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel takes. The CPU's compiler does not report the first two, which are then None."""

    registers: int | None  # of each thread, at launch
    spilled_bytes: int | None  # of each thread
    shared_bytes: int  # of each block
    threads: int  # of each block, loading warps included
    blocks: int


class Kernel:
    """Call it with an `Output`, an `InPlace`, a Tensor, a number, None or a named tuple of those for each parameter.

    It returns a tuple: a Tensor for each Output or InPlace, and for each named tuple that holds some, one that holds
    their Tensors. A positional number reaches the function as a Scalar. Keywords reach it as they are, and it is
    compiled for each set of them, and of the shapes and strides that are not run-time values.
    """

    def __init__(
        self,
        function: Callable[..., None],
        independent: int = 0,
        whole: Sequence[str] = (),
        runtime: RuntimeAxes = (),
        operations: Callable[..., int] | None = None,
    ):
        functools.update_wrapper(self, function)
        self._definition = Definition(function, independent, frozenset(whole), runtime)
        self._name, self._signature = function.__name__, inspect.signature(function)
        self._gradient: Gradient | None = None
        self._operations = operations
        if operations is not None and not callable(operations):
            raise TypeError(f"operations must be a function of {self._name}'s arguments, got {operations!r}")
        if unknown := {str(path).split(".")[0] for path in whole} - set(self._signature.parameters):
            raise TypeError(f"whole must list parameters of {self._name}, got {sorted(unknown)}")
        self._check_runtime(runtime)

    def gradient(self, function: Gradient) -> Gradient:
        """Decorates `function(grads, *tensors, **options)`, which gets the call's arguments, with outputs filled in.

        `grads` maps the name of each output that has a gradient to that gradient. It returns the inputs' gradients,
        by name too. For a function that launches several kernels, see `op`.
        """
        self._gradient = function
        return function

    def source(self, *arguments: Given, **options: Any) -> str:
        """The C, CUDA or HIP that this call would compile."""
        return program.render(self._call(arguments, options).kernel)

    def passes(self, *arguments: Given, **options: Any) -> dict[str, str]:
        """This call's tile-level statements as text: as they were recorded, and after each pass, by its name."""
        records = program.after_each_pass(self._call(arguments, options).kernel)
        return {name: as_text(record) for name, record in records.items()}

    def resources(self, *arguments: Given, **options: Any) -> Resources:
        """Compiles this call, without running it. Under a simulated target it compiles for the real GPU."""
        call = self._call(arguments, options)
        lowered = program.trace(call.kernel)
        blocks = lowered.grid.launched(dict(enumerate(call.numbers.largest)))
        return Resources(*program.usage(call.kernel), lowered.shared_bytes, lowered.threads, blocks)

    def main_loop(self, *arguments: Given, **options: Any) -> MainLoop:
        """Compiles this call as `resources` does, and counts its main loop's instructions and its bank conflicts."""
        return main_loop_of(self._call(arguments, options).kernel)

    def tune(self, candidates: Iterable[Mapping[str, Any]], /, *arguments: Given, **options: Any) -> dict[str, Any]:
        """The fastest of `candidates`, each a dict of keywords to add. Those that raise a KernelError are passed over.

        The answer is kept on disk, for this kernel's source, target, shapes, strides, dtypes, keywords and candidates.
        """
        listed = list(candidates) if isinstance(candidates, Iterable) and not isinstance(candidates, Tensor) else []
        if not listed or not all(isinstance(candidate, Mapping) for candidate in listed):
            example = [{"rows": 64}, {"rows": 128}]
            raise TypeError(f"tune first takes a list of dicts of keywords, such as {example}; got {candidates!r}")
        calls = [self._call(arguments, {**options, **candidate}) for candidate in listed]
        first, kernels = calls[0], [call.kernel for call in calls]
        if first.kernel.target.simulated:
            return dict(listed[tuning.first_that_fits(kernels)])
        return dict(listed[tuning.winner(first, listed, functools.partial(tuning.measure, kernels, first))])

    def __call__(self, *arguments: Given, **options: Any) -> tuple[Any, ...]:
        call = self._call(arguments, options)
        operations = 0 if self._operations is None else self._operations(*arguments, **options)
        structures, outputs = call.kernel.structures, call.launch(operations)
        inputs = {path: x for path, x in call.given.items() if isinstance(x, Tensor)}
        updated = {path: x.tensor for path, x in call.given.items() if isinstance(x, InPlace)}
        leaves = {**call.given, **updated, **outputs}
        saved = None if self._gradient is None else [put_together(each, leaves) for each in structures]
        rule = Rule(self._name, self._gradient and _OfKernel(self._gradient), call.kernel.options)
        results = updated | with_gradient(rule, inputs, outputs, saved)
        return tuple(put_together(each, leaves | results) for each in structures if _holds_any(each, results))

    def _check_runtime(self, runtime: RuntimeAxes) -> None:
        by_path = runtime if isinstance(runtime, Mapping) else {"*": runtime}
        for path, axes in by_path.items():
            if not isinstance(axes, tuple | list | range) or not all(isinstance(axis, int) for axis in axes):
                raise TypeError(f"runtime takes a tuple of axes, or a dict of those by parameter; got {runtime!r}")
            if path != "*" and str(path).split(".")[0] not in self._signature.parameters:
                raise TypeError(f"runtime must name parameters of {self._name}, got {path!r}")

    def _call(self, arguments: Sequence[Given], options: dict[str, Any]) -> Call:
        names = self._names(arguments, options)
        given: dict[str, Any] = {}
        structures, keywords = [], frozen(options)
        for name, argument in zip(names, arguments, strict=True):
            structure, leaves = take_apart(argument, Leaves, name)
            if isinstance(argument, list | dict) or any(isinstance(part, Constant) for part in parts(structure)):
                raise TypeError(
                    f"{name} must be a Tensor, an Output, an InPlace, a number, None or a named tuple of those, "
                    f"got {type(argument).__name__}. Pass options by keyword"
                )
            structures.append(structure)
            given.update(leaves)
        if not any(isinstance(x, Output | InPlace) for x in given.values()):
            raise TypeError(f"{self._name} needs at least one tinytk.Output or InPlace among its arguments")
        return Call(self._definition, given, tuple(structures), keywords)

    def _names(self, arguments: Sequence[Given], options: dict[str, Any]) -> list[str]:
        """Of the positional arguments."""
        try:
            bound = self._signature.bind(None, *arguments, **options)
        except TypeError as problem:
            raise TypeError(f"{self._name}: {problem}") from None
        names = []
        for name, value in bound.arguments.items():
            variadic = self._signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            names += [f"{name}{i}" for i in range(len(value))] if variadic else [name]
        return names[1 : 1 + len(arguments)]


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    independent: int = 0,
    whole: Sequence[str] = (),
    runtime: RuntimeAxes = (),
    operations: Callable[..., int] | None = None,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    independent: int = 0,
    whole: Sequence[str] = (),
    runtime: RuntimeAxes = (),
    operations: Callable[..., int] | None = None,
) -> Any:
    """Decorates `function(ker, *tensors, **options)`, written in the tile language.

    To take sharded tensors, say how many leading axes, such as batch and head, are `independent`: the same in every
    tensor but those named in `whole`, and never mixed by the kernel. An input of size 1 there is broadcast, and an
    output of size 1 is summed over the devices.

    The sizes of the axes in `runtime` reach the function as Scalars, so a new length compiles nothing. It lists axes of
    every tensor, or is a dict of such lists by parameter, such as `{"*": (0, 2), "inputs.mask": (0, 2, 3)}`.

    `operations` takes a call's arguments, and returns the count of arithmetic that tinygrad's DEBUG=2 shows for it.
    """
    if function is None:
        return functools.partial(Kernel, independent=independent, whole=whole, runtime=runtime, operations=operations)
    return Kernel(function, independent, whole, runtime, operations)


@dataclass(frozen=True)
class _OfKernel:
    """A kernel's gradient function, called as an op's is."""

    gradient: Gradient

    def __call__(self, grads: Mapping[str, Tensor | None], saved: Sequence[object], /, **options: Any) -> object:
        present = {path: grad for path, grad in grads.items() if grad is not None}
        return self.gradient(present, *saved, **options)


def _holds_any(structure: Structure, leaves: Mapping[str, object]) -> bool:
    return any(isinstance(part, Leaf) and part.path in leaves for part in parts(structure))
