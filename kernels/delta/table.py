"""A chunk's table: the float32 numbers that belong to each token. It is one tile, so that it loads with the operands.

q and k enter products as they are given, and these factors come afterwards. So normalizing rounds nothing.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

import tinytk as tk

from .arguments import T


class Table(NamedTuple, Generic[T]):
    """Each is a row. Without a gate per head, the factors of decay.py are 1 here."""

    query_scales: T  # scale, over |q| when normalizing
    key_scales: T  # 1, over |k| when normalizing
    beta: T
    log2_decays: T  # G
    query_reads: T  # query_scales * from_start
    key_reads: T  # key_scales * from_start
    writes: T  # beta * key_scales * to_end
    whole: T  # the same in every column


ROWS = len(Table._fields)


def rows_of(tile: tk.SharedTile) -> Table[tk.SharedTile]:
    return Table(*(tile[row] for row in range(ROWS)))
