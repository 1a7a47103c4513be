"""Arithmetic with factors and terms that only some options bring. Where one is None, nothing is computed."""

from __future__ import annotations

import tinytk as tk


def times(tile: tk.RegisterTile, factor: tk.Tile | tk.Scalar | None) -> tk.RegisterTile:
    return tile if factor is None else tile * factor


def multiply_in_place(tile: tk.RegisterTile, factor: tk.Tile | None) -> None:
    if factor is not None:
        tile *= factor


def add_in_place(tile: tk.RegisterTile, term: tk.Tile | None) -> None:
    if term is not None:
        tile += term
