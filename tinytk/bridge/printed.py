"""A kernel as text, with what a launch needs to know. The shipped ops' are kept on disk, so that a later process need not trace them."""
from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tinygrad.helpers import CCACHE, diskcache_get, diskcache_put

if TYPE_CHECKING:
    from .program import Specialisation

_PACKAGE, _TABLE = Path(__file__).parents[1], "tinytk_printed"


class Printed(NamedTuple):
    name: str
    source: str
    blocks: int
    threads: int
    written: tuple[bool, ...]  # for each parameter
    shared_bytes: int
    scratch_bytes: int


def remembered(kernel: Specialisation, make: Callable[[], Printed]) -> Printed:
    """Only for our own kernels: an author's may depend on anything that Python can reach."""
    function, target = kernel.function, kernel.target
    if not (CCACHE and function.__module__.startswith("tinytk.") and _fingerprint()):
        return make()
    described = _fingerprint(), function.__module__, function.__qualname__, kernel.arguments, kernel.options, kernel.sizes, kernel.structures, target, target._arch
    key = hashlib.sha256(repr(described).encode()).hexdigest()
    return Printed(*(diskcache_get(_TABLE, key) or diskcache_put(_TABLE, key, tuple(make()))))


@functools.cache
def _fingerprint() -> str | None:
    """Of the language and the ops, or None where their source is not at hand."""
    files = sorted({*_PACKAGE.rglob("*.py"), *(_PACKAGE / "kernels").rglob("*.py")})  # rglob does not follow a checkout's link
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() if files else None


_fingerprint()  # now, in case the files are edited while this process runs
