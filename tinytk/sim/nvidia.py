"""Models of NVIDIA's instructions from sm_80 on. They follow the PTX manual and use none of the language's layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad.dtype import DType

from .memory import Fault, Pointer
from .numbers import Array, elements, narrow
from .strand import Ready, RunningBlock, Strand, model

LANE = np.arange(32)


def address_of(strand: Strand, pointer: Pointer, width: int) -> int:
    return int(strand.block.shared.address(pointer.memory, np.array([strand.uniform(pointer.offset)]), width)[0])


# ---- lanes and numbers ----


@model
def first_lane(strand: Strand, value: Array) -> Array:
    return strand.spread(value)[0][..., strand.columns // strand.block.lanes * strand.block.lanes]


@model
def common_offset(strand: Strand, value: Array) -> Array:
    return value


@model
def shuffle_xor(strand: Strand, value: Array, bits: Array) -> Array:
    strand.require_whole_warps("a shuffle")
    return strand.spread(value)[0][..., strand.columns ^ strand.uniform(bits)]


@model
def pack(strand: Strand, dtype: DType, low: Array, high: Array) -> Array:
    return narrow(low, dtype) | narrow(high, dtype) << 16


@model
def shared_address(strand: Strand, pointer: Pointer) -> Array:
    return np.array([address_of(strand, pointer, 1)], np.int32)


@model
def atomic_add(strand: Strand, target: Pointer, *values: Array) -> None:
    offsets, warps, *addends = strand.active(target.offset, strand.warp_of, *values)
    if (offsets % (4 * len(values))).any():
        raise Fault("misaligned: a vector atomic")
    for i, addend in enumerate(addends):
        strand.block.buffers[target.memory].combine(np.add, offsets + 4 * i, addend, strand.block.by(warps))


@model
def integer_atomic(strand: Strand, kind: str, target: Pointer, value: Array) -> None:
    offsets, warps, values = strand.active(target.offset, strand.warp_of, value)
    function = {"add": np.add, "max": np.maximum, "min": np.minimum}[kind]
    strand.block.buffers[target.memory].combine(function, offsets, values, strand.block.by(warps))


# ---- barriers ----


@model
def sync_warp(strand: Strand) -> None:
    strand.require_whole_warps("a warp barrier")


@model
def barrier_sync(strand: Strand, number: Array, threads: Array) -> Iterator[Ready]:
    return strand.wait_at(strand.uniform(number), strand.uniform(threads))


@model
def barrier_arrive(strand: Strand, number: Array, threads: Array) -> None:
    strand.arrive_at(strand.uniform(number), strand.uniform(threads))


@dataclass
class Mbarrier:
    expected: int
    pending: int
    gathering: Array
    completed: Array
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals: int = 0, bytes_due: int = 0) -> None:
        self.pending, self.bytes_due = self.pending - arrivals, self.bytes_due + bytes_due
        if self.pending < 0:
            raise Fault("race: more arrivals at an mbarrier than its phase expects")
        if self.pending == 0 and self.bytes_due == 0:
            self.pending, self.phase, self.completed = self.expected, self.phase + 1, self.gathering.copy()


def mbarrier_at(strand: Strand, pointer: Pointer, block: RunningBlock | None = None) -> Mbarrier:
    block = block or strand.block
    if block.has_ended:
        raise Fault(f"race: this reaches the shared memory of block {block.index}, which has ended")
    if not isinstance(found := block.objects.get(address_of(strand, pointer, 8)), Mbarrier):
        raise Fault("unwritten memory: an mbarrier is used before it is initialised")
    return found


@model
def mbarrier_init(strand: Strand, pointer: Pointer, count: Array) -> None:
    arrivals, clocks = strand.uniform(count), strand.block.clocks
    strand.block.objects[address_of(strand, pointer, 8)] = Mbarrier(
        arrivals, arrivals, clocks.nothing(), clocks.nothing()
    )


@model
def mbarrier_arrive_if(strand: Strand, pointer: Pointer, condition: Array, bytes_due: int = 0) -> None:
    barrier, (warps, arriving) = mbarrier_at(strand, pointer), strand.active(strand.warp_of, condition != 0)
    strand.block.clocks.release(np.unique(warps[arriving]), barrier.gathering)
    barrier.update(int(arriving.sum()), bytes_due)


@model
def mbarrier_arrive(strand: Strand, pointer: Pointer) -> None:
    mbarrier_arrive_if(strand, pointer, np.ones(1))


@model
def mbarrier_wait(strand: Strand, pointer: Pointer, parity: Array) -> Iterator[Ready]:
    barrier, awaited = mbarrier_at(strand, pointer), strand.uniform(parity)
    yield lambda: barrier.phase % 2 != awaited
    strand.block.clocks.acquire(strand.warps, barrier.completed)


# ---- warp-wide copies and products ----

_COPY = "a background copy"


@model
def copy_async(strand: Strand, target: Pointer, source: Pointer, size: Array) -> None:
    """A size of 0 reads nothing and writes zeros."""
    destinations, origins, sizes, warps = strand.active(target.offset, source.offset, size, strand.warp_of)
    shared, cells = strand.block.shared, strand.shared_cells(target.memory, destinations, 16)
    for warp in np.unique(warps):
        shared.write(cells[warps == warp], warp, strand.where, strand.engine(_COPY, warp))
    shared.put(cells, None)
    memory = strand.block.buffers[source.memory]
    shared.put(cells[sizes > 0], memory.read(origins[sizes > 0], 16, strand.block.by(warps[sizes > 0])))


@model
def copy_async_wait(strand: Strand) -> None:
    strand.commit(_COPY)
    strand.wait(_COPY, 0)


@model
def copy_async_arrive(strand: Strand, counts: bool, pointer: Pointer) -> None:
    barrier = mbarrier_at(strand, pointer)
    for warp in strand.warps:
        agent, barrier.gathering[agent] = strand.engine(_COPY, warp)
    strand.commit(_COPY)
    if counts:
        barrier.update(len(strand.active(strand.warp_of)[0]))


def _by_warp(values: Array) -> Array:
    """[..., threads, n] as [..., warps, lanes, n]."""
    return values.reshape(*values.shape[:-2], -1, 32, values.shape[-1])


@model
def load_matrices(strand: Strand, offsets: Sequence[int], transposed: bool, target: Pointer, rows: Pointer) -> None:
    """Lanes 8i to 8i + 7 name the rows of matrix i. A lane receives two neighbours from row lane / 4 of each."""
    strand.require_whole_warps("ldmatrix")
    loaded = _by_warp(strand.load(rows, 16).view(np.uint16))
    matrices = loaded.reshape(*loaded.shape[:-2], 4, 8, 8)
    words = np.ascontiguousarray(matrices.swapaxes(-1, -2) if transposed else matrices).view(np.uint32)
    for i, offset in enumerate(offsets):
        strand.write_registers(
            Pointer(target.memory, target.offset + offset), words[..., i, :, :].reshape(*words.shape[:-4], -1)
        )


@model
def store_matrices(strand: Strand, transposed: bool, rows: Pointer, *words: Array) -> None:
    strand.require_whole_warps("stmatrix")
    held = _by_warp(np.stack(strand.spread(*words, rows.offset)[:4], axis=-1))
    matrices = np.ascontiguousarray(held.swapaxes(-1, -2)).view(np.uint16).reshape(*held.shape[:-2], 4, 8, 8)
    by_lane = (matrices.swapaxes(-1, -2) if transposed else matrices).reshape(*held.shape[:-3], -1, 8)
    strand.store(rows, list(np.moveaxis(by_lane, -1, 0)))


def _eight_by_eight(words: Array, dtype: DType) -> Array:
    """One register as a matrix for each warp: lane l holds word l % 4 of row l / 4."""
    return elements(words, dtype).reshape(*words.shape[:-1], -1, 8, 16 // dtype.itemsize)


def left_operand(words: Sequence[Array], dtype: DType) -> Array:
    top_left, bottom_left, top_right, bottom_right = (_eight_by_eight(word, dtype) for word in words)
    return np.block([[top_left, top_right], [bottom_left, bottom_right]])


def to_accumulators(product: Array) -> Array:
    """[..., warps, 16, n] as [n / 2 registers, ..., threads]."""
    i = np.arange(product.shape[-1] // 2)[:, None]
    held = np.moveaxis(product[..., LANE // 4 + i // 2 % 2 * 8, i // 4 * 8 + LANE % 4 * 2 + i % 2], -2, 0)
    return held.reshape(*held.shape[:-2], -1)


@model
def mma_sync(strand: Strand, kinds: Sequence[DType], offsets: Sequence[int], result: Pointer, *words: Array) -> None:
    strand.require_whole_warps("mma")
    right = np.concatenate([_eight_by_eight(word, kinds[1]) for word in words[4:]], axis=-1).swapaxes(-1, -2)
    for offset, addend in zip(offsets, to_accumulators(left_operand(words[:4], kinds[0]) @ right), strict=True):
        strand.add_to_registers(Pointer(result.memory, result.offset + offset), addend)
