"""Traced loops, branches and functions. Python runs such a body once, so these check that once is enough.

It is if the body leaves no trace in the Python state that the kernel can still read. If a loop's body does leave
one, it is run again, and must then record the same statements and leave the same state.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ..errors import KernelError
from ..ir.printing import Printer
from ..ir.scalar import Scalar, known
from ..ir.statements import Branch, Nested
from .frames import Frames
from .recorder import Name, Recorder, current
from .snapshots import ABSENT, Change, Snapshot, alike
from .traced import Traced

Item = TypeVar("Item")

_ADVICE = (
    "Keep it in a tile made before, and use {name}.assign() or +=; "
    "or compute it from the loop's index, or with tinytk.where()"
)


def traced_loop(begin: Callable[[], tuple[Nested, Sequence[object], Item]], fewest: int, most: int) -> Iterator[Item]:
    """`begin` gives the loop's statement, its indices, and the author's item. It runs `fewest` to `most` times."""
    recorder = current()
    frames, outer = Frames(recorder.outermost), list(recorder.visible)
    first, indices, item = begin()
    recorder.enter(first, indices)
    yield item
    recorder.leave(first)
    if fewest == most == 1:
        return
    frames.check_control_flow()
    changes = [change for change in frames.changes() if not _is_new_variable(change)]
    if changes and most > 1:
        name = changes[0].label
        complaint = KernelError(
            f"this loop reads {name} and rebinds or changes it, which the next iteration would not see. "
            + _ADVICE.format(name=name)
        )
        recorder.retract(first)
        after_first = Frames(recorder.outermost)
        second, indices, item = begin()
        recorder.enter(second, indices, complaint)
        yield item
        recorder.leave(second)
        if _printed(first, outer) != _printed(second, outer) or not _is_steady(after_first.changes(), recorder, outer):
            raise complaint
    if fewest < 1:
        _check_may_be_skipped(changes, "loop", recorder, outer)


class TracedBranch:
    def __init__(self, condition: Scalar):
        self._statement = Branch(condition)

    def __enter__(self) -> None:
        recorder = current()
        self._frames, self._outer = Frames(recorder.outermost), list(recorder.visible)
        recorder.enter(self._statement)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # the branch stays open, which is an error if the author catches this
            return
        recorder = current()
        recorder.leave(self._statement)
        if not known(self._statement.condition):
            self._frames.check_control_flow()
            _check_may_be_skipped(self._frames.changes(), "branch", recorder, self._outer)


def traced_function(function: Callable[..., Item], description: str) -> Callable[..., Item]:
    """For a function that stands for many calls, such as one for each element."""

    def checked(*arguments: object) -> Item:
        before = Snapshot([("", function)])
        with current().in_function(description):
            result = function(*arguments)
        if (change := next(before.changes(), None)) is not None:
            raise KernelError(f"{description} is traced once, so it must not change {change.label}")
        return result

    return checked


def _printed(statement: Nested, outer: list[Name]) -> list[str]:
    return list(Printer(known=outer).lines([statement]))


def _is_variable(change: Change) -> bool:
    return isinstance(change.owner, types.FrameType | types.CellType)


def _is_new_variable(change: Change) -> bool:
    return _is_variable(change) and change.old is ABSENT


def _names(value: object, recorder: Recorder) -> set[Name]:
    """Of a scalar, a tile or a stream."""
    return recorder.names_in(value._value if isinstance(value, Traced) else value)


def _names_within(value: object, recorder: Recorder) -> set[Name]:
    return set().union(*(_names(leaf, recorder) for leaf in Snapshot([("", value)]).leaves))


def _is_steady(changes: list[Change], recorder: Recorder, outer: list[Name]) -> bool:
    """Whether a second run changed nothing, except to put its own values in place of the first run's."""

    def both_made_inside(old: object, new: object) -> bool:
        return type(old) is type(new) and all(_names(value, recorder).difference(outer) for value in (old, new))

    return all(alike(change.old, change.new, both_made_inside) for change in changes)


def _check_may_be_skipped(changes: list[Change], kind: str, recorder: Recorder, outer: list[Name]) -> None:
    """A change is harmless only if using the new value afterwards is itself an error."""

    def has_ended(names: set[Name]) -> bool:
        return any(name not in recorder.visible for name in names)

    def is_unusable(old: object, new: object) -> bool:
        keeps_shape = getattr(old, "shape", None) in (None, getattr(new, "shape", None))
        return old is not None and old is not ABSENT and keeps_shape and has_ended(_names(new, recorder))

    for change in changes:
        if _is_new_variable(change) or alike(change.old, change.new, is_unusable):
            continue
        old, new = _names_within(change.old, recorder), _names_within(change.new, recorder)
        is_attribute = not _is_variable(change) and not isinstance(change.owner, list | dict | set | collections.deque)
        is_scratch = is_attribute and (change.old is None or change.old is ABSENT) and new.difference(outer)
        if not is_scratch and not (has_ended(old) and has_ended(new)):
            raise KernelError(
                f"this {kind} rebinds {change.label} or changes it, which would happen whether or not the {kind} runs. "
                + _ADVICE.format(name=change.label)
            )
