"""What a target is, and the portable half of turning tile ops into statements. A family overrides what its hardware does better."""
from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NoReturn

from tinygrad import dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.uop.ops import Ops, UOp

from .. import ir
from ..errors import KernelError, author_line
from ..language import transfer
from ..language.block import Block
from ..language.flow import let
from ..language.layout import Layout
from ..language.scalar import Scalar, assume, float_op, scalar, uop, where
from ..trace import Program, Role, Statement, Trace, emit
from . import arena
from .carriers import Carrier, CopyWhenTaken

if TYPE_CHECKING:
    from ..language.global_memory import Global
    from ..language.memory import MemoryTile
    from ..language.registers import RegisterTile
    from ..language.scope import Scope
    from ..language.shared_memory import SharedTile
    from ..language.streams import Stream
    from .render import Renderer

MAX_THREADS = 1024


@dataclass(frozen=True)
class Target:
    """A kind of hardware, and the limits from which a kernel picks its tile sizes."""
    name: str
    shared_bytes: int
    multiprocessors: int
    lanes: int  # threads in a warp
    registers: int  # 32-bit registers that one thread may have
    _backend: type[Backend] = field(repr=False)
    _arch: str = field(default="", repr=False)  # what the compiler is told
    simulated: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.lanes > 1

    @property
    def overlaps_products(self) -> bool:
        """Whether `mma` runs in the background, reading shared tiles directly."""
        return self._backend.overlaps_products

    @property
    def loads_ahead(self) -> bool:
        """Whether streams load in the background. That converts nothing, and needs rows at multiples of 16 bytes."""
        return self.name.startswith("sm")

    @property
    def atomic_axis(self) -> int:
        """The axis of a product's result that should be adjacent in memory, for the fastest `atomic_add`."""
        return 0 if self.loads_ahead and not self.overlaps_products else 1

    def operand_dtype(self, *given: DType) -> DType:
        """The dtype in which `mma` should multiply tensors of the given dtypes.

        On a GPU that is float16 if it is the only 16-bit dtype among them, and otherwise bfloat16. The CPU rounds nothing.
        """
        if not self.is_gpu:
            return dtypes.float32
        return dtypes.float16 if dtypes.float16 in given and dtypes.bfloat16 not in given else dtypes.bfloat16


@dataclass(frozen=True)
class Plan:
    """Choices that are known to be right only at the end of a trace."""
    choice: int = 0  # among the author's tile sizes
    frugal: bool = False  # temporary tiles have one copy each, and share bytes
    staged: bool = True  # whether stores may pass through shared memory, which only buys speed
    ordered: frozenset[UOp] = frozenset()  # outputs that are touched more than once, whose stores must not run in the background


class Replan(BaseException):
    """Starts the trace again. It passes through the author's `except Exception`."""

    def __init__(self, plan: Plan):
        self.plan = plan


