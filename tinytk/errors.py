"""The errors that tinytk raises, and how they find the kernel author's line."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_OPS = _PACKAGE + "kernels" + os.sep


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {linecache.getline(self.file, self.line).strip()}"


def is_authors(file: str) -> bool:
    """Whether the file is outside the language. The shipped ops count as authors."""
    return file != contextlib.__file__ and (not file.startswith(_PACKAGE) or file.startswith(_OPS))


def this_frame() -> FrameType:
    """The caller's."""
    frame = inspect.currentframe()
    assert frame is not None and frame.f_back is not None
    return frame.f_back


def author_frame() -> FrameType:
    frame = this_frame()
    while frame.f_back is not None and not is_authors(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def author_line() -> Location:
    frame = author_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


class KernelError(Exception):
    """A mistake in a kernel's source, found while tracing it."""

    def __init__(self, message: str, where: Location | None = None):
        self.where = where or author_line()
        super().__init__(f"{message}\n  at {self.where}")


class DoesNotFit(KernelError):
    """The kernel needs more registers or shared memory than its target has, so `choose` moves on."""


class SimulationError(KernelError):
    """A fault that the simulator met while running a kernel."""


class TargetError(RuntimeError):
    """No target fits a device, or its compiler is missing."""


class Disagreement(RuntimeError):
    """In accelerate's checking mode, a piece of a graph gave other values than tinygrad does."""
