"""NVIDIA from sm_80 on: mma.sync, ldmatrix and cp.async. Hopper builds on this."""
from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tinygrad import Context, Device, dtypes
from tinygrad.dtype import DType
from tinygrad.uop.ops import AxisType, Ops, UOp

from .. import ir
from ..language import transfer
from ..language.flow import at_once, in_turn, loop, only_if
from ..language.layout import Axis, Digit, Layout
from ..language.registers import RegisterTile
from ..language.scalar import Int, Scalar, divides, known, uop, where
from ..language.shared_memory import SharedTile
from ..trace import Statement, emit
from . import nvrtc, ptx
from .base import Target, block_barrier
from .fragments import Fragment, FragmentBackend
from .render import Renderer

if TYPE_CHECKING:
    from ..language.global_memory import Global
    from ..language.memory import MemoryTile
    from ..language.scope import Scope

LANES = 32
STATIC_SHARED_BYTES = 48 * 1024


def _approximate(function: str) -> str:
    return f'FUNCTION float {function}(float x) {{ float y; asm("{function.rstrip("_")}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }}\n'


def _pack(kind: str) -> str:
    return (f"FUNCTION u32 pack_{kind}(float low, float high) "
            f'{{ u32 y; asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; }}\n')


_APPROXIMATE = {Ops.EXP2: "ex2_", Ops.LOG2: "lg2_", Ops.RECIPROCAL: "rcp_", Ops.SQRT: "sqrt_"}


def _is_dynamic(shared_bytes: int, target: Target) -> bool:
    """Beyond 48 KB only the chip-specific architectures take static shared memory. Elsewhere the launch must ask for it."""
    return shared_bytes > STATIC_SHARED_BYTES and not target._arch.endswith("a")


class _LoadedOnUse:
    """Stands for tinygrad's CUDAProgram, so that nothing waits for the compiler until the kernel runs."""

    def __init__(self, built: UOp, dynamic_bytes: int, device: str):
        self._built, self._dynamic_bytes, self._device = built, dynamic_bytes, device

    @functools.cached_property
    def _loaded(self) -> Any:
        from tinygrad.runtime.ops_cuda import CUDAProgram
        elf = replace(self._built.to_elf(), lib=self._built.src[-1].arg.cubin())
        with Context(ALLOW_DEVICE_USAGE=1, DEBUG=0):
            return CUDAProgram(Device[self._device], elf, smem=self._dynamic_bytes)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaded, name)

    def __call__(self, *buffers: Any, **launch: Any) -> Any:
        return self._loaded(*buffers, **launch)


class CUDARenderer(Renderer):
    preamble = (Renderer.preamble + "#define FUNCTION __device__ __forceinline__\n"
                + "".join(map(_approximate, _APPROXIMATE.values())) + _pack("f16") + _pack("bf16")
                + 'FUNCTION float widen_half(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }\n'
                + 'FUNCTION int at_least_zero(int x) { int s; asm("shr.s32 %0, %1, 31;" : "=r"(s) : "r"(x)); return x & ~s; }\n'
                + "FUNCTION u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }\n"
                + 'FUNCTION u8* opaque(u8* p) { u32 x = shared_address(p); asm("" : "+r"(x)); return (u8*)__cvta_shared_to_generic(x); }\n'
                + "template <class To, class From> FUNCTION To bit_cast(From x) { union { From f; To t; } u; u.f = x; return u.t; }\n")
    code_for_op = {**Renderer.code_for_op, Ops.MAX: lambda a, b, dtype: f"fmaxf({a},{b})",
                   **{op: lambda x, dtype, name=name: f"{name}({x})" for op, name in _APPROXIMATE.items()}}
    builtins = {"gidx0": "((int)blockIdx.x)", "lidx0": "((int)threadIdx.x)"}
    barrier = "__syncthreads();"
    infinity, nan = "__int_as_float(0x7f800000)", "__int_as_float(0x7fffffff)"

    def signature(self) -> str:
        return f'extern "C" __global__ void __launch_bounds__({self.program.threads}, {self.program.occupancy})'

    def _text(self, u: UOp) -> str:
        if u.op is Ops.INDEX and u.src[1].op is Ops.ADD and (common := u.src[1].src[0]).arg == ptx.COMMON_OFFSET:
            return f"({'opaque' * (u.src[0].op is Ops.BUFFER)}({self[u.src[0]]}+{self[common]})+{self[u.src[1].src[1]]})"
        # ptxas 13.0 fuses max(min(x, n), 0) and a comparison with n into one instruction, and gets the comparison wrong.
        is_maximum = u.op is Ops.WHERE and u.dtype == dtypes.int32 and u.src[0].op is Ops.CMPLT and u.src[0].src == (u.src[2], u.src[1])
        if is_maximum and uop(0) in u.src[1:]:
            return f"at_least_zero({self[u.src[2] if u.src[1] is uop(0) else u.src[1]]})"
        return super()._text(u)

    def shared_declaration(self) -> str:
        dynamic = _is_dynamic(self.program.shared_bytes, self.kernel_target)
        return "extern __shared__ __align__(1024) u8 shared[];" if dynamic else f"__shared__ __align__(1024) u8 shared[{self.program.shared_bytes}];"

    def vector_definition(self, name: str, element: str, count: int, size: int) -> str:
        return f"struct __align__({size}) {name} {{ {element} {', '.join(f'x{i}' for i in range(count))}; }};"

    def lane(self, vector: str, index: int) -> str:
        return f"{vector}.x{index}"

    def vector(self, name: str, values: list[str]) -> str:
        return f"{name}{{{', '.join(values)}}}"

    def bitcast(self, name: str, value: str) -> str:
        return f"bit_cast<{name}>({value})"


