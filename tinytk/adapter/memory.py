"""Lowers the peak memory of a schedule that has our launches, before tinygrad packs its temporary buffers."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from tinygrad import UOp, schedule
from tinygrad.engine import jit
from tinygrad.helpers import NO_MEMORY_PLANNER
from tinygrad.uop.ops import Ops

from .launches import Launch

_tinygrads = schedule.memory_plan_rewrite


class _Use(NamedTuple):
    call: UOp
    buffers: list[UOp]
    overwritten: list[UOp]  # those whose earlier contents it discards


def _planned(linear: UOp, held: set[UOp] | None = None) -> UOp:
    if not NO_MEMORY_PLANNER and any(isinstance(call.src[0].arg, Launch) for call in linear.src):
        uses = _with_fills_delayed([_use(call) for call in linear.src])
        linear = linear.replace(src=tuple(use.call for use in uses)).substitute(_loans(uses, held or set()), walk=True)
    return _tinygrads(linear, held)


def _use(call: UOp) -> _Use:
    buffers = [u for argument in call.src[1:] for u in argument.toposort() if u.op is Ops.BUFFER]
    info = call.src[0].arg
    outputs = [call.src[1 + slot] for slot in info.outs if slot not in info.ins] if isinstance(info, Launch) else []
    return _Use(call, list(dict.fromkeys(buffers)), [u for u in outputs if buffers.count(u) == 1])


def _with_fills_delayed(uses: list[_Use]) -> list[_Use]:
    """tinygrad runs first whatever waits for nothing, so every layer's zeroed buffer would be there from the start."""
    ordered: list[_Use] = []
    waiting: dict[UOp, _Use] = {}
    for use in uses:
        ordered += [waiting.pop(buffer) for buffer in use.buffers if buffer in waiting]
        if len(use.call.src) == 2 and use.overwritten:
            waiting[use.overwritten[0]] = use
        else:
            ordered.append(use)
    return [*ordered, *waiting.values()]


def _loans(uses: list[_Use], held: set[UOp]) -> dict[UOp, UOp]:
    """Temporaries, each with a result whose memory is idle while it lives, as a gradient's is for an activation."""
    first: dict[UOp, int] = {}
    last: dict[UOp, int] = {}
    for index, use in enumerate(uses):
        for buffer in use.buffers:
            first.setdefault(buffer, index)
            last[buffer] = index
    loans: dict[UOp, UOp] = {}
    finished: dict[Hashable, list[UOp]] = collections.defaultdict(list)
    for index, use in enumerate(uses):
        for result in use.overwritten:
            if result in held and first[result] == index and (temporaries := finished[_kind(result)]):
                longest = max(temporaries, key=lambda u: last[u] - first[u])
                temporaries.remove(longest)
                loans[longest] = result
        for buffer in use.buffers:
            if buffer not in held and last[buffer] == index:
                finished[_kind(buffer)].append(buffer)
    return loans


def _kind(buffer: UOp) -> Hashable:
    return buffer.device, buffer.dtype, buffer.max_numel()


schedule.memory_plan_rewrite = jit.memory_plan_rewrite = _planned  # type: ignore[assignment]
