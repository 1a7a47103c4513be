"""Hopper's loading warps. They run the kernel's loops too, and fill each slot as soon as every computing warp has released it."""
from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING

from tinygrad.uop.ops import AxisType

from ..language.flow import Counter, only_if
from ..language.global_memory import Global
from ..language.scalar import Scalar, assume, known, scalar, uop
from ..language.shared_memory import SharedTile
from ..trace import Role, emit
from . import ptx
from .carriers import Carrier
from .nvidia import LANES
from .tensor_maps import boxes

if TYPE_CHECKING:
    from ..language.streams import Stream
    from .hopper import Hopper

GROUP = 4 * LANES
_WAIT = ptx.mbarrier_wait("try_wait")

Copies = list[tuple[SharedTile, Global]]


class LoadingWarps(Carrier):
    """One thread drives the copy engine. Where that cannot take a tile, the whole warpgroup copies it."""

    def __init__(self, stream: Stream, backend: Hopper):
        super().__init__(stream)
        self._backend, stages = backend, stream._stages
        self.by_engine = bool(known(_engine_usable(stream._copies(self.step, scalar(0)))))
        self._full, self._free = backend.mbarriers(stages, 1 if self.by_engine else GROUP), backend.mbarriers(stages, backend.warps)
        self._released = Counter("released", stages)

    def arrive(self) -> None:
        back, stream = self._backend, self.stream
        stage, lap = stream._taken.value % stream._stages, stream._taken.value // stream._stages
        thread = assume(back.any_thread - back.computing_threads, 0, GROUP - 1)
        with back.trace.running_on(Role.LOADER):
            with only_if(thread == 0 if self.by_engine else scalar(True)):
                emit(_WAIT(self._free[stage], uop(1 - lap)))
                self._fill(stream._copies(self.step, stage), stage, thread)
            self.count_load()
        emit(_WAIT(self._full[stage], uop(lap)))

    def release(self) -> None:
        emit(ptx.SYNC_WARP(), ptx.MBARRIER_ARRIVE_IF(self._free[self._released.value], uop(self._backend.lane == 0)))
        self._released.advance()

    def _fill(self, copies: Copies, stage: Scalar, thread: Scalar) -> None:
        if self.by_engine:
            self._start_engine(copies, stage)
            return
        usable = _engine_usable(copies)
        if known(usable) != 0:
            with only_if(usable & (thread == 0)):
                self._start_engine(copies, stage)
        with only_if(~usable):
            for tile, source in copies:
                self._backend.copy_async(tile, source, thread, GROUP, AxisType.LOOP)
            emit(ptx.COPY_ASYNC_WAIT(), ptx.PROXY_FENCE())
        emit(ptx.MBARRIER_ARRIVE_IF(self._full[stage], uop(~usable | (thread != 0))))

    def _start_engine(self, copies: Copies, stage: Scalar) -> None:
        emit(ptx.MBARRIER_EXPECT(self._full[stage], uop(sum(math.prod(tile.shape) * tile.dtype.itemsize for tile, _ in copies))))
        for tile, source in copies:
            found = boxes(source, tile._arrangement)
            assert found is not None
            for row, col in found.corners(tile.shape):
                emit(ptx.tensor_load(len(found.axes))(tile._pointer(row, col), self._full[stage], self._backend.tensor_map(found.map),
                                                      *found.coordinates(row, col)))


def _engine_usable(copies: Copies) -> Scalar:
    found = [boxes(source, tile._arrangement) for tile, source in copies]
    return functools.reduce(operator.and_, (scalar(False) if each is None else each.usable for each in found))
