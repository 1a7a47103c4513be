"""NVIDIA GPUs other than Hopper: the computing warps load their own streams, with cp.async.

A slot is refilled as soon as it is released. An mbarrier for each lets several streams be waited for in any order.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import AxisType, Ops

from ...ir import uops
from ...ir.arithmetic import minimum, where
from ...ir.layout import Axis, Digit, Layout
from ...ir.record import Record
from ...ir.scalar import Scalar, uop
from ...ir.statements import Open, Product, Release, Statement, Store, Take, walk
from ...ir.target import Target
from ...ir.tensors import GlobalWindow
from ...ir.tiles import Queue
from ...lowering import fragments, streams, transfer
from ...lowering.emitter import Held
from ...lowering.rules import COMMON
from ...passes.hardware import Hardware
from ...passes.rewriter import Rewriter
from ...passes.shared_memory import Plan
from ..family import Family
from . import copies, ptx
from .lowering import FRAGMENT_LAYOUT, LANES, NvidiaEmitter, holds_whole_fragments, reserve_mbarriers
from .nvrtc import NVRTC
from .render import STATIC_SHARED_BYTES, CUDARenderer

RESIZED = "-large"  # ends the name of a target whose cubins have their shared section resized


class AmpereEmitter(NvidiaEmitter):
    def barrier(self, warps: int) -> None:
        if not (self._body and self._body[-1].uop.op is Ops.BARRIER):
            self.add(ptx.SYNC_WARP() if warps == 1 else UOp(Ops.BARRIER))

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        self.add(*(ptx.atomic_add(1)(uops.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def finish(self) -> None:
        if any(isinstance(statement, Open) for statement in walk(self.record.body)):
            with self.at_start():
                self.add(UOp(Ops.BARRIER))  # after which the mbarriers may be used


class _Mbarriers(Rewriter):
    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Open):
            self.add(reserve_mbarriers(statement.queue, statement.queue.stages))
        super().visit(statement)


def _reserve(record: Record, plan: Plan) -> Record:
    return copies.with_waits(replace(record, body=_Mbarriers().rewrite(record.body)))


def _open(code: AmpereEmitter, statement: Open) -> None:
    queue = statement.queue
    streams.open_queue(code, statement)
    code.initialise_mbarriers(queue, code.computing_threads)
    for _ in code.loop(minimum(queue.count, queue.stages)):
        _fill(code, queue)


def _take(code: AmpereEmitter, take: Take) -> None:
    position, stages = streams.taken(code, take.queue).value, take.queue.stages
    code.add(ptx.MBARRIER_TEST_WAIT(code.mbarrier(take.queue, position % stages), uop(position // stages)))
    streams.hand_over(code, take)


def _release(code: AmpereEmitter, release: Release) -> None:
    code.barrier(code.record.warps)
    with code.only_if(release.queue.loaded < release.queue.count):
        _fill(code, release.queue)


def _fill(code: AmpereEmitter, queue: Queue) -> None:
    filled = code.counter("filled", queue, queue.stages)
    in_background = [
        code.copy_async(target, source, code.thread, code.computing_threads, AxisType.UPCAST)
        for target, source in streams.copies(code, queue, filled.value)
    ]
    full = code.mbarrier(queue, filled.value)
    code.add(ptx.copy_async_arrive(counts=all(in_background))(full))
    if not all(in_background):
        code.add(ptx.MBARRIER_ARRIVE(full))
    filled.advance()
    streams.count_load(code, queue)


def _store(code: AmpereEmitter, store: Store) -> None:
    tile, target = code.tiles[store.tile], code.memory(store.target)
    is_sum = store.atomic == "add" and tile.dtype == target.stored == dtypes.float32
    if is_sum and holds_whole_fragments(tile.layout) and isinstance(target, GlobalWindow):
        tile = _by_whole_sectors(code, tile) if target.matrix[1].is_adjacent else tile
    transfer.store(code, target, tile, store.atomic)


def _by_whole_sectors(code: AmpereEmitter, tile: Held) -> Held:
    """An atomic adds one float a lane, so would touch each 32-byte sector twice. Adjacent rows trade a column."""
    (_, *rows), (_, *cols) = tile.layout.rows.digits, tile.layout.cols.digits
    layout = Layout(Axis.of(Digit(2), Digit(4, 8), *rows), Axis.of(Digit(2, 4), *cols))
    traded = code.new_tile(layout, dtypes.float32, tile.warps)
    is_odd_row = code.lane // 4 % 2 == 1
    for r, c in tile.each(2):
        even, odd = tile.get(r, c), tile.get(r, c + 1)
        received = Scalar(code.shuffle(uop(where(is_odd_row, even, odd), dtypes.float32), 4))
        upper = traded.storing(r * 2, c // 2, where(is_odd_row, received, even))
        lower = traded.storing(r * 2 + 1, c // 2, where(is_odd_row, odd, received))
        code.add(uops.together([upper, lower]))
    return traded


def under_nv_runtime(target: Target, *, resized: bool = False) -> Target:
    """tinygrad's NV device gives a kernel its cubin's shared section and 1 KB, and at most 100 KB in all."""
    name = f"{target.name}-nv"
    if int(target.arch.removeprefix("sm_")) >= 100:  # there the section has a reserved 1 KB too
        return replace(target, name=name, shared_bytes=min(target.shared_bytes, 98 * 1024), arch=f"{target.arch}a")
    if resized:
        return replace(target, name=name + RESIZED, shared_bytes=min(target.shared_bytes, 99 * 1024))
    return replace(target, name=name, shared_bytes=STATIC_SHARED_BYTES)


def nearest(arch: str) -> Target | None:
    """For a card that is not listed: the path of the last one before it, with the least shared memory that any has."""
    found = re.fullmatch(r"sm_(\d+)", arch)
    earlier = [number for number in _SHARED_KILOBYTES if found and number < int(found[1])]
    least = min(_SHARED_KILOBYTES.values()) * 1024
    return replace(_target(max(earlier)), arch=arch, shared_bytes=least) if earlier else None


# What a block may have when the launch opts in.
_SHARED_KILOBYTES = {80: 163, 86: 99, 87: 163, 89: 99, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


def _target(number: int) -> Target:
    name, operands = f"sm_{number}", (dtypes.float32, dtypes.int8, *(uops.FP8 if number >= 89 else ()))
    target = Target(name, _SHARED_KILOBYTES[number] * 1024, 108, LANES, registers=255, arch=name)
    return replace(target, loads_ahead=True, atomic_axis=0, native_operands=operands)


_TARGETS = tuple(map(_target, _SHARED_KILOBYTES))
_RESIZED = (under_nv_runtime(_target(number), resized=True) for number in _SHARED_KILOBYTES if number < 100)

FAMILY = Family(
    targets=(*_TARGETS, *map(under_nv_runtime, _TARGETS), *_RESIZED),
    hardware=Hardware(FRAGMENT_LAYOUT),
    emitter=AmpereEmitter,
    rules={
        **COMMON,
        Product: fragments.multiply,
        **copies.RULES,
        Store: _store,
        Open: _open,
        Take: _take,
        Release: _release,
    },
    renderer=CUDARenderer,
    compiler=NVRTC(),
    reserve=_reserve,
)
