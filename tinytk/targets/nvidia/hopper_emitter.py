"""Hopper's primitives, and the start of its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp
from tinygrad.uop.ops import Ops

from ...ir.planned import Loading
from ...ir.program import Program
from ...ir.record import Record, group_index
from ...ir.scalar import uop
from ...ir.statements import PassTurn, TakeTurn, walk
from ...ir.variables import ANY_MEMBER, block_index
from ...lowering.emitter import ANY_THREAD, Held, Memory, Rules
from . import ptx
from .lowering import LANES, NvidiaEmitter, moves_as_matrices
from .tensor_maps import TensorMap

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
        self._maps: list[TensorMap] = []
        self.reaches_other_blocks = False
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
        """Its number among the launch's."""
        if description not in self._maps:
            self._maps.append(description)
            self.read_by_host |= description.numbers
        return uop(self._maps.index(description))

    def arrive_in_every_block(self, mbarrier: UOp) -> None:
        """Once for this warp, at that place in each block of the cluster."""
        self.reaches_other_blocks = True
        self.add(ptx.SYNC_WARP())
        with self.only_if(self.lane < self.record.cluster):
            self.add(ptx.REMOTE_ARRIVE(mbarrier, uop(self.lane)))

    def take_turn(self, _: TakeTurn) -> None:
        if self.takes_turns:
            self.add(ptx.BARRIER_SYNC(uop(self.warp // 4 + _TURN_BARRIERS), uop(2 * GROUP)))

    def pass_turn(self, _: PassTurn) -> None:
        if self.takes_turns:
            self.add(ptx.BARRIER_ARRIVE(uop((self.warp // 4 + 1) % self._groups + _TURN_BARRIERS), uop(2 * GROUP)))

    def program(self) -> Program:
        program = super().program()
        return replace(program, maps=tuple(each.for_host(program) for each in self._maps))

    def finish(self) -> None:
        with self.at_start():
            self._start()
        if self.reaches_other_blocks:  # a block's shared memory goes when it does
            with self.only_if(self.any_warp < self.record.warps):
                self.add(ptx.cluster_barrier(self.computing_threads)())

    def _start(self) -> None:
        record = self.record
        if record.cluster > 1:
            self.define(ANY_MEMBER, block_index(record.blocks) % record.cluster)
        if self._maps:
            with self.only_if(ANY_THREAD == 0):
                self.add(*(ptx.PREFETCH_MAP(uop(number)) for number in range(len(self._maps))))
        if self.reaches_other_blocks:
            self.add(ptx.PUBLISH_MBARRIERS())
        if self._has_loader or self.reaches_other_blocks:
            self.add(ptx.PROXY_FENCE(), UOp(Ops.BARRIER))
        if self.reaches_other_blocks:
            self.add(ptx.cluster_barrier(self.threads)())
        if record.is_early:  # in every block, or the next kernel could overtake the one before
            self.add(ptx.AWAIT_EARLIER())
        if self.takes_turns and any(isinstance(statement, TakeTurn) for statement in walk(record.body)):
            with self.only_if(self.any_warp // 4 == self._groups - 1):  # the last group gives the first its turn
                self.add(ptx.BARRIER_ARRIVE(uop(_TURN_BARRIERS), uop(2 * GROUP)))
