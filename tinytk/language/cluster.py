"""Blocks that run each job together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import dtypes

from ..errors import KernelError
from ..ir import uops
from ..ir.scalar import Scalar
from ..ir.statements import Exchange
from ..ir.tiles import Registers
from ..ir.variables import member_index
from .recorder import current
from .scope import equal_share
from .tile import RegisterTile, check_same_scope, declare

_SENDABLE = (dtypes.float32, dtypes.int32, dtypes.uint32, *uops.HALVES)


class Cluster:
    """`ker.cluster`. On a target without clusters it has one block, so divide work with `part` or by `count`."""

    @property
    def count(self) -> int:
        """How many blocks it has."""
        current().warps_of(None)  # so that no later launch() changes the answer
        return current().cluster

    @property
    def index(self) -> Scalar:
        """Which of them this is."""
        return member_index(self.count)

    def part(self, whole: Any) -> Any:
        """This block's equal share of a Span, or of the rows of a global or shared tile."""
        return equal_share(whole, self.index, self.count, "blocks")

    def exchange(self, shares: Sequence[Any]) -> list[Any]:
        """Sends `shares[j]` to block j, and returns what each block sent to this one (all-to-all).

        A share is a register tile, or a tuple of them. Every block must get here equally often.
        """
        if not isinstance(shares, list | tuple) or len(shares) != self.count:
            raise KernelError("exchange() takes a list with a share for each block: ker.cluster.count of them")
        groups = [share if isinstance(share, tuple) else (share,) for share in shares]
        _check_shares(groups)
        if self.count == 1:
            received = [tuple(declare(tile.shape, tile.dtype, None, like=tile).assign(tile) for tile in groups[0])]
        else:
            received = _recorded(groups)
        return [tiles if isinstance(shares[0], tuple) else tiles[0] for tiles in received]


def _check_shares(groups: Sequence[tuple[Any, ...]]) -> None:
    for tile in (tile for group in groups for tile in group):
        if not isinstance(tile, RegisterTile):
            raise KernelError(f"exchange() sends register tiles, not {type(tile).__name__}")
        if tile.dtype not in _SENDABLE:
            raise KernelError(f"exchange() sends 32-bit numbers and 16-bit floats, not {tile.dtype}")
        check_same_scope(tile, None)
    if not groups[0] or len({tuple((tile.shape, tile.dtype) for tile in group) for group in groups}) > 1:
        raise KernelError("the shares of an exchange() must have at least one tile, and the same shapes and dtypes")


def _recorded(groups: Sequence[tuple[RegisterTile, ...]]) -> list[tuple[RegisterTile, ...]]:
    tiles = tuple(tile._value for group in groups for tile in group)
    results = tuple(Registers(tile.shape, tile.dtype, tile.warps) for tile in tiles)
    current().add(Exchange(results, tiles), results)
    received, size = [RegisterTile(result, None) for result in results], len(groups[0])
    return [tuple(received[first : first + size]) for first in range(0, len(received), size)]
