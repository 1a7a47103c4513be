"""Tensors that travel together, in named tuples, tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any


@dataclass(frozen=True)
class Leaf:
    path: str  # such as "state.keys"


@dataclass(frozen=True)
class Constant:
    kind: type  # since 1 == 1.0 == True
    value: Hashable


@dataclass(frozen=True)
class Group:
    kind: type
    members: tuple[tuple[str, Structure], ...]


Structure = Leaf | Constant | Group


def take_apart(whole: object, leaf: type | UnionType, path: str = "") -> tuple[Structure, dict[str, Any]]:
    """The structure of `whole`, and the instances of `leaf` in it, by path."""
    if isinstance(whole, leaf):
        return Leaf(path), {path: whole}
    if not isinstance(whole, Mapping | tuple | list):
        return Constant(type(whole), whole), {}
    members, leaves = [], {}
    for name, member in _members(whole):
        structure, found = take_apart(member, leaf, f"{path}.{name}" if path else str(name))
        members.append((name, structure))
        leaves.update(found)
    return Group(dict if isinstance(whole, Mapping) else type(whole), tuple(members)), leaves


def put_together(structure: Structure, leaves: Mapping[str, object]) -> Any:
    """A leaf that is not among `leaves` becomes None."""
    if isinstance(structure, Leaf):
        return leaves.get(structure.path)
    if isinstance(structure, Constant):
        return structure.value
    members = {name: put_together(member, leaves) for name, member in structure.members}
    if structure.kind is dict:
        return members
    return getattr(structure.kind, "_make", structure.kind)(members.values())


def parts(structure: Structure) -> Iterator[Leaf | Constant]:
    if isinstance(structure, Group):
        for _, member in structure.members:
            yield from parts(member)
    else:
        yield structure


def own_name(path: str) -> str:
    """For messages. An op's caller knows a tensor by its name, and not by the group that the op put it in."""
    last = path.rpartition(".")[2]
    return path if last.isdigit() else last


def _members(group: Mapping[str, object] | tuple[object, ...] | list[object]) -> Iterable[tuple[str, object]]:
    if isinstance(group, Mapping):
        return group.items()
    return zip(getattr(group, "_fields", map(str, range(len(group)))), group, strict=True)
