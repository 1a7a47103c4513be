"""One call of a kernel: where its tensors lie, which compiled kernel suits them, and its launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import to_tuple
from tinygrad.uop.ops import Ops, sint, to_max_shape

from ..language.block import Block
from ..language.global_memory import Global
from ..language.spans import blocks
from ..targets.choose import target_for
from . import program, revisions, sharding
from .groups import Structure, own_name
from .options import Options
from .output import Output, Storage
from .specialisation import Argument, Specialisation
from .views import Devices, Strided, allocate, locate


@dataclass(frozen=True)
class Definition:
    """What `@kernel` was given."""

    function: Callable[..., None]
    independent: int
    whole: frozenset[str]


class Call:
    """`given` has each tensor by its path, and `structures` the form of each positional argument."""

    def __init__(
        self,
        definition: Definition,
        given: Mapping[str, Output | Tensor | None],
        structures: tuple[Structure, ...],
        options: Options,
    ):
        self.given = given
        self._inputs = {name: x.uop.cast(strong_dtype(x.dtype)) for name, x in given.items() if isinstance(x, Tensor)}
        self._outputs = {name: x for name, x in given.items() if isinstance(x, Output)}
        self._whole = {name for name in given if name.split(".")[0] in definition.whole}
        self.device = _common_device(self._inputs)
        self._axis = sharding.common_axis(
            definition.function.__name__, self._inputs, definition.independent, self._whole
        )
        self.sizes: dict[UOp, int] = {}  # each symbolic size, and its number
        self.bases: dict[str, UOp] = {}  # the buffer under each input
        self._storage: dict[str, Storage] = {}
        arguments = tuple(None if x is None else self._describe(name) for name, x in given.items())
        target = target_for(self.device)
        self.kernel = Specialisation(definition.function, arguments, options, target, len(self.sizes), structures)
        if not self.kernel.is_shipped:
            self.kernel = replace(self.kernel, revision=revisions.current(definition.function, options))

    def launch(self) -> dict[str, Tensor]:
        """The outputs, by path."""
        built, scratch_bytes = program.build(self.kernel, self.device)
        names = [argument.name for argument in self.kernel.tensors]
        sources = [self.bases[name] if name in self._inputs else self._allocate(name) for name in names]
        sources += [locate(size.cast(dtypes.int32).reshape(1), self.device)[0] for size in self.sizes]
        if scratch_bytes:
            sources.append(allocate((1, scratch_bytes), dtypes.uint8, self.device))
        results = UOp.custom_kernel(*sources, fxn=lambda *_: built)
        written = _realized_together([results[names.index(name)] for name in self._outputs])
        return {name: self._result(name, buffer) for name, buffer in zip(self._outputs, written, strict=True)}

    def _describe(self, name: str) -> Argument:
        axis = None if name in self._whole else self._axis
        if name in self._inputs:
            self.bases[name], view = sharding.locate_shard(name, self._inputs[name], self.device, axis)
            return Argument(name, view, lengths=self._lengths(self._inputs[name].shape))
        output, devices = self._outputs[name], len(to_tuple(self.device))
        shape = list(to_max_shape(output.shape))
        if self._axis is not None:
            if axis is None or axis >= len(shape):
                raise ValueError(f"the output {name} needs an axis {self._axis}, along which the inputs are sharded")
            shape[axis] = devices if shape[axis] == 1 else shape[axis]
            sharding.check_divisible(name, shape[axis], axis, self.device)
        self._storage[name] = Storage(tuple(shape), output.order, axis)
        view = self._storage[name].strided(output.dtype, devices)
        return Argument(name, view, written=True, initialised=output.zeroed, lengths=self._lengths(output.shape))

    def _lengths(self, shape: Sequence[sint]) -> tuple[int | None, ...]:
        return tuple(None if isinstance(size, int) else self.sizes.setdefault(size, len(self.sizes)) for size in shape)

    def _allocate(self, name: str) -> UOp:
        storage, output = self._storage[name], self._outputs[name]
        local = list(storage.buffer_shape)
        if storage.buffer_axis is not None:
            local[storage.buffer_axis] //= len(self.device)
        buffer = allocate(tuple(local), output.dtype, self.device)
        if output.zeroed:
            buffer = _zeroed(buffer, self.device)
        return buffer if storage.buffer_axis is None else buffer.unshard(storage.buffer_axis)

    def _result(self, name: str, buffer: UOp) -> Tensor:
        storage, shape = self._storage[name], list(self._outputs[name].shape)
        if storage.axis is None or shape[storage.axis] != 1:
            return storage.view(buffer, shape)
        shape[storage.axis] = storage.shape[storage.axis]  # a partial sum from each device
        return storage.view(buffer, shape).sum(storage.axis, keepdim=True)


def _common_device(tensors: Mapping[str, UOp]) -> Devices:
    placed = {name: u.device for name, u in tensors.items() if u.device is not None}
    if len(set(placed.values())) > 1:
        listed = ", ".join(f"{own_name(name)} is on {device}" for name, device in placed.items())
        raise ValueError(f"all tensors must be on one device, but {listed}")
    return next(iter(placed.values()), None) or Device.canonicalize(None)


def _realized_together(outputs: list[UOp]) -> list[UOp]:
    """tinygrad would run a kernel again for each output that is realized later. An empty call ties each to all."""
    if len(outputs) == 1:
        return outputs
    tie = UOp(Ops.LINEAR).call(*outputs)
    return [output.after(tie) for output in outputs]


def _zero_fill(ker: Block, memory: Global) -> None:
    for span in ker.work(blocks(memory.shape[0], 4096), persistent=False):
        memory[None, span] = ker.zeros(1, span.size, memory.dtype, wide=16 // memory.dtype.itemsize)


def _zeroed(buffer: UOp, device: Devices) -> UOp:
    """tinygrad's own fill reaches a fifth of a GPU's bandwidth."""
    memory = Argument("memory", Strided.dense(buffer.dtype, (buffer.max_numel(),)), written=True, initialised=False)
    built, _ = program.build(Specialisation(_zero_fill, (memory,), (), target_for(device)), device)
    return buffer.custom_kernel(fxn=lambda _: built)[0]
