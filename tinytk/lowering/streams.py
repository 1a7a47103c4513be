"""What all ways of loading a stream have in common, and the simplest way: copying each step when it is taken."""

from __future__ import annotations

from ..ir.scalar import Scalar, known
from ..ir.shared import SharedView
from ..ir.statements import Open, Take
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Queue
from . import transfer
from .builder import Counter
from .emitter import Emitter

Copies = list[tuple[SharedView, GlobalWindow]]


def taken(code: Emitter, queue: Queue) -> Counter:
    """It counts to twice the stages, so that it also tells one lap around the slots from the next."""
    return code.counter("taken", queue, 2 * queue.stages)


def copies(code: Emitter, queue: Queue, stage: Scalar) -> Copies:
    """Where each source of the next step goes, both turned the way they are stored."""
    found = []
    for slot, parts in zip(queue.slots, queue.sources, strict=True):
        whole = code.record.view(slot.whole(stage))
        for number, source in enumerate(parts):
            view = whole.part(number * source.shape[0], 0, source.shape)
            found.append((view.T, source.T) if view.transposed else (view, source))
    return found


def open_queue(code: Emitter, statement: Open) -> None:
    code.define(statement.queue.loaded, 0)


def count_load(code: Emitter, queue: Queue) -> None:
    code.assign(queue.loaded, queue.loaded + 1)


def hand_over(code: Emitter, take: Take) -> None:
    """Once the step has arrived."""
    position = taken(code, take.queue)
    if known(take.stage) is None:
        code.define(take.stage, position.value % take.queue.stages)
    position.advance()


def copy_when_taken(code: Emitter, take: Take) -> None:
    queue = take.queue
    code.barrier(code.record.warps)  # which is why releasing needs none
    for target, source in copies(code, queue, taken(code, queue).value % queue.stages):
        transfer.copy(code, target, source, code.thread, code.computing_threads)
    count_load(code, queue)
    code.barrier(code.record.warps)
    hand_over(code, take)
