"""NVIDIA's instructions. Addresses, descriptors and swizzles are computed outside, where the simulator runs them."""

from __future__ import annotations

from collections.abc import Sequence

from tinygrad import dtypes
from tinygrad.dtype import DType

from ...ir.uops import Instruction

_TYPES = {
    **{dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "tf32"},
    **{dtypes.fp8e4m3: "e4m3", dtypes.fp8e5m2: "e5m2", dtypes.int8: "s8"},
}


def _asm(
    name: str, ptx: str, inputs: Sequence[str] = (), outputs: Sequence[str] = (), params: tuple[object, ...] = ()
) -> Instruction:
    return Instruction(name, f'asm volatile("{ptx}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");', params)


def _by_one_lane(name: str, ptx: str, inputs: Sequence[str] = (), params: tuple[object, ...] = ()) -> Instruction:
    """The whole warp must reach it, and the same lane always acts. It needs Hopper.

    Under any other condition ptxas wraps a TMA instruction in a loop over the lanes, and a branch costs registers.
    """
    return _asm(name, f"{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p {ptx} }}", inputs, params=params)


def _shared(operand: int) -> str:
    return f'"r"(shared_address(${operand}))'


def _ints(first: int, count: int) -> list[str]:
    return [f'"r"(${first + i})' for i in range(count)]


def _list(first: int, count: int) -> str:
    return "{" + ",".join(f"%{first + i}" for i in range(count)) + "}"


def _registers(constraint: str, operand: int, offsets: Sequence[int]) -> list[str]:
    return [f'"{constraint}"(${operand}[{offset}])' for offset in offsets]


# ---- lanes and numbers ----

UNIFORM = Instruction("first_lane", "__shfl_sync(~0u, $0, 0)")
SHUFFLE = Instruction("shuffle_xor", "__shfl_xor_sync(~0u, $0, $1)")
COMMON_OFFSET = Instruction("common_offset", "$0")  # marks the run-time term of an address, for the renderer
SHARED_ADDRESS = Instruction("shared_address", "((int)shared_address($0))")


def pack(dtype: DType) -> Instruction:
    return Instruction("pack", f"pack_{_TYPES[dtype]}($0, $1)", (dtype,))


def atomic_add(count: int) -> Instruction:
    vector, values = (f".v{count}", _list(1, count)) if count > 1 else ("", "%1")
    return _asm(
        "atomic_add",
        f"red.global.add{vector}.f32 [%0], {values};",
        ['"l"($0)', *(f'"f"(${i + 1})' for i in range(count))],
    )


def integer_atomic(kind: str, dtype: DType) -> Instruction:
    sign, size = "u" if kind == "add" or dtypes.is_unsigned(dtype) else "s", dtype.itemsize
    inputs = ['"l"($0)', '"l"((u64)$1)' if size == 8 else '"r"((u32)$1)']
    return _asm("integer_atomic", f"red.global.{kind}.{sign}{8 * size} [%0], %1;", inputs, params=(kind,))


# ---- barriers ----

EXIT = Instruction("hint", "return;")  # at the end of a role, so that the compiler keeps the roles' registers apart
AWAIT_EARLIER = _asm("hint", "griddepcontrol.wait; griddepcontrol.launch_dependents;")
SYNC_WARP = Instruction("sync_warp", "__syncwarp();")
BARRIER_SYNC = _asm("barrier_sync", "bar.sync %0, %1;", _ints(0, 2))
BARRIER_ARRIVE = _asm("barrier_arrive", "bar.arrive %0, %1;", _ints(0, 2))
MBARRIER_INIT = _asm("mbarrier_init", "mbarrier.init.shared.b64 [%0], %1;", [_shared(0), '"r"($1)'])
MBARRIER_ARRIVE = _asm("mbarrier_arrive", "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }", [_shared(0)])
MBARRIER_ARRIVE_IF = _asm(
    "mbarrier_arrive_if",
    "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }",
    [_shared(0), '"r"($1)'],
)
MBARRIER_EXPECT = _by_one_lane(
    "mbarrier_expect", "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", [_shared(0), '"r"($1)']
)


