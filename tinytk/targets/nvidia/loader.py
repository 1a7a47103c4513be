"""Hopper's loading warps. They run the kernel's loops too, and fill each slot once every other warp has released it.

One warp drives the copy engine. Where that cannot take a tile, the whole warpgroup copies it.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from tinygrad.uop.ops import AxisType

from ...errors import KernelError
from ...ir.planned import Computing, Fill, Loading, Meet
from ...ir.record import Record
from ...ir.scalar import Scalar, assume, known, scalar, uop
from ...ir.shared import Arrangement
from ...ir.statements import Open, Release, Take, walk
from ...ir.tiles import Queue
from ...ir.variables import MOST_THREADS, member_index
from ...lowering import streams
from ...lowering.emitter import ANY_THREAD
from . import ptx
from .hopper_emitter import GROUP, MEETING_BARRIER, HopperEmitter
from .tensor_maps import Boxes, boxes

_MULTIPROCESSOR_REGISTERS = 2**16


def engine_boxes(record: Record, queue: Queue) -> list[Boxes]:
    """For each window, or none unless the copy engine can take them all."""
    return _boxes(queue, tuple(record.arrangements[slot] for slot in queue.slots))


@functools.lru_cache(maxsize=64)
def _boxes(queue: Queue, arrangements: tuple[Arrangement, ...]) -> list[Boxes]:
    found = []
    for parts, whole in zip(queue.sources, arrangements, strict=True):
        if (arrangement := _of_one_part(whole, len(parts))) is None:
            return []
        for source in parts:
            if (each := boxes(source.T if arrangement.transposed else source, arrangement)) is None:
                return []
            found.append(each)
    return found


def _of_one_part(whole: Arrangement, parts: int) -> Arrangement | None:
    """None if the engine cannot fill a part alone. A box must start where the swizzle does, every 8 rows."""
    if parts == 1:
        return whole
    rows = whole.rows // parts
    return replace(whole, rows=rows) if whole.swizzle and not whole.transposed and rows % 8 == 0 else None


# ---- the two roles ----


def loading(code: HopperEmitter, role: Loading) -> None:
    warps = code.record.warps
    if code.threads > MOST_THREADS:
        raise KernelError(f"{warps} warps leave no room for the 4 that load a stream", role.where)
    with code.only_if(code.any_warp >= warps):
        if shares := _register_shares(code):
            code.add(ptx.set_registers("dec", shares[0])())
        with code.only_if(code.any_warp == warps if _only_by_engine(code.record) else scalar(True)):
            code.lower(role.body)
        code.add(ptx.EXIT())


def computing(code: HopperEmitter, role: Computing) -> None:
    with code.only_if(code.any_warp < code.record.warps):
        if shares := _register_shares(code):
            code.add(ptx.set_registers("inc", shares[1])())
        code.lower(role.body)


def meet(code: HopperEmitter, statement: Meet) -> None:
    loading_threads = code.target.lanes if _only_by_engine(code.record) else GROUP
    code.add(ptx.SYNC_WARP(), ptx.BARRIER_SYNC(uop(MEETING_BARRIER), uop(code.computing_threads + loading_threads)))


def _register_shares(code: HopperEmitter) -> tuple[int, int] | None:
    """Of a loading thread and of a computing one, if the first have any to give."""
    at_launch = _MULTIPROCESSOR_REGISTERS // (code.threads * code.record.occupancy) // 8 * 8
    loader = 24 if _only_by_engine(code.record) else 40
    others = min((at_launch * code.threads - loader * GROUP) // code.computing_threads // 8 * 8, 240)
    return None if code.record.warps % 4 or others <= at_launch else (loader, others)


def _only_by_engine(record: Record) -> bool:
    queues = (statement.queue for statement in walk(record.body) if isinstance(statement, Open))
    return all(known(_usable(engine_boxes(record, queue))) for queue in queues)


def _usable(found: list[Boxes]) -> Scalar:
    """Whether the engine can load the next step."""
    return functools.reduce(operator.and_, (each.usable for each in found), scalar(bool(found)))


def _multicast(record: Record, queue: Queue) -> tuple[bool, ...]:
    """For each window, whether one load serves the cluster; or nothing, if none does. Only the engine can do that."""
    return record.multicast.get(queue, ()) if known(_usable(engine_boxes(record, queue))) else ()


# ---- what the loading warps do ----


def open_queue(code: HopperEmitter, statement: Open) -> None:
    queue = statement.queue
    streams.open_queue(code, statement)
    code.initialise_mbarriers((queue, "full"), 1 if known(_usable(engine_boxes(code.record, queue))) else GROUP)
    releasing_blocks = code.record.cluster if _multicast(code.record, queue) else 1
    code.initialise_mbarriers((queue, "free"), releasing_blocks * code.record.warps)


def fill(code: HopperEmitter, statement: Fill) -> None:
    queue = statement.queue
    position, found = streams.taken(code, queue), engine_boxes(code.record, queue)
    stage, lap = position.value % queue.stages, position.value // queue.stages
    thread = assume(ANY_THREAD - code.computing_threads, 0, GROUP - 1)
    wait = ptx.MBARRIER_TRY_WAIT(code.mbarrier((queue, "free"), stage), uop(1 - lap))
    if known(_usable(found)):
        with code.only_if(scalar(True) if _only_by_engine(code.record) else code.any_warp == code.record.warps):
            code.add(wait)
            _start_engine(code, queue, stage, found)
    else:
        code.add(wait)
        _fill_either_way(code, queue, stage, found, thread)
    streams.count_load(code, queue)
    position.advance()


def _fill_either_way(code: HopperEmitter, queue: Queue, stage: Scalar, found: list[Boxes], thread: Scalar) -> None:
    """Starting a box takes a warp a while, so the warps share those of a tile that has many parts, such as pages."""
    usable = code.let(_usable(found), "usable")
    warps = GROUP // code.target.lanes if len(found) > len(queue.slots) else 1
    starters = min(warps, len(found))
    for warp in range(starters):
        with code.only_if(usable & (code.any_warp == code.record.warps + warp)):
            _start_engine(code, queue, stage, found, slice(warp, None, warps))
    with code.only_if(~usable):
        for target, source in streams.copies(code, queue, stage):
            code.copy_async(target, source, thread, GROUP, AxisType.LOOP)
        code.add(ptx.COPY_ASYNC_WAIT(), ptx.PROXY_FENCE())
    is_starter = (thread % code.target.lanes == 0) & (thread < starters * code.target.lanes)
    code.add(ptx.MBARRIER_ARRIVE_IF(code.mbarrier((queue, "full"), stage), uop(~usable | ~is_starter)))


def _start_engine(
    code: HopperEmitter, queue: Queue, stage: Scalar, found: list[Boxes], share: slice = slice(None)
) -> None:
    full = code.mbarrier((queue, "full"), stage)
    copies = list(zip(streams.copies(code, queue, stage), found, strict=True))[share]
    code.add(ptx.MBARRIER_EXPECT(full, uop(sum(math.prod(x.shape) * x.dtype.itemsize for (x, _), _ in copies))))
    blocks, multicast = code.record.cluster, (_multicast(code.record, queue) or [False] * len(found))[share]
    is_own_turn = queue.loaded % blocks == member_index(blocks)  # the blocks take turns to load for all
    for ((target, _), each), is_common in zip(copies, multicast, strict=True):
        rank, tensor_map = len(each.axes), code.tensor_map(each.map)
        load = ptx.tensor_multicast(rank, blocks) if is_common else ptx.tensor_load(rank, code.target.overlaps_products)
        with code.only_if(is_own_turn if is_common else scalar(True)):
            for row, col in each.corners(target.shape):
                code.add(load(code.pointer(target, row, col), full, tensor_map, *each.coordinates(row, col)))


# ---- what the computing warps do ----


def take(code: HopperEmitter, statement: Take) -> None:
    queue = statement.queue
    position = streams.taken(code, queue).value
    full = code.mbarrier((queue, "full"), position % queue.stages)
    code.add(ptx.MBARRIER_TRY_WAIT(full, uop(position // queue.stages)))
    streams.hand_over(code, statement)


def release(code: HopperEmitter, statement: Release) -> None:
    released = code.counter("released", statement.queue, statement.queue.stages)
    free = code.mbarrier((statement.queue, "free"), released.value)
    if _multicast(code.record, statement.queue):
        code.arrive_in_every_block(free)
    else:
        code.add(ptx.SYNC_WARP(), ptx.MBARRIER_ARRIVE_IF(free, uop(code.lane == 0)))
    released.advance()
