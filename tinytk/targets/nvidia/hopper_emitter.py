"""Hopper's primitives, and the start of its kernels."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import Ops

from ...ir import uops
from ...ir.planned import Loading
from ...ir.record import Record, group_index
from ...ir.scalar import expression, uop
from ...ir.statements import PassTurn, TakeTurn, walk
from ...ir.variables import block_index, variable
from ...lowering.emitter import Held, Memory, Rules
from . import ptx
from .lowering import LANES, NvidiaEmitter, moves_as_matrices
from .tensor_maps import MAP_BYTES, TensorMap

GROUP = 4 * LANES  # the threads of a warpgroup

# The hardware has 16 named barriers, and 0 is __syncthreads.
_BLOCK_BARRIER, _GROUP_BARRIERS, _TURN_BARRIERS = 1, 2, 10
MEETING_BARRIER = 9  # of an eighth group, which a block with loading warps has no room for
_MOST_TURNS = 16 - _TURN_BARRIERS


class HopperEmitter(NvidiaEmitter):
    def __init__(self, record: Record, rules: Rules):
        super().__init__(record, rules)
        self._has_loader = any(isinstance(statement, Loading) for statement in record.body)
        self.threads += GROUP * self._has_loader
        maps = [owner for owner in record.allocations if isinstance(owner, TensorMap)]
        self._map_offsets = {each: variable("map", dtypes.int64) for each in maps}
        if maps:
            size = record.blocks * len(maps) * MAP_BYTES
            self.scratch = uops.buffer("tinytk_scratch", size, dtypes.uint8, AddrSpace.GLOBAL)
        self._groups = record.warps // 4
        self.takes_turns = record.warps % 4 == 0 and 2 <= self._groups <= _MOST_TURNS

    def barrier(self, warps: int) -> None:
        """A named barrier leaves the loading warps out."""
        if warps == 1:
            self.add(ptx.SYNC_WARP())
        elif warps == self.record.warps:
            self.add(ptx.BARRIER_SYNC(uop(_BLOCK_BARRIER), uop(warps * LANES)))
        else:
            self.add(ptx.BARRIER_SYNC(uop(group_index(warps, self.record.warps) + _GROUP_BARRIERS), uop(warps * LANES)))

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        self.add(ptx.atomic_add(len(values))(target, *values))

    def store_fragments(self, target: Memory, tile: Held) -> bool:
        if not moves_as_matrices(target, tile.layout) or tile.layout.has_copies(tile.threads):
            return False
        for r, c, address in self.matrices(target, tile):
            words = [tile.words_as(target.dtype, r + down, c + across, 2)[0] for across in (0, 2) for down in (0, 1)]
            self.add(ptx.store_matrices(target.transposed)(address, *words))
        return True

    def tensor_map(self, description: TensorMap) -> UOp:
        """A pointer to this block's copy."""
        assert self.scratch is not None
        return uops.pointer(self.scratch, expression(self._map_offsets[description]))

    def take_turn(self, _: TakeTurn) -> None:
        if self.takes_turns:
            self.add(ptx.BARRIER_SYNC(uop(self.warp // 4 + _TURN_BARRIERS), uop(2 * GROUP)))

    def pass_turn(self, _: PassTurn) -> None:
        if self.takes_turns:
            self.add(ptx.BARRIER_ARRIVE(uop((self.warp // 4 + 1) % self._groups + _TURN_BARRIERS), uop(2 * GROUP)))

    def finish(self) -> None:
        with self.at_start():
            if self.record.is_early:  # in every block, or the next kernel could overtake the one before
                self.add(ptx.AWAIT_EARLIER())
            self._build_tensor_maps()
            if self._map_offsets or self._has_loader:
                self.add(ptx.PROXY_FENCE(), UOp(Ops.BARRIER))
            if self.takes_turns and any(isinstance(statement, TakeTurn) for statement in walk(self.record.body)):
                with self.only_if(self.any_warp // 4 == self._groups - 1):  # the last group gives the first its turn
                    self.add(ptx.BARRIER_ARRIVE(uop(_TURN_BARRIERS), uop(2 * GROUP)))

    def _build_tensor_maps(self) -> None:
        first = block_index(self.record.blocks) * len(self._map_offsets)
        for number, (description, offset) in enumerate(self._map_offsets.items()):
            self.define(offset, (first + number) * MAP_BYTES)
            with self.only_if(self.any_warp == number % (self.threads // LANES)):
                description.build(self, self.tensor_map(description))