class Backend:
    """The state of one trace."""
    fragment: ClassVar[Layout]  # of a 16 x 16 tile in one warp: a product's result, and its left operand
    row_padding: ClassVar[int] = 0  # the bytes after each row of a shared tile that keep its columns off one bank; with none, a swizzle does
    renderer: ClassVar[type[Renderer]]
    overlaps_products: ClassVar[bool] = False
    has_loader: ClassVar[bool] = False

    def __init__(self, target: Target, plan: Plan, outputs: frozenset[UOp]):
        self.target, self.plan, self.outputs = target, plan, outputs
        self.trace, self.block = Trace(), Block()
        self.blocks, self.occupancy, self.persistent, self.stages_stores = 1, 1, False, False
        self.scratch, self.scratch_bytes = ir.buffer("tinytk_scratch", 1, dtypes.uint8, -1, AddrSpace.GLOBAL), 0
        self._warps: int | None = None
        self._has_grid = False
        self._choices: int | None = None
        self._allocations: list[arena.Allocation] = []

    @staticmethod
    def compile(source: str, target: Target) -> bytes:
        raise NotImplementedError

    @staticmethod
    def compiler(target: Target) -> str:
        """Its name, for people."""
        raise NotImplementedError

    @staticmethod
    def usage(source: str, target: Target) -> tuple[int | None, int | None]:
        """The registers of one thread and the bytes that it spills, if the compiler tells."""
        return None, None

    @classmethod
    def binary(cls, source: str, target: Target, device: str) -> bytes:
        """What the PROGRAM holds. It may stand for a compilation that `load` will wait for."""
        return cls.compile(source, target)

    @staticmethod
    def load(built: UOp, shared_bytes: int, target: Target, device: str) -> object | None:
        """The loaded program, if tinygrad's own way of loading it would not do."""
        return None

    # ---- the launch ----

    def configure(self, warps: int, occupancy: int) -> None:
        if self._warps is not None or self._has_grid:
            raise KernelError("launch() must come once, before anything else in the kernel")
        if warps * self.target.lanes > MAX_THREADS:
            raise KernelError(f"{warps} warps are more than the {MAX_THREADS} threads that a block can have")
        self._warps, self.occupancy = (warps, occupancy) if self.target.is_gpu else (1, 1)

    @property
    def warps(self) -> int:
        self._warps = self._warps or (4 if self.target.is_gpu else 1)
        return self._warps

    @property
    def computing_threads(self) -> int:
        return self.warps * self.target.lanes

    @property
    def any_thread(self) -> Scalar:
        """The index in the block, loading warps included."""
        return Scalar(UOp.special(MAX_THREADS, "lidx0", dtypes.int32), 0, MAX_THREADS - 1)

    @property
    def thread(self) -> Scalar:
        return assume(self.any_thread, 0, self.computing_threads - 1)

    @functools.cached_property
    def any_warp(self) -> Scalar:
        with self.trace.at_start():
            return let(Scalar(self.uniform(uop(self.any_thread // self.target.lanes)), 0, MAX_THREADS), "warp")

    @property
    def warp(self) -> Scalar:
        return self.any_warp % self.warps if self.warps > 1 else scalar(0)

    @property
    def block_index(self) -> Scalar:
        return Scalar(UOp.special(self.blocks, "gidx0", dtypes.int32), 0, self.blocks - 1) if self.blocks > 1 else scalar(0)

    def start_grid(self, jobs: int, persistent: bool) -> int:
        if self._has_grid or self.trace.open:
            raise KernelError("a kernel has one work() loop, outside any other loop or branch")
        self._has_grid, self.persistent = True, persistent
        self.blocks = max(min(jobs, self.most_blocks(persistent)), 1)
        return self.blocks

    def most_blocks(self, persistent: bool) -> int:
        return 2**31 // self.computing_threads - 1

    def choose(self, count: int) -> int:
        if self._choices is not None or self._warps is not None:
            raise KernelError("choose() must come once, before launch() and any tile")
        self._choices = count
        return self.plan.choice

    def allocate_shared(self, size: int, alignment: int, reusable: bool = False) -> UOp:
        memory = ir.buffer("shared", -(-size // alignment) * alignment, dtypes.uint8, self.trace.tick(), AddrSpace.LOCAL)
        self._allocations.append(arena.Allocation(memory, alignment, author_line(), reusable and self.plan.frugal))
        if sum(allocation.size for allocation in self._allocations if not allocation.reusable) > self.shared_budget:
            self._shrink()
        return memory

    @property
    def shared_budget(self) -> int:
        """Blocks that share a multiprocessor share its memory, and each costs a kilobyte of it."""
        return (self.target.shared_bytes + 1024) // self.occupancy - 1024

    def _shrink(self) -> NoReturn:
        if not self.plan.frugal:
            raise Replan(replace(self.plan, frugal=True))
        if self.stages_stores:
            raise Replan(replace(self.plan, staged=False))
        if self.plan.choice + 1 < (self._choices or 1):
            raise Replan(Plan(choice=self.plan.choice + 1))
        sizes = ((last, arena.extent(arena.place(self._allocations[:i + 1], self.trace))) for i, last in enumerate(self._allocations))
        culprit, needed = next((last, size) for last, size in sizes if size > self.shared_budget)
        raise KernelError(f"this brings shared memory to {needed} bytes, and a block has {self.shared_budget} on {self.target.name}", culprit.where)

    def finish(self, name: str, params: tuple[UOp, ...]) -> Program:
        self.trace.check_closed()
        statements, threads = self.assemble()
        scratch, offsets = (self.scratch,) if self.scratch_bytes else (), arena.place(self._allocations, self.trace)
        if (total := arena.extent(offsets)) > self.shared_budget:
            self._shrink()
        return Program(name, params + scratch, self.outputs | set(scratch), statements, offsets, total, self.blocks, threads,
                       self.computing_threads, self.occupancy, self.scratch_bytes)

    def assemble(self) -> tuple[list[Statement], int]:
        """The whole kernel, and the threads of a block."""
        return self.trace.prologue + self.trace.for_role(Role.COMPUTE), self.computing_threads

    def statement(self, op: UOp, body: list[Statement]) -> Statement:
        return Statement(op, author_line(), Role.BOTH, body)

    # ---- lanes and numbers ----

    def uniform(self, value: UOp) -> UOp:
        """Tells the compiler that all lanes of a warp agree on `value`."""
        return value

    def shuffle(self, value: UOp, lane_bits: int) -> UOp:
        """`value` from the lane whose index differs in `lane_bits`."""
        raise NotImplementedError

    def exp2(self, x: Scalar) -> Scalar:
        return float_op(Ops.EXP2, x)

    def log2(self, x: Scalar) -> Scalar:
        return float_op(Ops.LOG2, x)

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        """Two floats, rounded to the nearest even 16-bit float, in one uint32."""
        first, second = (self._round(uop(x, dtypes.float32), dtype) for x in (low, high))
        return first | (second << _unsigned(16))

    def unpack(self, word: UOp, half: Scalar, dtype: DType) -> Scalar:
        if dtype == dtypes.bfloat16:
            return where(half == 0, *(Scalar(ir.bitcast(x, dtypes.float32)) for x in (word << _unsigned(16), word & _unsigned(0xFFFF0000))))
        return Scalar(self.widen_half(ir.cast(word >> uop(half * 16, dtypes.uint32), dtypes.uint16)))

    def widen_half(self, bits: UOp) -> UOp:
        return ir.cast(ir.bitcast(bits, dtypes.float16), dtypes.float32)

    def _round(self, value: UOp, dtype: DType) -> UOp:
        if dtype == dtypes.float16:
            return ir.cast(ir.bitcast(UOp(Ops.CAST, dtype, (value,), dtype), dtypes.uint16), dtypes.uint32)
        bits = ir.bitcast(value, dtypes.uint32)
        rounded = (bits + _unsigned(0x7FFF) + ((bits >> _unsigned(16)) & _unsigned(1))) >> _unsigned(16)
        return UOp(Ops.WHERE, dtypes.uint32, (UOp(Ops.CMPEQ, src=(value, value)), rounded, _unsigned(0x7FC0)))

    # ---- memory ----

    def barrier(self, scope: Scope) -> None:
        raise NotImplementedError

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        raise NotImplementedError

    def pointer(self, memory: UOp, offset: Scalar, split: Callable[[], tuple[Scalar, Scalar]]) -> UOp:
        """`split` gives the same offset as a run-time term that many accesses have in common, and a constant."""
        return ir.pointer(memory, offset._uop)

    def carrier(self, stream: Stream) -> Carrier:
        return CopyWhenTaken(stream)

    def load_fragments(self, source: MemoryTile, scope: Scope, layout: Layout) -> RegisterTile | None:
        """Loads with a special instruction, if there is one for this layout."""
        return None

    def store_fragments(self, target: MemoryTile, tile: RegisterTile) -> bool:
        return False

    def store_global(self, target: Global, tile: RegisterTile, add: bool) -> None:
        transfer.store(target, tile, add)

    def publish_shared(self, tile: SharedTile) -> None:
        """Follows ordinary stores to shared memory that other engines may read."""

    def note_access(self, memory: UOp) -> None:
        """Called for each place in the kernel that touches a tensor."""

    # ---- products ----

    def mma(self, result: RegisterTile, a: RegisterTile | SharedTile, b: RegisterTile | SharedTile, accumulate: bool) -> RegisterTile:
        raise NotImplementedError

    def finish_products(self, memory: UOp | None = None, overwrite: bool = False) -> None:
        """Waits for background products that write `memory`; with `overwrite`, also those that read it; with no memory, all."""

    def region(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the body of an author's loop or branch."""
        return contextlib.nullcontext()

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _unsigned(value: int) -> UOp:
    return ir.const(value, dtypes.uint32)


def block_barrier() -> None:
    emit(UOp(Ops.BARRIER))
