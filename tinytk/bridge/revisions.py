"""Notices when something that a kernel's function can reach, such as a variable that it closes over, has changed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..language.snapshots import Snapshot
from .options import Options


@dataclass
class _Seen:
    revision: int
    state: Snapshot


_seen: dict[tuple[Hashable, Options], _Seen] = {}
_numbers = itertools.count(1)


def current(function: Hashable, options: Options) -> int:
    """A number that stays the same for as long as that state does."""
    seen = _seen.get((function, options))
    if seen is None or next(seen.state.changes(), None) is not None:
        seen = _seen[function, options] = _Seen(next(_numbers), _snapshot(function, options))
    return seen.revision


@contextlib.contextmanager
def ignoring_own_changes(function: Hashable, options: Options) -> Iterator[None]:
    """Around a trace. What the function itself changes, as by counting its calls, is no reason for another."""
    yield
    if (seen := _seen.get((function, options))) is not None:
        seen.state = _snapshot(function, options)


def _snapshot(function: Hashable, options: Options) -> Snapshot:
    return Snapshot([("", function), ("", options)])