def _mbarrier_wait(verb: str) -> Instruction:
    return _asm(
        "mbarrier_wait",
        f"{{ .reg .pred p; AGAIN: mbarrier.{verb}.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }}",
        [_shared(0), '"r"($1)'],
    )


MBARRIER_TEST_WAIT = _mbarrier_wait("test_wait")
MBARRIER_TRY_WAIT = _mbarrier_wait("try_wait")  # from Hopper on


# ---- warp-wide copies and products ----

COPY_ASYNC = _asm("copy_async", "cp.async.cg.shared.global [%0], [%1], 16, %2;", [_shared(0), '"l"($1)', '"r"($2)'])
COPY_ASYNC_WAIT = _asm("copy_async_wait", "cp.async.wait_all;")


def copy_async_arrive(counts: bool) -> Instruction:
    """Holds an mbarrier's phase open until the thread's copies land. With `counts` it is also the thread's arrival."""
    return _asm(
        "copy_async_arrive",
        f"cp.async.mbarrier.arrive{'.noinc' * counts}.shared.b64 [%0];",
        [_shared(0)],
        params=(counts,),
    )


def load_matrices(offsets: Sequence[int], transposed: bool) -> Instruction:
    return _asm(
        "load_matrices",
        f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4];",
        [_shared(1)],
        _registers("=r", 0, offsets),
        (tuple(offsets), transposed),
    )


def store_matrices(transposed: bool) -> Instruction:
    return _asm(
        "store_matrices",
        f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [%0], {_list(1, 4)};",
        [_shared(0), *_ints(1, 4)],
        params=(transposed,),
    )


def _product(kinds: tuple[DType, DType]) -> tuple[int, str, str]:
    """An instruction's depth, the types of its result and operands, and the constraint of a result's register."""
    result, constraint = ("s32", "+r") if kinds[0] == dtypes.int8 else ("f32", "+f")
    return 32 // kinds[0].itemsize, f"{result}.{_TYPES[kinds[0]]}.{_TYPES[kinds[1]]}", constraint


def mma_sync(kinds: tuple[DType, DType], offsets: Sequence[int]) -> Instruction:
    depth, types, constraint = _product(kinds)
    sums, a, b = _list(0, 4), _list(4, 4), _list(8, 2)
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.{types}.{types[:3]} {sums}, {a}, {b}, {sums};"
    return _asm("mma_sync", text, _ints(1, 6), _registers(constraint, 0, offsets), (kinds, tuple(offsets)))


# ---- warpgroup products ----

WGMMA_FENCE = _asm("wgmma_fence", "wgmma.fence.sync.aligned;")
WGMMA_COMMIT = _asm("wgmma_commit", "wgmma.commit_group.sync.aligned;")
PROXY_FENCE = _asm("proxy_fence", "fence.proxy.async.shared::cta;")


def wgmma_wait(newer: int) -> Instruction:
    return _asm("wgmma_wait", f"wgmma.wait_group.sync.aligned {newer};", params=(newer,))


def wgmma(
    kinds: tuple[DType, DType], offsets: Sequence[int], a_offsets: Sequence[int] | None, transposed: tuple[bool, bool]
) -> Instruction:
    """Operands: the accumulators, whether to add to them, B's descriptor in halves, and A's or A's registers."""
    count, (depth, types, constraint) = len(offsets), _product(kinds)
    setup = f".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %{count}, 0; mov.b64 b, {_list(count + 1, 2)};"
    if a_offsets is None:
        setup, a, flags, a_inputs = f"{setup} mov.b64 a, {_list(count + 3, 2)};", "a", transposed, _ints(4, 2)
    else:
        a, flags, a_inputs = _list(count + 3, 4), transposed[1:], _registers("r", 4, a_offsets)  # type: ignore[assignment]
    signs = () if kinds[0] == dtypes.int8 else (1, 1)
    options = "".join(f", {int(option)}" for option in (*signs, *(flags if depth == 16 else ())))
    text = (
        f"{{ {setup} wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.{types} "
        f"{_list(0, count)}, {a}, b, p{options}; }}"
    )
    params = kinds, tuple(offsets), a_offsets and tuple(a_offsets), transposed
    return _asm("wgmma", text, [*_ints(1, 3), *a_inputs], _registers(constraint, 0, offsets), params)


