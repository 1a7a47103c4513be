"""Training text, as bytes."""

from __future__ import annotations

import hashlib
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import chardet
import numpy as np
from numpy.typing import NDArray

_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"


class Source(NamedTuple):
    """Which text a model learns."""

    path: str | None  # None is the default text
    sha256: str


def source_of(path: Path | None, data: NDArray[np.uint8]) -> Source:
    return Source(None if path is None else str(path.resolve()), hashlib.sha256(data.data).hexdigest())


def decode(raw: bytes) -> str:
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None and b"\0" in raw:
        raise ValueError("it is not text, or it is UTF-16 without a byte order mark. Save it as UTF-8")
    return normalised(raw.decode(encoding or "utf-8", errors="replace"))  # ASCII full of colour codes gets no name


def normalised(text: str) -> str:
    """The same whichever editor saved it: with any line ends, and accents composed or not."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def printable(raw: bytes) -> str:
    """A young model writes bytes that are not text, or that a terminal would obey."""
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in raw.decode(errors="replace"))
    return text.encode(encoding := sys.stdout.encoding or "utf-8", errors="replace").decode(encoding)


def load(path: Path | None) -> NDArray[np.uint8]:
    """Without a path, the language reference that comes with Python."""
    return np.frombuffer(("\n".join(topics.values()) if path is None else decode(path.read_bytes())).encode(), np.uint8)
