"""A traced body runs once in Python, so `x = f(x)` in it carries nothing to the next iteration, and happens even if a branch is not taken."""
from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ..errors import KernelError, author_frame
from ..trace import backend
from .registers import RegisterTile

_ADVICE = "Keep it in a tile made before, and use {name}.assign() or +=; or compute it from the loop's index, or with tinytk.where()"


@functools.cache
def _accesses(code: CodeType) -> list[tuple[int, str, bool]]:
    """Each use of a local variable in order: where, its name, and whether it is read."""
    found = []
    for instruction in dis.get_instructions(code):
        verbs = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
        if verbs and any(word in instruction.opname for word in ("FAST", "DEREF", "CLOSURE")) and "CLEAR" not in instruction.opname:
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            found += [(instruction.offset, name, verb == "LOAD") for name, verb in zip(names, verbs, strict=False)]
    return found


def _is_read_next(frame: FrameType, name: str, after: int) -> bool:
    return next((is_read for offset, used, is_read in _accesses(frame.f_code) if offset > after and used == name), False)


def _rebound(before: dict[str, Any], frame: FrameType) -> list[str]:
    now = frame.f_locals
    return [name for name, old in before.items()
            if (new := now.get(name, old)) is not old and not (isinstance(old, int | float) and type(new) is type(old) and new == old)]


@contextlib.contextmanager
def checked_loop() -> Iterator[None]:
    frame, trace = author_frame(), backend().trace
    before, entry, start = dict(frame.f_locals), frame.f_lasti, trace.tick()
    lists = {name: list(x) for name, x in before.items() if isinstance(x, list)}
    yield
    carried = [name for name in _rebound(before, frame) if _is_read_next(frame, name, entry)]
    carried += [f"{name}[{i}]" for name, items in lists.items() for i, (old, new) in enumerate(zip(items, before[name], strict=False))
                if new is not old and isinstance(old, RegisterTile) and trace.last_use[old._buffer] > start]
    if carried:
        raise KernelError(f"this loop reads {carried[0]} and rebinds it, which the next iteration would not see. {_ADVICE.format(name=carried[0])}")


@contextlib.contextmanager
def checked_branch() -> Iterator[None]:
    frame = author_frame()
    before = dict(frame.f_locals)
    yield
    if leaked := [name for name in _rebound(before, frame) if _is_read_next(frame, name, frame.f_lasti)]:
        raise KernelError(f"this branch rebinds {leaked[0]}, which would change whether or not it is taken. {_ADVICE.format(name=leaked[0])}")
