"""Hopper (sm_90): warpgroup products, the tensor copy engine, a loading warpgroup and persistent blocks."""
from __future__ import annotations

import contextlib
import functools
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp

from .. import ir
from ..errors import KernelError
from ..language import transfer
from ..language.flow import only_if
from ..language.registers import RegisterTile
from ..language.scalar import Scalar, uop
from ..language.shared_memory import SharedTile
from ..trace import Role, Statement, emit
from . import ptx, staging
from .base import MAX_THREADS, Plan, Replan, Target, block_barrier
from .carriers import Carrier
from .loader import GROUP, LoadingWarps
from .nvidia import LANES, Nvidia
from .tensor_maps import MAP_BYTES, TensorMap
from .wgmma import Products

if TYPE_CHECKING:
    from ..language.global_memory import Global
    from ..language.memory import MemoryTile
    from ..language.scope import Scope
    from ..language.streams import Stream

MULTIPROCESSOR_REGISTERS = 2**16
_BLOCK_BARRIER, _GROUP_BARRIERS, _TURN_BARRIERS, _MOST_TURNS = 1, 2, 10, 6  # the hardware has 16, and 0 is __syncthreads


class Hopper(Nvidia):
    overlaps_products = has_loader = True

    def __init__(self, target: Target, plan: Plan, outputs: frozenset[UOp]):
        super().__init__(target, plan, outputs)
        self.products = Products(self)
        self.carriers: list[LoadingWarps] = []
        self._maps: dict[TensorMap, tuple[UOp, UOp]] = {}
        self._accesses: Tally[UOp] = Tally()
        self._staged: set[UOp] = set()
        self._summed: set[UOp] = set()
        self._takes_turns = False

    def most_blocks(self, persistent: bool) -> int:
        return self.target.multiprocessors * self.occupancy if persistent else super().most_blocks(persistent)

    def barrier(self, scope: Scope) -> None:
        if scope._warps == 1:
            emit(ptx.SYNC_WARP())
        else:  # a named barrier leaves the loading warps out
            emit(ptx.BARRIER_SYNC(uop(_BLOCK_BARRIER if scope.count == 1 else scope.index + _GROUP_BARRIERS), uop(scope._threads)))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        groups, group = self.warps // 4, self.warp // 4
        if self.warps % 4 or not 2 <= groups <= _MOST_TURNS:
            yield
            return
        self._takes_turns = True
        emit(ptx.BARRIER_SYNC(uop(group + _TURN_BARRIERS), uop(2 * GROUP)))
        yield
        emit(ptx.BARRIER_ARRIVE(uop((group + 1) % groups + _TURN_BARRIERS), uop(2 * GROUP)))

    # ---- products ----

    def mma(self, result: RegisterTile, a: RegisterTile | SharedTile, b: RegisterTile | SharedTile, accumulate: bool) -> RegisterTile:
        a, b = self.operands(result, a, b)
        return result if self.products.start(result, a, b, accumulate) else super().mma(result, a, b, accumulate)

    def finish_products(self, memory: UOp | None = None, overwrite: bool = False) -> None:
        self.products.finish(memory, overwrite)

    def region(self) -> contextlib.AbstractContextManager[None]:
        return self.products.region()

    # ---- memory ----

    def carrier(self, stream: Stream) -> Carrier:
        with self.trace.running_on(Role.LOADER):
            self.carriers.append(LoadingWarps(stream, self))
        return self.carriers[-1]

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        emit(ptx.atomic_add(len(values))(target, *values))

    def publish_shared(self, tile: SharedTile) -> None:
        if tile.dtype in ir.HALVES:
            emit(ptx.PROXY_FENCE())

    def note_access(self, memory: UOp) -> None:
        self._accesses[memory] += 1

    def store_fragments(self, target: MemoryTile, tile: RegisterTile) -> bool:
        layout = tile._layout
        if not self._moves_as_matrices(target, layout) or layout.has_copies(tile._scope._threads):
            return False
        assert isinstance(target, SharedTile)
        for r, c, address in self._matrices(target, tile):
            words = [transfer.words_of(tile, r + down, c + across, 2, target.dtype)[0] for across in (0, 2) for down in (0, 1)]
            emit(ptx.store_matrices(target._transposed)(address, *words))
        return True

    def store_global(self, target: Global, tile: RegisterTile, add: bool) -> None:
        staged = self.persistent and self.plan.staged and target._memory not in self.plan.ordered
        before = self._accesses[target._memory]
        if staged and staging.store(self, target, tile, add):
            self._staged.add(target._memory)
        else:
            super().store_global(target, tile, add)
        if add:  # sums need no order among themselves, so all count as one access
            self._accesses[target._memory] = before + (target._memory not in self._summed)
            self._summed.add(target._memory)

    @functools.cached_property
    def staging_memory(self) -> UOp:
        self.stages_stores = True
        return self.allocate_shared(self.warps * staging.WARP_BYTES, 1024)

    def tensor_map(self, description: TensorMap) -> UOp:
        """A pointer to this block's copy."""
        if description not in self._maps:
            with self.trace.at_start():
                cell = ir.pointer(self.trace.registers("map", 1, dtypes.int64), uop(0))
            published = ir.pointer(self.scratch, ir.load(cell, dtypes.int64)[0])
            self._maps[description] = published, ir.pointer(self.allocate_shared(MAP_BYTES, MAP_BYTES), uop(0))
        return self._maps[description][0]

    # ---- putting the roles together ----

    def assemble(self) -> tuple[list[Statement], int]:
        if reused := {memory for memory in self._staged if self._accesses[memory] > 1}:
            raise Replan(replace(self.plan, ordered=self.plan.ordered | reused))
        self.finish_products()
        if self._staged:
            emit(ptx.bulk_wait(reads_only=True)())  # shared memory goes when the block does
        computing = self.computing_threads
        if (threads := computing + GROUP * bool(self.carriers)) > MAX_THREADS:
            raise KernelError(f"{self.warps} warps leave no room for the 4 that load a stream")
        is_loader, self.scratch_bytes = self.any_warp >= self.warps, self.blocks * len(self._maps) * MAP_BYTES
        with self.trace.at_start():
            for number, (description, (published, draft)) in enumerate(self._maps.items()):
                emit(ir.store(published.src[1].src[0], [uop((self.block_index * len(self._maps) + number) * MAP_BYTES, dtypes.int64)]))
                with only_if(self.any_warp == number % (threads // LANES)):
                    description.build(published, draft, self.lane)
            if self._maps or self._has_mbarriers:
                emit(ptx.PROXY_FENCE())
                block_barrier()
            if self._takes_turns:
                with only_if(self.any_warp // 4 == self.warps // 4 - 1):
                    emit(ptx.BARRIER_ARRIVE(uop(_TURN_BARRIERS), uop(2 * GROUP)))
        body = self.trace.for_role(Role.COMPUTE)
        if self.carriers:
            loading = self.trace.for_role(Role.LOADER)
            if all(carrier.by_engine for carrier in self.carriers):
                loading = [self._branch(self.any_warp == self.warps, loading)]
            fewer, more = self._register_shares(threads)
            body = [self._branch(is_loader, [*fewer, *loading, self.statement(ptx.EXIT(), [])]), self._branch(~is_loader, more + body)]
        return self.trace.prologue + body, threads

    def _branch(self, condition: Scalar, body: list[Statement]) -> Statement:
        return self.statement(UOp(Ops.IF, src=(condition._uop,)), body)

    def _register_shares(self, threads: int) -> tuple[list[Statement], list[Statement]]:
        """The loading warps give their registers to the others."""
        at_launch = MULTIPROCESSOR_REGISTERS // (threads * self.occupancy) // 8 * 8
        loader = 24 if all(carrier.by_engine for carrier in self.carriers) else 40
        others = min((at_launch * threads - loader * GROUP) // self.computing_threads // 8 * 8, 240)
        if self.warps % 4 or others <= at_launch:
            return [], []
        return [self.statement(ptx.set_registers("dec", loader)(), [])], [self.statement(ptx.set_registers("inc", others)(), [])]


TARGET = Target("sm_90", shared_bytes=227 * 1024, multiprocessors=132, lanes=LANES, registers=255, _backend=Hopper, _arch="sm_90a")