def pin(dtype: DType) -> Instruction:
    """No instruction: it keeps the compiler from moving a register's uses across this point."""
    return _asm("hint", "", outputs=['"+f"(*$0)' if dtype == dtypes.float32 else '"+r"(*$0)'])


def set_registers(verb: str, count: int) -> Instruction:
    return _asm("hint", f"setmaxnreg.{verb}.sync.aligned.u32 {count};")


# ---- the tensor copy engine ----

PREFETCH_MAP = _asm("hint", "prefetch.tensormap [%0];", ['"l"(maps.each[$0])'])
BULK_COMMIT = _by_one_lane("bulk_commit", "cp.async.bulk.commit_group;")


def bulk_wait(reads_only: bool) -> Instruction:
    return _asm("bulk_wait", f"cp.async.bulk.wait_group{'.read' * reads_only} 0;")


def tensor_load(rank: int, in_cluster: bool) -> Instruction:
    """Compilers before CUDA 12.8 know only the cluster's form, and sm_120 has no instruction for that."""
    return _by_one_lane(
        "tensor_load",
        f"cp.async.bulk.tensor.{rank}d.shared::{'cluster' if in_cluster else 'cta'}.global"
        ".mbarrier::complete_tx::bytes "
        f"[%0], [%2, {_list(3, rank)}], [%1];",
        [_shared(0), _shared(1), '"l"(maps.each[$2])', *_ints(3, rank)],
        params=(1,),
    )


def tensor_multicast(rank: int, blocks: int) -> Instruction:
    """Loads to the same place, and signals the same mbarrier, in each block of the cluster."""
    return _by_one_lane(
        "tensor_load",
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        f"[%0], [%2, {_list(3, rank)}], [%1], %{3 + rank};",
        [_shared(0), _shared(1), '"l"(maps.each[$2])', *_ints(3, rank), f'"h"((u16){2**blocks - 1})'],
        params=(blocks,),
    )


def tensor_store(rank: int, add: bool) -> Instruction:
    verb = (
        f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add"
        if add
        else f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    )
    return _by_one_lane(
        "tensor_store",
        f"{verb}.bulk_group [%1, {_list(2, rank)}], [%0];",
        [_shared(0), '"l"(maps.each[$1])', *_ints(2, rank)],
        params=(add,),
    )


# ---- clusters ----

PUBLISH_MBARRIERS = _asm("hint", "fence.mbarrier_init.release.cluster;")
REMOTE_ARRIVE = _asm(
    "remote_arrive",
    "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }",
    [_shared(0), '"r"($1)'],
)


def cluster_barrier(threads: int) -> Instruction:
    """The hardware waits for every thread that has not exited, which is `threads` of each block."""
    return _asm("cluster_barrier", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", params=(threads,))


def remote_store(count: int) -> Instruction:
    """Operands: a place and an mbarrier, the block that has them, and the words."""
    vector, words = (f".v{count}", _list(3, count)) if count > 1 else ("", "%3")
    return _asm(
        "remote_store",
        "{ .reg .b32 there, signal; mapa.shared::cluster.u32 there, %0, %2; mapa.shared::cluster.u32 signal, %1, %2; "
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{vector}.b32 [there], {words}, [signal]; }}",
        [_shared(0), _shared(1), *_ints(2, 1 + count)],
    )
