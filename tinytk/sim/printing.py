"""Gathers a tile from the warps that hold it, and prints it when the last one arrives."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np

from .numbers import Array
from .strand import Strand, model


@model
def report_elements(strand: Strand, rows: Array, cols: Array, values: Array) -> None:
    strand.block.objects.setdefault(("reported", strand), []).append(strand.active(strand.warp_of, rows, cols, values))


@model
def print_tile(
    strand: Strand, statement: object, label: str, shape: tuple[int, int], scope_warps: int, scopes: int
) -> None:
    objects = strand.block.objects
    warps, rows, cols, values = map(np.concatenate, zip(*objects.pop(("reported", strand)), strict=True))
    visits = objects.setdefault(("visits", statement), Counter())
    for warp in strand.warps:
        visits[warp] += 1
        key, own = ("printing", statement, warp // scope_warps, visits[warp]), warps == warp
        tile, arrived = objects.setdefault(key, (np.zeros(shape, values.dtype), []))
        tile[rows[own], cols[own]] = values[own]
        arrived.append(warp)
        if len(arrived) == scope_warps:
            who = (
                f"block {strand.block.index}"
                + f", {'warp' if scope_warps == 1 else 'warpgroup'} {warp // scope_warps}" * (scopes > 1)
            )
            title = f"{label or f'{Path(strand.where.file).name}:{strand.where.line}'} ({who}):"
            print(f"{title} {tile[0, 0]!s}" if shape == (1, 1) else f"{title}\n{tile}")
            del objects[key]
