"""Functions of whole rows, each of which one thread computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import KernelError
from ..ir.scalar import dtype_of, scalar
from ..ir.statements import MapRows
from ..ir.tiles import Registers
from ..ir.variables import Function, element_variable
from .recorder import current
from .regions import traced_function
from .tile import Formula, RegisterTile, Tile, check_same_scope, declare, scope_of


def apply_rows(function: Callable[..., Sequence[Any]], *tiles: Tile) -> RegisterTile:
    """`function` gets a row of each tile as a list of scalars, and returns the result's row as another.

    A tile of one row is broadcast. Tiles that were loaded with `wide` equal to their width need not move.
    """
    if not tiles or not all(isinstance(tile, Tile) for tile in tiles):
        raise KernelError("apply_rows takes a function and then one or more tiles")
    scope, height = scope_of(*tiles), max(tile._shape2d[0] for tile in tiles)
    for tile in tiles:
        if tile._shape2d[0] not in (1, height):
            raise KernelError(f"apply_rows takes tiles of one height, not {tile._shape2d[0]} and {height}")
        if isinstance(tile, RegisterTile):
            check_same_scope(tile, scope)
    held = [declare(x.shape, x.dtype, scope, wide=x.shape[1]).assign(x) if isinstance(x, Formula) else x for x in tiles]
    rows = [[element_variable("x", tile.dtype) for _ in range(tile._shape2d[1])] for tile in held]
    returned = traced_function(function, "the function given to apply_rows()")(*map(list, rows))
    if not isinstance(returned, list | tuple) or not returned:
        raise KernelError("the function given to apply_rows() must return a list of one or more scalars")
    results = tuple(map(scalar, returned))
    if len(kinds := {dtype_of(x) for x in results}) > 1:
        raise KernelError(f"a row's elements must have one dtype, not {' and '.join(sorted(x.name for x in kinds))}")
    result = Registers((height, len(results)), kinds.pop(), current().warps_of(scope))
    traced = Function(tuple(x for row in rows for x in row), results)
    current().add(MapRows(result, tuple(tile._operand for tile in held), traced), [result])
    return RegisterTile(result, scope)
