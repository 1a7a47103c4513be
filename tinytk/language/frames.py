"""The Python frames of a kernel, as they were when a traced loop or branch began."""

from __future__ import annotations

import gc
import inspect
import itertools
import types
from collections.abc import Iterator
from types import FrameType

from ..errors import KernelError, Location, is_authors, this_frame
from .bytecode import Bytecode, bytecode_of
from .snapshots import ABSENT, Change, Namespace, Snapshot, alike

# These do the same for every item. A generator is watched through its frame.
_PASS_ITEMS_ON = (types.GeneratorType, map, filter, itertools.starmap, itertools.chain, type(iter(())))


class Frames:
    """From the caller's frame out to `outermost`."""

    def __init__(self, outermost: FrameType):
        self._outermost = outermost
        self._entered = {frame: _position(frame) for frame in _stack(outermost) if _is_authors(frame)}
        self._variables = {frame: dict(frame.f_locals) for frame in self._entered}
        roots = [root for variables in self._variables.values() for root in variables.items()]
        self._snapshot = Snapshot(roots + list(map(_globals, self._entered)))

    def changes(self) -> list[Change]:
        """To whatever the kernel may still read. A variable's change has its frame as the owner."""
        found: list[Change] = []
        live: list[tuple[str, object]] = []
        for frame in filter(self._entered.__contains__, _stack(self._outermost)):
            before, now = self._variables[frame], frame.f_locals
            names = _bytecode(frame).live_after(_position(frame))
            for name, new in now.items():
                # An iterator may also be in use by a `for` around here, which no variable shows.
                if name in names or hasattr(type(new), "__next__"):
                    live.append((name, new))
                    if not alike(old := before.get(name, ABSENT), new):
                        found.append(Change(name, frame, old, new))
            live.append(_globals(frame))
        if elsewhere := list(self._snapshot.changes()):
            reachable = Snapshot(live)
            found += (change for change in elsewhere if reachable.reaches(change.owner))
        return found

    def check_control_flow(self) -> None:
        """Called as the body ends. Each frame that took part in it must have done so by `for` or by `with`."""
        generators, where = [], None
        for frame in _stack(self._outermost):
            if frame not in self._entered:
                generators.append(frame)
                continue
            bytecode, where = _bytecode(frame), Location(frame.f_code.co_filename, frame.f_lineno)
            entered, now = self._entered[frame], _position(frame)
            if now != entered and not bytecode.leaves_normally(entered, now):
                raise KernelError(
                    "continue, break and return cannot leave a traced branch: they would act whether or not it is "
                    "taken. Put what should be skipped under ker.when() with the opposite condition",
                    where,
                )
            if now == entered and not bytecode.is_plain_loop(now):
                raise KernelError(f"a traced loop cannot be collected or summed. {_ONE_ITEM}", where)
            if not frame.f_code.co_flags & inspect.CO_GENERATOR or not bytecode.yields_between(entered, now):
                break
            generators.append(frame)
        if (wrapper := _stateful_wrapper(generators)) is not None:
            raise KernelError(f"{type(wrapper).__name__}() cannot follow a traced loop or branch. {_ONE_ITEM}", where)


_ONE_ITEM = "Python sees only one of its items, so use a plain `for`, and compute from the loop's own index"


def _stack(outermost: FrameType) -> Iterator[FrameType]:
    frame: FrameType | None = this_frame().f_back
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def _is_authors(frame: FrameType) -> bool:
    return is_authors(frame.f_code.co_filename)


def _bytecode(frame: FrameType) -> Bytecode:
    return bytecode_of(frame.f_code)


def _position(frame: FrameType) -> int:
    return _bytecode(frame).index_at(frame.f_lasti)


def _globals(frame: FrameType) -> tuple[str, object]:
    return "", Namespace.read_by(frame.f_code, frame.f_globals)


def _stateful_wrapper(frames: list[FrameType]) -> object | None:
    """An iterator, such as enumerate, that draws on a generator among `frames`. No variable need name it."""
    if not any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames):
        return None
    young = gc.get_objects(0)
    kinds = {kind for kind in set(map(type, young)) if hasattr(kind, "__next__") and kind not in _PASS_ITEMS_ON}
    wrappers = itertools.compress(young, map(kinds.__contains__, map(type, young)))
    return next((wrapper for wrapper in wrappers if _draws_on(wrapper, frames)), None)


def _draws_on(wrapper: object, frames: list[FrameType]) -> bool:
    pending, seen = gc.get_referents(wrapper), set()
    while pending:
        held = pending.pop()
        if isinstance(held, types.GeneratorType):
            if held.gi_running and held.gi_frame in frames:
                return True
        elif id(held) not in seen and _may_hold_iterators(held, wrapper):
            seen.add(id(held))
            pending += gc.get_referents(held)
    return False


def _may_hold_iterators(held: object, wrapper: object) -> bool:
    is_own_dict = held is getattr(wrapper, "__dict__", None)
    return is_own_dict or hasattr(type(held), "__next__") or type(held).__name__ in ("tuple", "_tee_dataobject")
