"""Remembers all the Python state that some values can reach, so as to tell later what has changed."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import types
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..ir.scalar import Scalar, expression
from .bytecode import bytecode_of

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "tinygrad", "tinytk"} - {"__main__"}
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic)
_BUFFERS = (np.ndarray, bytearray, array.array)
_RANDOM = ("random", "_random", "numpy.random")

ABSENT: Any = object()  # the value of a slot that does not exist


class Change(NamedTuple):
    label: str  # as the author would write it, such as "state.total"
    owner: object
    old: object
    new: object


@dataclasses.dataclass(frozen=True)
class Namespace:
    """The part of a module that some code reads."""

    variables: dict[str, Any] = dataclasses.field(compare=False)
    identity: int
    names: frozenset[str]
    attributes: frozenset[str]  # that the code may take from the modules among these

    @staticmethod
    def read_by(code: types.CodeType, variables: dict[str, Any]) -> Namespace | None:
        if _is_library(variables.get("__name__")):
            return None
        bytecode = bytecode_of(code)
        return Namespace(variables, id(variables), bytecode.globals_read, bytecode.names)

    def contents(self) -> dict[str, object]:
        found = {name: self.variables[name] for name in self.names if name in self.variables}
        for name, value in found.items():
            if isinstance(value, types.ModuleType):
                found[name] = Namespace(vars(value), id(vars(value)), self.attributes, self.attributes)
        return found


class Snapshot:
    """`roots` are pairs of a label and a value."""

    def __init__(self, roots: list[tuple[str, object]]):
        self._owners: dict[Hashable, tuple[str, object, dict[Any, object]]] = {}
        self.leaves: list[object] = []
        pending = collections.deque(roots)
        while pending:
            label, value = pending.popleft()
            if isinstance(value, _PLAIN) or (key := _key(value)) in self._owners:
                continue
            if (found := contents(value)) is None:
                self.leaves.append(value)
                continue
            self._owners[key] = label, value, found
            pending += ((_label(label, value, slot), member) for slot, member in found.items())

    def reaches(self, owner: object) -> bool:
        return _key(owner) in self._owners

    def changes(self) -> Iterator[Change]:
        for label, owner, before in self._owners.values():
            if isinstance(owner, tuple | frozenset | slice | types.MethodType):
                continue
            now = contents(owner) or {}
            for slot in {**before, **now}:
                old, new = before.get(slot, ABSENT), now.get(slot, ABSENT)
                if old is not new and not alike(old, new):
                    yield Change(_label(label, owner, slot), owner, old, new)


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
        if isinstance(a, (*_PLAIN, Namespace)):
            if a != b and not (a != a and b != b):
                return False
        elif isinstance(a, Scalar) and isinstance(b, Scalar):
            if expression(a) is not expression(b):
                return False
        else:
            first, second = contents(a), contents(b)
            if first is None or second is None or first.keys() != second.keys():
                return False
            pending += ((first[slot], second[slot]) for slot in first)
    return True


def contents(value: Any) -> dict[Any, object] | None:
    """What can be read from `value`, slot by slot. None for what is known only by its identity."""
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value)) | _attributes(value)
    if isinstance(value, dict | types.MappingProxyType):
        return dict(value) | _attributes(value)
    if isinstance(value, set | frozenset):
        return {member: member for member in value}
    if isinstance(value, Namespace):
        return value.contents()
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # raised by a variable that is not yet assigned
            return {"": value.cell_contents}
        return {}
    if isinstance(value, type):
        return None if _is_library(value.__module__) else {**vars(value), "__bases__": value.__bases__}
    if isinstance(value, _BUFFERS):
        return {"": bytes(value) if isinstance(value, bytearray) else value.tobytes()}
    if _is_authors(type(value)) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return _attributes(value)
    return _of_library_object(value)


def _of_function(function: types.FunctionType) -> dict[Any, object]:
    code = function.__code__
    found: dict[Any, object] = {"__code__": code, "__defaults__": function.__defaults__}
    found |= {"__kwdefaults__": function.__kwdefaults__, **vars(function)}
    if function.__closure__:
        read = bytecode_of(code).variables_read
        cells = zip(code.co_freevars, function.__closure__, strict=True)
        found |= {name: cell for name, cell in cells if name in read}
    return found | {"": Namespace.read_by(code, function.__globals__)}


def _of_library_object(value: Any) -> dict[Any, object] | None:
    """Libraries keep caches and locks that mean nothing to a kernel, so only these are looked into."""
    for kind, names in _MEMBERS.items():
        if isinstance(value, kind):
            return {name: getattr(value, name) for name in names}
    if isinstance(value, types.GeneratorType):
        return _of_generator(value)
    if type(value).__module__.startswith("tinytk.language.") and dataclasses.is_dataclass(value):
        return dict(vars(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.random.Generator):
        return {"": value.bit_generator}
    if hasattr(type(value), "__next__") or type(value).__module__.startswith(_RANDOM):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError):
            return {"": value.__reduce__()[1:]}
        return {"": repr(value)}
    return {"": value.__wrapped__} if hasattr(value, "cache_info") else None


_MEMBERS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _of_generator(generator: types.GeneratorType[object, object, object]) -> dict[Any, object]:
    """One that runs is among the frames that are watched. A paused one also has the iterators of its own loops."""
    if generator.gi_running or generator.gi_frame is None:
        return {"running": generator.gi_running}
    iterators = [held for held in gc.get_referents(generator) if hasattr(type(held), "__next__")]
    return {**generator.gi_frame.f_locals, "": (generator.gi_frame.f_lasti, iterators)}


def _attributes(value: object) -> dict[Any, object]:
    kind: Any = type(value)
    if not _is_authors(kind) and not isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return {}
    found = {name: getattr(value, name, ABSENT) for name in _slots(kind)} | getattr(value, "__dict__", {})
    kept = {_Attribute(name): member for name, member in found.items() if not _is_cached(kind, name)}
    return {_Attribute("__class__"): kind, **kept}


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [x.__name__ for x in members if isinstance(x, types.MemberDescriptorType) and x.__name__ != "__dict__"]


class _Attribute(NamedTuple):
    """Tells `x.name` from `x["name"]`."""

    name: str


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), functools.cached_property)


def _is_library(module: str | None) -> bool:
    return (module or "").split(".")[0] in _LIBRARIES


def _is_authors(kind: type) -> bool:
    return not _is_library(kind.__module__) or kind.__module__.startswith("tinytk.kernels.")


def _key(value: object) -> Hashable:
    return value if isinstance(value, Namespace) else id(value)


def _label(label: str, owner: object, slot: object) -> str:
    if isinstance(slot, _Attribute):
        return f"{label}.{slot.name}"
    if isinstance(owner, list | tuple | collections.deque | Mapping | set):
        return f"{label}[{slot!r}]"
    if isinstance(owner, types.FunctionType):
        return str(slot)
    return f"{label}.{slot}".strip(".")
