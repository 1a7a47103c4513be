"""Training text, as bytes."""

from __future__ import annotations

import codecs
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode(raw: bytes) -> str:
    """The same text whichever editor saved it.

    It may have any Unicode encoding or Windows' Western one, any line ends, and accents composed or not.
    """
    try:
        text = raw.decode(next((encoding for mark, encoding in _MARKS.items() if raw.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError:
        text = raw.decode("utf-8-sig", errors="replace")
        non_ascii = sum(not c.isascii() for c in text)
        if 2 * text.count("\ufffd") >= non_ascii:  # not just UTF-8 with a few bad bytes, such as a cut at its end
            text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(
            "it holds NUL characters, so it is not text, or it is UTF-16 without a byte order mark. Save it as UTF-8"
        )
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def printable(raw: bytes) -> str:
    """A young model writes bytes that are not text, or that a terminal would obey."""
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in raw.decode(errors="replace"))
    return text.encode(encoding := sys.stdout.encoding or "utf-8", errors="replace").decode(encoding)


def load(path: Path | None) -> NDArray[np.uint8]:
    """Without a path, the language reference that comes with Python."""
    return np.frombuffer(("\n".join(topics.values()) if path is None else decode(path.read_bytes())).encode(), np.uint8)
