"""Traced loops, branches and functions. Python runs such a body once, so these check that once is enough.

It is if the body leaves no trace in the Python state that the kernel can still read. If a loop's body does leave
one, it is run again, and must then record the same statements and leave the same state.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

from ..errors import KernelError
from ..ir.printing import Printer
from ..ir.scalar import Scalar, known
from ..ir.statements import Branch, Nested, exits_of
from .contents import ABSENT
from .frames import Frames
from .recorder import Name, current
from .snapshots import Change, Snapshot, alike, leaves_of
from .traced import Traced

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

_ADVICE = (
    "Keep it in a tile or a ker.variable() made before, and use {name}.assign() or +=; "
    "or compute it from the loop's index, or with tinytk.where()"
)


def traced_loop(
    begin: Callable[[], tuple[Nested, Sequence[object], Item]], fewest: int, most: int, called: object = None
) -> Iterator[Item]:
    """`begin` gives the loop's statement, its indices, and the author's item. It runs `fewest` to `most` times."""
    recorder = current()
    frames, outer = Frames(recorder.outermost, called), list(recorder.visible)
    first, indices, item = begin()
    recorder.enter(first, indices)
    yield item
    recorder.leave(first)
    if exits_of(first.body):
        fewest = 0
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
        after_first = Frames(recorder.outermost, called)
        second, indices, item = begin()
        recorder.enter(second, indices, complaint)
        yield item
        recorder.leave(second)
        if _printed(first, outer) != _printed(second, outer) or not _is_steady(after_first.changes(), outer):
            raise complaint
    if fewest < 1:
        _check_may_be_skipped(changes, "loop", frames, outer)


def repeatable(loop: Callable[Arguments, Iterator[Item]]) -> Callable[Arguments, Iterable[Item]]:
    """Like Python's range, what `loop` returns may then be kept, and looped over more than once."""

    @functools.wraps(loop)
    def made(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Iterable[Item]:
        return _Repeatable(functools.partial(loop, *arguments, **keywords))

    return made


@dataclass(frozen=True)
class _Repeatable(Generic[Item]):
    start: Callable[[], Iterator[Item]]

    def __iter__(self) -> Iterator[Item]:
        return self.start()


class TracedBranch:
    def __init__(self, condition: Scalar):
        self._condition = condition
        self._open: list[tuple[Branch, Frames, list[Name]]] = []

    def __enter__(self) -> None:
        recorder, branch = current(), Branch(self._condition)
        self._open.append((branch, Frames(recorder.outermost), list(recorder.visible)))
        recorder.enter(branch)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # the branch stays open, which is an error if the author catches this
            return
        recorder = current()
        branch, frames, outer = self._open.pop()
        recorder.leave(branch)
        if not known(self._condition):
            frames.check_control_flow()
            _check_may_be_skipped(frames.changes(), "branch", frames, outer)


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


def _names(value: object) -> set[Name]:
    """Of a scalar, a tile or a stream."""
    return current().names_in(value._value if isinstance(value, Traced) else value)


def _names_within(value: object) -> set[Name]:
    return set().union(*(_names(leaf) for leaf in leaves_of(value)))


def _is_steady(changes: list[Change], outer: list[Name]) -> bool:
    """Whether a second run changed nothing, except to put its own values in place of the first run's."""

    def both_made_inside(old: object, new: object) -> bool:
        return type(old) is type(new) and all(_names(value).difference(outer) for value in (old, new))

    return all(alike(change.old, change.new, both_made_inside) for change in changes)


def _check_may_be_skipped(changes: list[Change], kind: str, frames: Frames, outer: list[Name]) -> None:
    """A change is harmless only if using the new value afterwards is itself an error."""
    for change in changes:
        if _is_new_variable(change) or _is_scratch(change, outer) or _was_already_unusable(change):
            continue
        if frames.is_other_object(change.old, change.new) or not alike(change.old, change.new, _became_unusable):
            raise KernelError(
                f"this {kind} rebinds {change.label} or changes it, which would happen whether or not the {kind} runs. "
                + _ADVICE.format(name=change.label)
            )


def _has_ended(names: set[Name]) -> bool:
    return not names.issubset(current().visible)


def _is_scratch(change: Change, outer: list[Name]) -> bool:
    """An attribute that was empty, and now holds what the body made: the methods that it calls share it."""
    is_attribute = not _is_variable(change) and not isinstance(change.owner, list | dict | set | collections.deque)
    was_empty = change.old is None or change.old is ABSENT
    return is_attribute and was_empty and not _names_within(change.new).issubset(outer)


def _was_already_unusable(change: Change) -> bool:
    """Such as scratch that an earlier branch left."""
    return all(_has_ended(_names_within(value)) for value in (change.old, change.new))


def _became_unusable(old: object, new: object) -> bool:
    """Python can still test a tile against None, and read its shape, so those must not have changed."""
    keeps_shape = getattr(old, "shape", None) in (None, getattr(new, "shape", None))
    return old is not None and old is not ABSENT and keeps_shape and _has_ended(_names(new))
