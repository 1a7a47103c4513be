"""Remembers the Python state that some values can reach, so as to tell later what has changed."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..ir.scalar import Scalar, expression
from ..ir.tiles import Queue, Registers, SharedWindow
from .bytecode import ANY_ATTRIBUTE, bytecode_of
from .contents import ABSENT, Attribute, Globals, Remembered, contents, is_log
from .traced import Traced

_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic)
_IMMUTABLE = (tuple, frozenset, slice, types.MethodType)
_READ_EVERY_FIELD = ("__repr__", "__str__", "__eq__", "__hash__")  # as generated for a dataclass


class Change(NamedTuple):
    label: str  # as the author would write it, such as "state.total"
    owner: object
    slot: object
    old: object
    new: object


class _Owner(NamedTuple):
    label: str
    value: object
    contents: dict[Any, object]


class Snapshot:
    """`roots` are pairs of a label and a value. An attribute is followed only if some code that they reach reads it."""

    def __init__(self, roots: list[tuple[str, object]], *, every_attribute: bool = False):
        self.leaves: list[object] = []
        self._owners: dict[Hashable, _Owner] = {}
        self._read = {ANY_ATTRIBUTE} if every_attribute else set()
        self._appended_to: set[str] = set()
        self._pending = collections.deque(roots)
        self._unread: list[tuple[_Owner, object]] = []
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            unread, self._unread = self._unread, []
            for owner, slot in unread:
                self._follow(owner, slot)

    def reaches(self, value: object) -> bool:
        return _key(value) in self._owners

    def sees(self, change: Change) -> bool:
        return self.reaches(change.owner) and self._is_read(change.slot, change.new)

    def changes(self) -> Iterator[Change]:
        for label, owner, before in self._owners.values():
            if isinstance(owner, _IMMUTABLE):
                continue
            now = contents(owner) or {}
            for slot in {**before, **now}:
                old, new = before.get(slot, ABSENT), now.get(slot, ABSENT)
                if old is not new and self._is_read(slot, new) and _differs(owner, slot, old, new):
                    yield Change(_label(label, owner, slot), owner, slot, old, new)
            if isinstance(owner, dict) and before.keys() == now.keys() and list(before) != list(now):
                yield Change(f"the order of {label}", owner, None, list(before), list(now))

    def _visit(self, label: str, value: object) -> None:
        if isinstance(value, _PLAIN) or (key := _key(value)) in self._owners:
            return
        if isinstance(value, types.CodeType):
            self._read |= bytecode_of(value).attributes_read
            self._appended_to |= bytecode_of(value).appended_to
        elif (found := contents(value)) is None:
            self.leaves.append(value)
        else:
            owner = self._owners[key] = _Owner(label, value, found)
            for slot, member in found.items():
                if not isinstance(member, _PLAIN):
                    self._follow(owner, slot)

    def _follow(self, owner: _Owner, slot: object) -> None:
        member = owner.contents[slot]
        if self._is_read(slot, member):
            self._pending.append((_label(owner.label, owner.value, slot), member))
        else:
            self._unread.append((owner, slot))

    def _is_read(self, slot: object, member: object) -> bool:
        if not isinstance(slot, Attribute) or slot.name in self._read or ANY_ATTRIBUTE in self._read:
            return True
        is_implicit = slot.name.startswith("__") and slot.name not in (*_READ_EVERY_FIELD, "__slotnames__")
        return is_implicit or (slot.name in self._appended_to and not is_log(member))


def leaves_of(value: object) -> list[object]:
    return Snapshot([("", value)], every_attribute=True).leaves


def alike(old: object, new: object, excused: Callable[[object, object], bool] | None = None) -> bool:
    """Whether code would do the same with either, apart from parts that are `excused`."""
    pending, seen = [(old, new)], {}
    while pending:
        a, b = pending.pop()
        if a is b or (id(a), id(b)) in seen or (excused is not None and excused(a, b)):
            continue
        seen[id(a), id(b)] = a, b  # kept alive, so that the ids stay theirs
        if type(a) is not type(b):
            return False
        if isinstance(a, (*_PLAIN, Globals)):
            if a != b and not (a != a and b != b):
                return False
        elif isinstance(a, Scalar) and isinstance(b, Scalar):
            if expression(a) is not expression(b):
                return False
        else:
            first, second = _uncached_contents(a), _uncached_contents(b)
            if first is None or second is None or first.keys() != second.keys():
                return False
            pending += ((first[slot], second[slot]) for slot in first)
    return True


def _differs(owner: object, slot: object, old: object, new: object) -> bool:
    """Filling a cache changes nothing, unless it now holds a tile that may itself be changed."""
    if _is_cached(owner, slot) and (old is ABSENT or new is ABSENT):
        held = (leaf._value for leaf in leaves_of(new) if isinstance(leaf, Traced))
        return any(isinstance(value, Registers | SharedWindow | Queue) for value in held)
    return not alike(old, new)


def _is_cached(owner: object, slot: object) -> bool:
    if isinstance(slot, Attribute):
        return isinstance(getattr(type(owner), slot.name, None), functools.cached_property)
    return isinstance(slot, Remembered)


def _uncached_contents(value: object) -> dict[Any, object] | None:
    found = contents(value)
    return found and {slot: member for slot, member in found.items() if not _is_cached(value, slot)}


def _key(value: object) -> Hashable:
    return value if isinstance(value, Globals) else id(value)


def _label(label: str, owner: object, slot: object) -> str:
    if isinstance(slot, Attribute):
        return f"{label}.{slot.name}"
    if isinstance(slot, Remembered):
        return f"{label}()"
    if isinstance(owner, list | tuple | collections.deque | Mapping | set):
        return f"{label}[{slot!r}]"
    if isinstance(owner, types.FunctionType):
        return str(slot)
    return f"{label}.{slot}".strip(".")
