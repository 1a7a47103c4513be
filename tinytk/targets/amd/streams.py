"""AMD's streams. Taking a step puts it into LDS and starts the next step's loads, which then have a whole step to land.

The computing warps hold those loads in registers, so this works with one stage too. Two save a barrier.
"""

from __future__ import annotations

from ...ir.arithmetic import minimum
from ...ir.scalar import Scalar, bounds, scalar
from ...ir.statements import Loop, Open, Take, walk
from ...ir.tiles import Queue
from ...lowering import streams, transfer
from ...lowering.emitter import Rules
from ...passes.lifetimes import peak_registers
from . import instructions, loads
from .loads import Loader
from .lowering import AMDEmitter

_MOST_REGISTERS = 48  # that one stream may keep for its loads
_REGISTERS_PER_WINDOW = 4  # for its addresses
_STEPS_AT_ONCE = 4  # of a copy that does not run ahead


def _open(code: AMDEmitter, statement: Open) -> None:
    queue = statement.queue
    streams.open_queue(code, statement)
    loader = code.loaders[queue] = _loader_for(code, queue)
    if loader.in_registers or loader.direct:
        with code.only_if(queue.count > 0):
            _start(code, queue, scalar(True))


def _take(code: AMDEmitter, take: Take) -> None:
    queue = take.queue
    loader = code.loaders[queue]
    if loader.needs_two_barriers:
        code.barrier(code.record.warps)  # which is why releasing needs none
    for number, (target, source) in enumerate(_next_copies(code, queue)):
        if number in loader.in_registers:
            loader.in_registers[number].store(target, source, scalar(0))
        elif number in loader.direct:
            continue
        elif loads.suits_registers(target, source):
            passing = loads.ThroughRegisters(code, source, _STEPS_AT_ONCE)
            for batch in code.loop(passing.batches):
                passing.load(source, scalar(True), batch)
                passing.store(target, source, batch)
        else:
            transfer.copy(code, target, source, code.thread, code.computing_threads)
    if loader.direct:
        code.add(instructions.WAIT_FOR_LDS_LOADS())
    code.barrier(code.record.warps)
    streams.hand_over(code, take)
    # The step stays in range after the last, since its windows may read a table with it.
    has_next = code.let(queue.loaded + 1 < queue.count, "has_next")
    code.assign(queue.loaded, minimum(queue.loaded + 1, queue.count - 1))
    if loader.in_registers or loader.direct:
        _start(code, queue, has_next)
        code.add(instructions.SCHEDULING_FENCE())


def _start(code: AMDEmitter, queue: Queue, wanted: Scalar) -> None:
    loader, copies = code.loaders[queue], _next_copies(code, queue)
    for number, passing in loader.in_registers.items():
        passing.load(copies[number][1], wanted, scalar(0))
    with code.only_if(wanted):
        for number in loader.direct:
            loads.load_directly(code, *copies[number])


def _next_copies(code: AMDEmitter, queue: Queue) -> streams.Copies:
    return streams.copies(code, queue, streams.taken(code, queue).value % queue.stages)


def _loader_for(code: AMDEmitter, queue: Queue) -> Loader:
    loops = (each for each in walk(code.record.body) if isinstance(each, Loop) and each.is_pipeline)
    in_pipeline = any(isinstance(take, Take) and take.queue is queue for loop in loops for take in loop.body[:1])
    # One step's barrier then shows that every warp has left the slot that is filled next.
    has_spare_slot = in_pipeline and queue.stages > 1
    loader = Loader({}, set(), needs_two_barriers=not has_spare_slot)
    copies = _next_copies(code, queue) if bounds(queue.count)[1] > 1 else []
    spare_registers = _spare_registers(code, queue, len(copies))
    for number, (target, source) in enumerate(copies):
        if code.loads_directly and has_spare_slot and loads.suits_direct_loads(target, source):
            loader.direct.add(number)
        elif loads.suits_registers(target, source):
            patches = loads.patches_of(code, source)
            if (needed := patches.steps * patches.rows * patches.words) <= spare_registers:
                spare_registers -= needed
                loader.in_registers[number] = loads.ThroughRegisters(code, source)
    return loader


def _spare_registers(code: AMDEmitter, queue: Queue, windows: int) -> int:
    """An estimate. Loading ahead is not worth a spill."""
    left = code.target.registers - code.working_registers - peak_registers(code.record, during=queue.slots[0])
    return min(left, _MOST_REGISTERS) - _REGISTERS_PER_WINDOW * max(windows - 2, 0)


RULES: Rules = {Open: _open, Take: _take}
