"""A kernel as text, with what a launch needs. The shipped ops' are kept on disk, to spare later processes the trace."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tinygrad import UOp

from ..adapter import compilers
from ..ir.grid import Grid
from ..ir.host import HostMap
from .specialisation import Specialisation

_PACKAGE, _TABLE = Path(__file__).parents[1], "tinytk_printed"


class Printed(NamedTuple):
    name: str
    source: str
    grid: Grid
    threads: int
    written: tuple[bool, ...]  # for each buffer
    numbers: tuple[UOp, ...]
    shared_bytes: int
    maps: tuple[HostMap, ...]
    is_early: bool


def remembered(kernel: Specialisation, make: Callable[[], Printed]) -> Printed:
    if not (kernel.is_shipped and fingerprint()):
        return make()
    function, target = (kernel.function.__module__, kernel.function.__qualname__), (kernel.target, kernel.target.arch)
    described = fingerprint(), function, target, kernel.arguments, kernel.structures, kernel.options, kernel.scalars
    key = hashlib.sha256(repr(described).encode()).hexdigest()
    return compilers.cached(_TABLE, key, make)


@functools.cache
def fingerprint() -> str | None:
    """Of the language and the ops, or None where their source is not at hand."""
    files = sorted({*_PACKAGE.rglob("*.py"), *(_PACKAGE / "kernels").rglob("*.py")})  # rglob skips a checkout's link
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() if files else None


fingerprint()  # now, in case the files are edited while this process runs
