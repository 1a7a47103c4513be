"""Runs a kernel's function once, and returns what it recorded."""

from __future__ import annotations

import contextlib
import gc
import re
import traceback
from collections.abc import Callable, Iterator

from ..errors import KernelError, Location, is_authors, this_frame
from ..ir.record import Record
from .block import Block
from .recorder import Choices, LayoutFinder, Recorder

# How Python names our values when they lack an operator or a member.
_OUR_TYPES = re.compile(r"\b(Scalar|Variable|Formula|Tile|RegisterTile|SharedTile|Global|Span|Blocks|Block|Scope)\b")


def trace(function: Callable[[Block], None], start: Record, choices: Choices, find_layout: LayoutFinder) -> Record:
    """`start` is the record without statements."""
    recorder = Recorder(start, choices, find_layout, this_frame())
    with recorder.active(), _without_collection(), _as_kernel_errors(recorder):
        function(Block())
    return recorder.finish()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The youngest generation then holds just what the kernel has made, where `frames` looks for iterators."""
    was_enabled = gc.isenabled()
    gc.collect(0)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _as_kernel_errors(recorder: Recorder) -> Iterator[None]:
    """For the errors of Python's that come from tracing, rather than from the program as it reads."""
    try:
        yield
    except (TypeError, AttributeError) as problem:
        if not _OUR_TYPES.search(str(problem)):
            raise
        raise KernelError(f"the tile language does not have this: {problem}", _raised_at(problem)) from problem
    except UnboundLocalError as problem:
        if not recorder.is_nested:
            raise
        advice = "A traced body runs once, so it sees nothing from an earlier iteration but tiles made before the loop"
        raise KernelError(f"{problem}. {advice}", _raised_at(problem)) from problem


def _raised_at(problem: Exception) -> Location | None:
    lines = [line for line in traceback.extract_tb(problem.__traceback__) if is_authors(line.filename)]
    return Location(lines[-1].filename, lines[-1].lineno or 0) if lines else None
