"""NVIDIA GPUs other than Hopper: the computing warps load their own streams, with cp.async."""
from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.uop.ops import AxisType

from .. import ir
from ..language.flow import Counter, loop, only_if
from ..language.layout import Axis, Digit, Layout
from ..language.registers import RegisterTile
from ..language.scalar import Scalar, minimum, uop, where
from ..trace import emit
from . import ptx
from .base import Target
from .carriers import Carrier
from .nvidia import LANES, STATIC_SHARED_BYTES, Nvidia

if TYPE_CHECKING:
    from ..language.global_memory import Global
    from ..language.streams import Stream

_WAIT = ptx.mbarrier_wait("test_wait")


class Ampere(Nvidia):
    def carrier(self, stream: Stream) -> Carrier:
        return CopyAhead(stream, self)

    def store_global(self, target: Global, tile: RegisterTile, add: bool) -> None:
        trades = add and self.tiles_fragments(tile._layout) and target._matrix[1].stride == 1
        super().store_global(target, self._by_whole_sectors(tile) if trades else tile, add)

    def _by_whole_sectors(self, tile: RegisterTile) -> RegisterTile:
        """An atomic adds one float a lane, so a fragment would touch each 32-byte sector twice. Lanes of adjacent rows trade a column."""
        (_, *rows), (_, *cols) = tile._layout.rows.digits, tile._layout.cols.digits
        traded = RegisterTile(tile._scope, Layout(Axis.of(Digit(2), Digit(4, 8), *rows), Axis.of(Digit(2, 4), *cols)), dtypes.float32)
        odd_row = self.lane // 4 % 2 == 1
        for r, c in tile._each(2):
            even, odd = tile._get(r, c), tile._get(r, c + 1)
            received = Scalar(self.shuffle(uop(where(odd_row, even, odd), dtypes.float32), 4))
            emit(ir.together([ir.store(traded._cell(r * 2 + i, c // 2), [uop(value, dtypes.float32)])
                              for i, value in enumerate((where(odd_row, received, even), where(odd_row, odd, received)))]))
        return traded


class CopyAhead(Carrier):
    """A slot is refilled as soon as it is released. An mbarrier for each slot lets several streams be waited for in any order."""

    def __init__(self, stream: Stream, backend: Ampere):
        super().__init__(stream)
        self._backend, self._full = backend, backend.mbarriers(stream._stages, backend.computing_threads)
        self._filled = Counter("filled", stream._stages)
        if backend.plan.frugal:  # the slots may have held something else
            backend.barrier(backend.block)
        for _ in loop(minimum(stream._count, stream._stages), AxisType.LOOP):
            self._fill()

    def arrive(self) -> None:
        position, stages = self.stream._taken.value, self.stream._stages
        emit(_WAIT(self._full[position % stages], uop(position // stages)))

    def release(self) -> None:
        self._backend.barrier(self._backend.block)
        with only_if(self.loaded < self.stream._count):
            self._fill()

    def _fill(self) -> None:
        back, stage = self._backend, self._filled.value
        waited: list[bool] = [not back.copy_async(tile, source, back.thread, back.computing_threads, AxisType.UPCAST)
                              for tile, source in self.stream._copies(self.step, stage)]
        self._signal(stage, ordinary_stores=any(waited))
        self._filled.advance()
        self.count_load()

    def _signal(self, stage: Scalar, ordinary_stores: bool) -> None:
        emit(ptx.copy_async_arrive(counts=not ordinary_stores)(self._full[stage]))
        if ordinary_stores:
            emit(ptx.MBARRIER_ARRIVE(self._full[stage]))


# What a block may have when the launch opts in.
_SHARED_KILOBYTES = {"sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_89": 99, "sm_100": 227, "sm_103": 227, "sm_120": 99, "sm_121": 99}
TARGETS = [Target(name, shared_bytes=size * 1024, multiprocessors=108, lanes=LANES, registers=255, _backend=Ampere, _arch=name)
           for name, size in _SHARED_KILOBYTES.items()]


def under_nv_runtime(target: Target) -> Target:
    """tinygrad's NV device gives a kernel only its static shared memory, and at most 100 KB."""
    if int(target._arch.removeprefix("sm_")) >= 100:
        return replace(target, name=f"{target.name}-nv", shared_bytes=min(target.shared_bytes, 99 * 1024), _arch=f"{target._arch}a")
    return replace(target, name=f"{target.name}-nv", shared_bytes=STATIC_SHARED_BYTES)
