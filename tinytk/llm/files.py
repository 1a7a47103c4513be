"""Finds and loads a GGUF file, and says in one line what is wrong with one that cannot be used."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from tinygrad.helpers import fetch


class BadInput(Exception):
    """Its message is all that the user sees."""


def located(name: str) -> Path:
    """`name` is a URL or a path. tinygrad would take a path without a leading dot or slash for a URL."""
    try:
        path = fetch(name) if name.startswith(("http://", "https://")) else Path(name).expanduser().absolute()
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as problem:
        raise BadInput(f"cannot read {name}: {problem.strerror or problem}. --help lists the named models") from None
    if start != b"GGUF":
        raise BadInput(f"{name} is not a GGUF file")
    return path


@contextlib.contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Around tinygrad's reading of the file, which checks little and fails wherever it trips."""
    try:
        yield
    except KeyError as missing:
        raise BadInput(f"{path} is not a model that tinygrad supports: it has no {missing}") from None
    except OSError as problem:
        raise BadInput(f"cannot read {problem.filename or path}: {problem.strerror}") from None
    except (ValueError, RuntimeError, struct.error) as problem:
        reason = str(problem).partition("\n")[0]
        if reason.startswith(("GGML type", "Invalid", "Shape mismatch", "multi-part", "first split")):
            raise BadInput(f"{path} is not a model that tinygrad supports: {reason}") from None
        raise BadInput(f"{path} is truncated or damaged: {reason}") from None