class Nvidia(FragmentBackend):
    fragment = right_fragment = Layout(Axis.of(Digit(8, 4), Digit(2)), Axis.of(Digit(2), Digit(4, 1), Digit(2)))
    renderer = CUDARenderer
    _has_mbarriers = False

    @staticmethod
    def compile(source: str, target: Target) -> bytes:
        return nvrtc.compile_cached(source, target._arch)

    @staticmethod
    def compiler(target: Target) -> str:
        return f"NVRTC {'.'.join(map(str, nvrtc.version()))}"

    @staticmethod
    def usage(source: str, target: Target) -> tuple[int, int]:
        return nvrtc.usage(nvrtc.build(source, target._arch)[1])

    @classmethod
    def binary(cls, source: str, target: Target, device: str) -> bytes:
        return nvrtc.Compilation(source, target._arch) if device.startswith("CUDA") else cls.compile(source, target)

    @staticmethod
    def load(built: UOp, shared_bytes: int, target: Target, device: str) -> object | None:
        return _LoadedOnUse(built, shared_bytes * _is_dynamic(shared_bytes, target), device) if device.startswith("CUDA") else None

    @property
    def lane(self) -> Scalar:
        return self.any_thread % LANES

    def uniform(self, value: UOp) -> UOp:
        return ptx.UNIFORM(value, dtype=value.dtype)

    def shuffle(self, value: UOp, lane_bits: int) -> UOp:
        return ptx.SHUFFLE(value, uop(lane_bits), dtype=value.dtype)

    def pack(self, low: Scalar, high: Scalar, dtype: DType) -> UOp:
        return ptx.pack(dtype)(uop(low, dtypes.float32), uop(high, dtypes.float32), dtype=dtypes.uint32)

    def widen_half(self, bits: UOp) -> UOp:
        return ptx.WIDEN_HALF(bits, dtype=dtypes.float32)

    def barrier(self, scope: Scope) -> None:
        emit(ptx.SYNC_WARP()) if scope._warps == 1 else block_barrier()

    def atomic_add(self, target: UOp, values: Sequence[UOp]) -> None:
        emit(*(ptx.atomic_add(1)(ir.advanced(target, 4 * i), value) for i, value in enumerate(values)))

    def pointer(self, memory: UOp, offset: Scalar, split: Callable[[], tuple[Scalar, Scalar]]) -> UOp:
        """The constant can be part of the instruction, if the compiler does not mix it into the rest of the address."""
        common, constant = split()
        if known(constant) is not None or known(common) is not None:
            return super().pointer(memory, offset, split)
        dtype = offset.dtype if memory.op is Ops.BUFFER else (common + constant).dtype
        return ir.pointer(memory, UOp(Ops.ADD, src=(ptx.COMMON_OFFSET(uop(common, dtype), dtype=dtype), uop(constant, dtype))))

    def copy_async(self, target: SharedTile, source: Global, thread: Scalar, threads: int, kind: AxisType) -> bool:
        """Copies in the background if 16 bytes can move at a time unconverted, and says whether it did."""
        width = 16 // target.dtype.itemsize
        if source._stored != target.dtype or source._run < width or target._run < width:
            transfer.copy(target, source, thread, threads)
            return False
        runs = transfer.Runs(target.shape, width, thread, threads)
        for step in loop(runs.steps, kind):
            with runs.at(step) as (row, col):
                emit(ptx.COPY_ASYNC(target._pointer(row, col), source._pointer(row, col), uop(where(source._contains(row, col), 16, 0))))
        return True

    def mbarriers(self, count: int, arrivals: int) -> Mbarriers:
        barriers, self._has_mbarriers = Mbarriers(self.allocate_shared(8 * count, 8)), True
        with self.trace.at_start(), only_if(self.any_thread == 0):
            for i in in_turn(count):
                emit(ptx.MBARRIER_INIT(barriers[i], uop(arrivals)))
        return barriers

    def assemble(self) -> tuple[list[Statement], int]:
        if self._has_mbarriers:
            with self.trace.at_start():
                block_barrier()
        return super().assemble()

    def load_fragments(self, source: MemoryTile, scope: Scope, layout: Layout, by_rows: bool = False) -> RegisterTile | None:
        """A load fills four adjacent registers, down a fragment's columns first unless `by_rows`."""
        if not self._moves_as_matrices(source, layout):
            return None
        assert isinstance(source, SharedTile)
        tile = RegisterTile(scope, layout, source.dtype)
        for r, c, address in self._matrices(source, tile, by_rows):
            emit(ptx.load_matrices(sorted(word_offsets(tile)) if by_rows else word_offsets(tile), source._transposed)(tile._cell(r, c), address))
        return tile

    def load_right(self, source: SharedTile, scope: Scope, layout: Layout) -> RegisterTile:
        """mma.sync wants each row's two registers adjacent. In the other order, most of the loop would be moves."""
        loaded = self.load_fragments(source, scope, layout, by_rows=True)
        return super().load_right(source, scope, layout) if loaded is None else loaded

    def multiply(self, result: Fragment, a: Fragment, b: Fragment) -> None:
        instruction = ptx.mma_sync(a.tile.dtype, accumulator_offsets(result.tile, 8))
        for half in (0, 1):
            emit(instruction(result.cell(0, half * 2), *(a.word(r, c) for c in (0, 2) for r in (0, 1)), b.word(half, 0), b.word(half, 2)))

    def _moves_as_matrices(self, memory: MemoryTile, layout: Layout) -> bool:
        if not isinstance(memory, SharedTile) or memory.dtype not in ir.HALVES or not divides(8, memory._corner[1]):
            return False
        return memory._arrangement.cols % 8 == 0 and self.tiles_fragments(layout)

    def tiles_fragments(self, layout: Layout) -> bool:
        """Whether each warp holds whole fragments."""
        def starts_with(axis: Axis, part: Axis) -> bool:
            *lower, last = part.digits
            *found, top = axis.digits[:len(part.digits)] or (Digit(1),)
            return found == lower and top.stride == last.stride and top.size % last.size == 0
        return starts_with(layout.rows, self.fragment.rows) and starts_with(layout.cols, self.fragment.cols)

    def _matrices(self, memory: SharedTile, tile: RegisterTile, by_rows: bool = False) -> Iterator[tuple[Scalar, Scalar, UOp]]:
        """Visits a warp's fragments. Each is four 8 x 8 matrices, and each lane gives the address of one stored row."""
        lane, first_lane, layout = self.lane, tile._scope._thread // LANES * LANES, tile._layout
        down, across = (lane // 16 * 8, lane // 8 % 2 * 8) if by_rows else (lane // 8 % 2 * 8, lane // 16 * 8)
        down, across = (down, across + lane % 8) if memory._transposed else (down + lane % 8, across)
        for m in at_once(layout.rows.held // 2):
            for n in at_once(layout.cols.held // 4):
                row, col = layout.rows.position(first_lane, m * 2), layout.cols.position(first_lane, n * 4)
                yield m * 2, n * 4, memory._pointer(row + down, col + across)


class Mbarriers:
    def __init__(self, memory: UOp):
        self._memory = memory

    def __getitem__(self, index: Int) -> UOp:
        return ir.pointer(self._memory, uop(index * 8))


def word_offsets(tile: RegisterTile) -> list[int]:
    """A packed fragment's four registers, in the order that instructions name them."""
    return [r * tile._row_words + c for c in (0, 1) for r in (0, 1)]


def accumulator_offsets(tile: RegisterTile, cols: int) -> list[int]:
    return [r * tile._row_words + pair * 2 + c for pair in range(cols // 8) for r in (0, 1) for c in (0, 1)]
