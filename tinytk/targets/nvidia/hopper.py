"""Hopper (sm_90): warpgroup products, the tensor copy engine, a loading warpgroup and persistent blocks."""

from __future__ import annotations

from dataclasses import replace

from tinygrad import dtypes
from tinygrad.uop.ops import Ops

from ...ir import planned, statements, uops
from ...ir.planned import Reserve
from ...ir.record import Record
from ...ir.scalar import Scalar
from ...ir.shared import Allocation
from ...ir.statements import Open, Statement, Store
from ...ir.target import Target
from ...ir.tensors import GlobalWindow
from ...lowering import fragments, rules
from ...lowering.rules import COMMON
from ...passes.hardware import Hardware
from ...passes.rewriter import Rewriter
from ...passes.shared_memory import Plan
from ..family import Family
from . import copies, exchange, loader, ptx, staging, wgmma
from .hopper_emitter import HopperEmitter
from .lowering import FRAGMENT_LAYOUT, LANES, reserve_mbarriers
from .nvrtc import NVRTC
from .render import CUDARenderer


class _CopyEngine(Rewriter):
    """Chooses the stores that the engine makes, and reserves what loads, stores and exchanges need."""

    def __init__(self, record: Record, plan: Plan):
        super().__init__()
        self._record = record
        self._may_stage = staging.touched_once(record) if plan.staged and record.persistent else set()
        self._has_staging = False

    def visit(self, statement: Statement) -> None:
        if isinstance(statement, Open):
            queue = statement.queue
            self.add(reserve_mbarriers((queue, "full"), queue.stages))
            self.add(reserve_mbarriers((queue, "free"), queue.stages))
        if isinstance(statement, statements.Exchange):
            for reservation in exchange.reservations(self._record, statement):
                self.add(reservation)
        super().visit(self._staged(statement) if isinstance(statement, Store) else statement)

    def end_body(self) -> None:
        if not self.enclosing and self._has_staging:
            self.add(staging.DrainStores())

    def _staged(self, store: Store) -> Statement:
        target = store.target
        if not isinstance(target, GlobalWindow) or target.tensor not in self._may_stage:
            return store
        if store.atomic and (store.atomic != "add" or target.stored != dtypes.float32):
            return store
        if staging.store_boxes(self._record, target, store.tile) is None:
            return store
        if not self._has_staging:
            self._has_staging = True
            self.add(Reserve(staging.OWNER, Allocation(self._record.warps * staging.WARP_BYTES, 1024)))
        overwrites = not store.atomic and staging.may_repeat(target, self.enclosing)
        return staging.StagedStore(target, store.tile, store.atomic, overwrites)


def _reserve(record: Record, plan: Plan) -> Record:
    return copies.with_waits(replace(record, body=_CopyEngine(record, plan).rewrite(record.body)))


def _loop(code: HopperEmitter, loop: statements.Loop) -> None:
    """ptxas would compute the count from the launch's numbers again in every turn, while the tensor cores wait."""
    count = loop.index.src[0]
    if count.op is Ops.LOAD and any(isinstance(statement, planned.StartProduct) for statement in loop.body):
        code.assign(Scalar(count), Scalar(code.uniform(count)))
    rules.loop(code, loop)


def _proxy_fence(code: HopperEmitter, statement: planned.ProxyFence) -> None:
    code.add(ptx.PROXY_FENCE())


_TARGET = Target(
    "sm_90",
    shared_bytes=227 * 1024,
    multiprocessors=132,
    lanes=LANES,
    registers=255,
    arch="sm_90a",
    overlaps_products=True,
    loads_ahead=True,
    starts_early=True,
    cluster_blocks=8,
    native_operands=(dtypes.float32, dtypes.int8, *uops.FP8),
)

FAMILY = Family(
    targets=(_TARGET,),
    hardware=Hardware(FRAGMENT_LAYOUT, has_loader=True, rounds_fp8_sums=True),
    emitter=HopperEmitter,
    rules={
        **COMMON,
        statements.Loop: _loop,
        statements.Product: fragments.multiply,
        planned.StartProduct: wgmma.start,
        planned.WaitForProducts: wgmma.wait,
        planned.ProxyFence: _proxy_fence,
        **copies.RULES,
        statements.TakeTurn: HopperEmitter.take_turn,
        statements.PassTurn: HopperEmitter.pass_turn,
        planned.Loading: loader.loading,
        planned.Computing: loader.computing,
        statements.Open: loader.open_queue,
        planned.Meet: loader.meet,
        planned.Fill: loader.fill,
        statements.Take: loader.take,
        statements.Release: loader.release,
        statements.Exchange: exchange.exchange,
        staging.StagedStore: staging.store,
        staging.DrainStores: staging.drain,
    },
    renderer=CUDARenderer,
    compiler=NVRTC(),
    reserve=_reserve,
    in_background=wgmma.suits,
)

# GeForce Blackwell has the copy engine, but not the warpgroup products.
WITHOUT_WGMMA = replace(
    FAMILY,
    targets=(
        replace(
            _TARGET,
            name="sm_120-tma",
            shared_bytes=99 * 1024,
            multiprocessors=108,
            arch="sm_120a",
            overlaps_products=False,
            starts_early=False,
            cluster_blocks=1,
        ),
    ),
    hardware=replace(FAMILY.hardware, rounds_fp8_sums=False),
    in_background=lambda record, product: False,
)
