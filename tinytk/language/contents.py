"""What a kernel's code could read from each kind of Python object."""

from __future__ import annotations

import argparse
import array
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import sys
import threading
import types
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from tinygrad.helpers import ContextVar

from .bytecode import bytecode_of

ABSENT: Any = object()  # the value of a slot that does not exist

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "tinygrad", "tinytk"} - {"__main__"}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, threading.local)
_BUFFERS = (np.ndarray, bytearray, array.array)
_RANDOM = ("random", "_random", "numpy.random")
_MEMBERS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    types.MethodWrapperType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.UserList: ("data",),
    collections.UserString: ("data",),
    ContextVar: ("value",),
}


class Attribute(NamedTuple):
    """Tells `x.name` from `x["name"]`."""

    name: str


@dataclasses.dataclass(frozen=True)
class Globals:
    """The part of a module that some code reads: of its own, or of one that it has imported."""

    code: types.CodeType
    names: frozenset[str]
    variables: dict[str, Any] = dataclasses.field(compare=False)
    identity: int

    @staticmethod
    def read_by(code: types.CodeType, variables: dict[str, Any]) -> Globals | None:
        if _is_library(variables.get("__name__")):
            return None
        return Globals(code, bytecode_of(code).globals_read, variables, id(variables))

    def contents(self) -> dict[Any, object]:
        found = _read_from(self.variables, self.code, self.names)
        for name, value in found.items():
            if isinstance(value, types.ModuleType) and _is_library(value.__name__):  # such as `random`
                found[name] = Globals(self.code, bytecode_of(self.code).attributes_read, vars(value), id(value))
        return found


def is_log(value: object) -> bool:
    """Whether a kernel that only calls its `append` cannot tell what it holds."""
    return type(value) in (list, collections.deque)


def contents(value: Any) -> dict[Any, object] | None:
    """Slot by slot. None for what is known only by its identity."""
    if isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value)) | _attributes(value)
    if isinstance(value, dict | types.MappingProxyType):
        return dict(value) | _attributes(value)
    if isinstance(value, set | frozenset):
        return {member: member for member in value}
    if isinstance(value, Globals):
        return value.contents()
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # raised by a variable that is not yet assigned
            return {"": value.cell_contents}
        return {}
    if isinstance(value, type):
        return None if _is_library(value.__module__) else _named({**vars(value), "__bases__": value.__bases__})
    if isinstance(value, types.ModuleType):
        return None if _is_library(value.__name__) else _named(vars(value), but="__")
    if isinstance(value, _BUFFERS):
        return {"": bytes(value) if isinstance(value, bytearray) else value.tobytes()}
    return _attributes(value) or _of_library_object(value)


def _read_from(variables: Mapping[str, object], code: types.CodeType, read: frozenset[str]) -> dict[Any, object]:
    appended = (name for name in bytecode_of(code).appended_to if not is_log(variables.get(name)))
    return {name: variables[name] for name in read.union(appended) if name in variables}


def _of_function(function: types.FunctionType) -> dict[Any, object]:
    code = function.__code__
    found: dict[Any, object] = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    if function.__closure__:
        cells = dict(zip(code.co_freevars, function.__closure__, strict=True))
        values = {name: (contents(cell) or {}).get("") for name, cell in cells.items()}
        found |= {name: cells[name] for name in _read_from(values, code, bytecode_of(code).variables_read)}
    module = function.__globals__.get("__name__")
    if not _is_library(module) or _is_op(module):
        found |= {"__code__": code, "": Globals.read_by(code, function.__globals__)}
    return found | vars(function)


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
    if isinstance(value, io.StringIO | io.BytesIO):
        return {"": None if value.closed else (value.getvalue(), value.tell())}
    if hasattr(type(value), "__next__") or type(value).__module__.startswith(_RANDOM):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(TypeError):
            return {"": value.__reduce__()[1:]}
        return {"": repr(value)}
    return _of_cache(value) if hasattr(type(value), "cache_info") else None


def _of_generator(generator: types.GeneratorType[object, object, object]) -> dict[Any, object]:
    """One that runs is among the frames that are watched. A paused one also has the iterators of its own loops."""
    if generator.gi_running or generator.gi_frame is None:
        return {"running": generator.gi_running}
    iterators = [held for held in gc.get_referents(generator) if hasattr(type(held), "__next__")]
    position = generator.gi_frame.f_lasti, iterators
    return {**generator.gi_frame.f_locals, "__code__": generator.gi_code, "": position}


class Remembered(NamedTuple):
    """The slot of a result that `functools` has cached."""

    key: object


def _of_cache(cached: Any) -> dict[Any, object]:
    found: dict[Any, object] = {"": cached.__wrapped__}
    if not _is_library(cached.__module__):
        for held in gc.get_referents(cached):
            results = held.values() if isinstance(held, dict) and held is not vars(cached) else [held]
            found |= {Remembered(id(result)): result for result in results}
    return found


def _attributes(value: object) -> dict[Any, object]:
    kind: Any = type(value)
    if _package(kind.__module__) in _LIBRARIES and not _is_op(kind.__module__) and not isinstance(value, _RECORDS):
        return {}
    slots = {name: getattr(value, name, ABSENT) for name in _slots(kind)}
    return _named({"__class__": kind, **slots, **getattr(value, "__dict__", {})})


def _named(members: Mapping[str, object], but: str | tuple[()] = ()) -> dict[Any, object]:
    return {Attribute(name): member for name, member in members.items() if not name.startswith(but)}


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [x.__name__ for x in members if isinstance(x, types.MemberDescriptorType) and x.__name__ != "__dict__"]


def _package(module: str | None) -> str:
    return (module or "").split(".")[0]


def _is_op(module: str | None) -> bool:
    return (module or "").startswith("tinytk.kernels.")


def _is_library(module: str | None) -> bool:
    """A library's code and globals are taken to stay as they are."""
    return _package(module) in _LIBRARIES or _is_installed_without_kernels(_package(module))


@functools.cache
def _is_installed_without_kernels(package: str) -> bool:
    if "-packages" not in (getattr(sys.modules.get(package), "__file__", None) or ""):
        return False
    modules = [module for name, module in list(sys.modules.items()) if _package(name) == package]
    return not any(_is_ours(member) for module in modules for member in getattr(module, "__dict__", {}).values())


def _is_ours(value: Any) -> bool:
    kind = type(value)
    if kind is types.ModuleType:
        return _package(value.__name__) == "tinytk"
    return _package(str(value.__module__ if kind in (types.FunctionType, type) else kind.__module__)) == "tinytk"
