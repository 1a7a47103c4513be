"""Lowers the peak memory of a schedule that has our launches, before tinygrad packs its temporary buffers."""

from __future__ import annotations

import collections
from collections.abc import Hashable

from tinygrad import UOp, schedule
from tinygrad.engine import jit
from tinygrad.helpers import NO_MEMORY_PLANNER
from tinygrad.uop.ops import Ops

from .launches import Launch

_tinygrads = schedule.memory_plan_rewrite


def _planned(linear: UOp, held: set[UOp] | None = None) -> UOp:
    if not NO_MEMORY_PLANNER and any(isinstance(call.src[0].arg, Launch) for call in linear.src):
        linear = _with_results_lent(_with_fills_delayed(linear), held or set())
    return _tinygrads(linear, held)


def _buffers(call: UOp) -> list[UOp]:
    return [u for argument in call.src[1:] for u in argument.toposort() if u.op is Ops.BUFFER]


def _overwritten(call: UOp) -> list[UOp]:
    """The buffers whose earlier contents a launch discards."""
    if not isinstance(info := call.src[0].arg, Launch):
        return []
    arguments = (call.src[1 + slot] for slot in info.outs if slot not in info.ins)
    return [u for u in arguments if u.op is Ops.BUFFER and _buffers(call).count(u) == 1]


def _with_fills_delayed(linear: UOp) -> UOp:
    """tinygrad runs first whatever waits for nothing, so every layer's zeroed buffer would be there from the start."""
    calls: list[UOp] = []
    waiting: dict[UOp, UOp] = {}
    for call in linear.src:
        calls += [waiting.pop(buffer) for buffer in _buffers(call) if buffer in waiting]
        if len(call.src) == 2 and _overwritten(call):
            waiting[call.src[1]] = call
        else:
            calls.append(call)
    return linear.replace(src=(*calls, *waiting.values()))


def _with_results_lent(linear: UOp, held: set[UOp]) -> UOp:
    """A result's memory is idle until it is written. Meanwhile a gradient's can hold an activation."""
    first: dict[UOp, int] = {}
    last: dict[UOp, int] = {}
    for index, call in enumerate(linear.src):
        for buffer in _buffers(call):
            first.setdefault(buffer, index)
            last[buffer] = index
    lent: dict[UOp, UOp] = {}
    finished: dict[Hashable, list[UOp]] = collections.defaultdict(list)
    for index, call in enumerate(linear.src):
        for result in _overwritten(call):
            if result in held and first[result] == index and (temporaries := finished[_kind(result)]):
                longest = max(temporaries, key=lambda u: last[u] - first[u])
                temporaries.remove(longest)
                lent[longest] = result
        for buffer in dict.fromkeys(_buffers(call)):
            if buffer not in held and last[buffer] == index:
                finished[_kind(buffer)].append(buffer)
    return linear.substitute(lent, walk=True)


def _kind(buffer: UOp) -> Hashable:
    return buffer.device, buffer.dtype, buffer.max_numel()


schedule.memory_plan_rewrite = jit.memory_plan_rewrite = _planned  # type: ignore[assignment]
