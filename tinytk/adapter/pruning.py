"""Keeps TinyJit(prune=True) from running only once what our launches make stale at every call.

tinygrad drops each kernel that touches nothing derived from the arguments. That would include the fill of a buffer to
which a launch adds, and the copy of a weight that a launch updates.
"""

from __future__ import annotations

from tinygrad import UOp
from tinygrad.engine import jit
from tinygrad.schedule.memory import _collect_bufs

from .launches import Launch

_tinygrads = jit.prune_linear


def _written_by_launches(linear: UOp) -> set[UOp]:
    calls = (call for call in linear.src if isinstance(call.src[0].arg, Launch))
    return {buffer for call in calls for slot in call.src[0].arg.outs for buffer in _collect_bufs(call.src[1 + slot])}


def _prune(linear: UOp, needed: set[UOp]) -> tuple[UOp, UOp]:
    kept, once = _tinygrads(linear, set(needed))
    written = _written_by_launches(kept)
    return (kept, once) if written <= needed else _prune(linear, needed | written)


jit.prune_linear = _prune
