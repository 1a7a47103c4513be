"""How a stream's tiles get into shared memory."""
from __future__ import annotations

from typing import TYPE_CHECKING

from tinygrad import dtypes

from .. import ir
from ..language.scalar import Scalar, assume, bounds, uop
from ..language.transfer import copy
from ..trace import backend, emit

if TYPE_CHECKING:
    from ..language.streams import Stream


class Carrier:
    def __init__(self, stream: Stream):
        self.stream = stream
        self._loaded = ir.pointer(backend().trace.registers("loaded", 1, dtypes.int32), uop(0))
        emit(ir.store(self._loaded, [uop(0)]))

    @property
    def loaded(self) -> Scalar:
        """How many of this run of the stream's steps have begun to load."""
        return Scalar(ir.load(self._loaded, dtypes.int32)[0], 0, bounds(self.stream._count)[1])

    @property
    def step(self) -> Scalar:
        """The step to load next, while there is one."""
        return assume(self.loaded, 0, max(bounds(self.stream._count)[1] - 1, 0))

    def count_load(self) -> None:
        emit(ir.store(self._loaded, [uop(self.loaded + 1)]))

    def arrive(self) -> None:
        """After this, the next tile is in the slot at the stream's position."""
        raise NotImplementedError

    def release(self) -> None:
        raise NotImplementedError


class CopyWhenTaken(Carrier):
    def arrive(self) -> None:
        back, stream = backend(), self.stream
        back.barrier(back.block)
        for tile, source in stream._copies(self.step, stream._taken.value % stream._stages):
            copy(tile, source, back.thread, back.computing_threads)
        self.count_load()
        back.barrier(back.block)

    def release(self) -> None:
        """The barrier before the next copy is enough."""
