"""What the author's tiles and streams have in common."""

from __future__ import annotations


class Traced:
    """Stands, in the author's Python, for a value that statements name."""

    _value: object
