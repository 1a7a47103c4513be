"""One call of a kernel: where its tensors lie, which compiled kernel suits them, and its launch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from tinygrad import Device, Tensor, UOp
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import to_tuple
from tinygrad.uop.ops import Ops, to_max_shape

from ..adapter.aliases import refuse_gradient, replace_under_views
from ..targets.choose import target_for
from . import in_place, program, revisions, sharding
from .groups import Structure, own_name
from .in_place import InPlace
from .numbers import Argument, Numbers, RuntimeAxes, axes_of
from .options import Options
from .output import Output, Storage
from .specialisation import Specialisation
from .views import Devices, Strided, allocate
from .zeros import zeroed

Leaves: TypeAlias = Output | InPlace | Tensor | UOp | numbers.Real | np.bool_ | None


@dataclass(frozen=True)
class Definition:
    """What `@kernel` was given."""

    function: Callable[..., None]
    independent: int
    whole: frozenset[str]
    runtime: RuntimeAxes


class Call:
    """`given` has each tensor and number by its path, and `structures` the form of each positional argument."""

    def __init__(
        self, definition: Definition, given: Mapping[str, Any], structures: tuple[Structure, ...], options: Options
    ):
        self.given, self._runtime = given, definition.runtime
        self._outputs = {name: x for name, x in given.items() if isinstance(x, Output)}
        self._updated = {name: x.tensor for name, x in given.items() if isinstance(x, InPlace)}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)} | self._updated
        self.device = _common_device(tensors)
        for name, tensor in self._updated.items():
            in_place.give_memory(name, tensor, self.device)
        self._inputs = {name: x.uop.cast(strong_dtype(x.dtype)) for name, x in tensors.items()}
        self._whole = {name for name in given if any(f"{name}.".startswith(f"{x}.") for x in definition.whole)}
        name = definition.function.__name__
        self._axis = sharding.common_axis(name, self._inputs, definition.independent, self._whole)
        self.numbers = Numbers()
        self.bases: dict[str, UOp] = {}  # the buffer under each input
        self.views: dict[str, Strided] = {}  # of each tensor
        self._storage: dict[str, Storage] = {}
        arguments = tuple(self._describe(name) if name in tensors or name in self._outputs else None for name in given)
        if self._updated:
            in_place.check_apart(set(self._updated), {name: (self.bases[name], self.views[name]) for name in tensors})
        scalars = {name: _plain(x) for name, x in given.items() if isinstance(x, UOp | numbers.Real | np.bool_)}
        described = tuple((name, self.numbers.scalar(name, x)) for name, x in scalars.items())
        target = target_for(self.device)
        self.kernel = Specialisation(definition.function, arguments, options, target, described, structures)
        if not self.kernel.is_shipped:
            self.kernel = replace(self.kernel, revision=revisions.current(definition.function, options))

    def launch(self, operations: int = 0) -> dict[str, Tensor]:
        """Updates the Tensors that were given in place, and returns the outputs by path."""
        buffers = {name: self.bases[name] if name in self.bases else self._allocate(name) for name in self.views}
        moved = sum(view.size * view.dtype.itemsize for view in self.views.values())
        for name in self._inputs.keys() - self._updated.keys() if self._updated else ():
            buffers[name] = in_place.seen_by_gradients(self._inputs[name], buffers[name])
        grad_fxn = refuse_gradient if self._updated else None
        share = operations if self._axis is None else operations // len(self.device)
        call = program.launch(
            self.kernel, self.device, list(buffers.values()), self.numbers.values, moved, grad_fxn, share
        )
        updated = list(dict.fromkeys(x.uop.base for x in self._updated.values() if 0 not in x.max_shape))
        before = [*(buffers[name] for name in self._outputs), *updated]
        after = dict(zip(before, _realized_together([buffer.after(call) for buffer in before]), strict=True))
        for memory in updated:
            replace_under_views(memory, after[memory])
        return {name: self._result(name, after[buffers[name]]) for name in self._outputs}

    def _describe(self, name: str) -> Argument:
        axis = None if name in self._whole else self._axis
        given = self._inputs[name] if name in self._inputs else self._outputs[name]
        if isinstance(given, Output):
            self._storage[name] = self._storage_for(name, axis)
            self.views[name] = self._storage[name].strided(given.dtype, len(to_tuple(self.device)))
        else:
            self.bases[name], self.views[name] = place = sharding.locate_shard(name, given, self.device, axis)
        runtime = axes_of(self._runtime, name, len(given.shape))
        argument = self.numbers.describe(name, self.views[name], given.shape, runtime)
        if isinstance(given, Output):
            return replace(argument, written=True, initialised=given.zeroed)
        if name in self._updated:
            in_place.check_writable(name, given, place)
            sharding.check_divided(name, given, self._axis)
            return replace(argument, written=True)
        return argument

    def _storage_for(self, name: str, axis: int | None) -> Storage:
        output = self._outputs[name]
        shape = list(to_max_shape(output.shape))
        if self._axis is not None:
            if axis is None or axis >= len(shape):
                raise ValueError(f"the output {name} needs an axis {self._axis}, along which the inputs are sharded")
            shape[axis] = len(self.device) if shape[axis] == 1 else shape[axis]
            sharding.check_divisible(name, shape[axis], axis, self.device)
        return Storage(tuple(shape), output.order, axis)

    def _allocate(self, name: str) -> UOp:
        storage, output = self._storage[name], self._outputs[name]
        local = list(storage.buffer_shape)
        if storage.buffer_axis is not None:
            local[storage.buffer_axis] //= len(self.device)
        buffer = allocate(tuple(local), output.dtype, self.device)
        if output.zeroed:
            buffer = zeroed(buffer, storage.real_sizes(local, output.shape), self.device)
        return buffer if storage.buffer_axis is None else buffer.unshard(storage.buffer_axis)

    def _result(self, name: str, buffer: UOp) -> Tensor:
        storage, shape = self._storage[name], list(self._outputs[name].shape)
        if storage.axis is None or shape[storage.axis] != 1:
            return storage.view(buffer, shape)
        shape[storage.axis] = storage.shape[storage.axis]  # a partial sum from each device
        return storage.view(buffer, shape).sum(storage.axis, keepdim=True)


def _plain(number: Any) -> float | UOp:
    """numpy's numbers as Python's."""
    if isinstance(number, UOp):
        return number
    if isinstance(number, bool | np.bool_):
        return bool(number)
    return int(number) if isinstance(number, numbers.Integral) else float(number)


def _common_device(tensors: Mapping[str, Tensor]) -> Devices:
    placed = {name: x.device for name, x in tensors.items() if x.device is not None}
    if len(set(placed.values())) > 1:
        listed = ", ".join(f"{own_name(name)} is on {device}" for name, device in placed.items())
        raise ValueError(f"all tensors must be on one device, but {listed}")
    return next(iter(placed.values()), None) or Device.canonicalize(None)


def _realized_together(outputs: list[UOp]) -> list[UOp]:
    """tinygrad would run a kernel again for each output that is realized later. An empty call ties each to all."""
    if len(outputs) <= 1:
        return outputs
    tie = UOp(Ops.LINEAR).call(*outputs)
    return [output.after(tie) for output in outputs]
