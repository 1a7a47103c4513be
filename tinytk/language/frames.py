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
from .contents import ABSENT, Globals, is_log
from .snapshots import Change, Snapshot, alike

# These do the same for every item. A generator is watched through its frame.
_PASS_ITEMS_ON = (types.GeneratorType, filter, itertools.starmap, itertools.chain, type(iter(())))


class Frames:
    """From the caller's frame out to `outermost`. `called` is a function of the author's that the body also calls."""

    def __init__(self, outermost: FrameType, called: object = None):
        self._outermost, self._called = outermost, ("", called)
        self._entered = {frame: _position(frame) for frame in _stack(outermost) if _is_authors(frame)}
        self._variables = {frame: dict(frame.f_locals) for frame in self._entered}
        roots = [root for variables in self._variables.values() for root in variables.items()]
        self._snapshot = Snapshot([*roots, self._called, *(root for frame in self._entered for root in _code(frame))])

    def changes(self) -> list[Change]:
        """To whatever the kernel may still read. A variable's change has its frame as the owner."""
        found: list[Change] = []
        live: list[tuple[str, object]] = [self._called]
        for frame in filter(self._entered.__contains__, _stack(self._outermost)):
            before, now = self._variables[frame], frame.f_locals
            names, appended_to = _bytecode(frame).live_after(_position(frame)), _bytecode(frame).appended_to
            for name, new in now.items():
                # An iterator may also be in use by a `for` around here, which no variable shows.
                if name in names or hasattr(type(new), "__next__") or (name in appended_to and not is_log(new)):
                    live.append((name, new))
                    old = before.get(name, ABSENT)
                    if not alike(old, new) or self.is_other_object(old, new):
                        found.append(Change(name, frame, name, old, new))
            live += _code(frame)
        if elsewhere := list(self._snapshot.changes()):
            reachable = Snapshot(live)
            found += (change for change in elsewhere if reachable.sees(change))
        return found

    def is_other_object(self, old: object, new: object) -> bool:
        """Whether `new` is another mutable object that was already there, however much it is like `old`."""
        return old is not new and not isinstance(new, tuple | frozenset) and self._snapshot.reaches(new)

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
                    "taken. Use ker.continue_() or ker.break_(), or ker.when() with the opposite condition",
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


def _code(frame: FrameType) -> list[tuple[str, object]]:
    return [("", frame.f_code), ("", Globals.read_by(frame.f_code, frame.f_globals))]


def _stateful_wrapper(frames: list[FrameType]) -> object | None:
    """An iterator, such as enumerate, that draws on a generator among `frames`. No variable need name it."""
    if not any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames):
        return None
    young = gc.get_objects(0)
    kinds = {kind for kind in set(map(type, young)) if hasattr(kind, "__next__") and kind not in _PASS_ITEMS_ON}
    wrappers = itertools.compress(young, map(kinds.__contains__, map(type, young)))
    return next(
        (wrapper for wrapper in wrappers if not _maps_one_iterator(wrapper) and _draws_on(wrapper, frames)), None
    )


def _maps_one_iterator(wrapper: object) -> bool:
    return isinstance(wrapper, map) and len(wrapper.__reduce__()[1]) == 2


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
