"""Models of Hopper's own instructions: warpgroup products, the copy engine and clusters. They follow the PTX manual."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tinygrad.dtype import DType

from .memory import Fault, Pointer
from .numbers import Array, elements
from .nvidia import Mbarrier, address_of, left_operand, mbarrier_arrive_if, mbarrier_at, to_accumulators
from .strand import Barrier, Ready, RunningBlock, Strand, model

_PRODUCT, _BULK_STORE = "a background product", "a background store"
_CLUSTER_BARRIER = -1  # among the first block's


def _swizzled(addresses: Array, width: int) -> Array:
    """Bits 4 to 6 of an address are XORed with bits 7 to 9, or the lowest of them for narrower swizzles."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4 if width else addresses


@model
def proxy_fence(strand: Strand) -> None:
    for warp in strand.warps:
        strand.block.shared.fence(warp)


# ---- warpgroup products ----


@model
def wgmma_fence(strand: Strand) -> None:
    strand.changed.clear()


@model
def wgmma_commit(strand: Strand) -> None:
    strand.commit(_PRODUCT)


@model
def wgmma_wait(strand: Strand, newer: int) -> None:
    strand.wait(_PRODUCT, newer)
    finished = strand.commits[_PRODUCT, strand.warps[0]] - newer
    strand.busy = {memory: use for memory, use in strand.busy.items() if use[0] > finished}


def _operand(
    strand: Strand, low: Array, high: Array, rows: int, transposed: bool, dtype: DType, by_warp: bool
) -> Array:
    """The matrix that a descriptor names, whose rows have 32 bytes."""
    descriptor = strand.uniform(high) << 32 | strand.uniform(low) & 0xFFFFFFFF
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, row, k = (0, 128, 64, 32)[descriptor >> 62], np.arange(rows)[:, None], np.arange(16)
    if transposed:
        addresses = start + row // (width // 2) * leading + row % (width // 2) * 2 + k // 8 * stride + k % 8 * width
    else:
        addresses = start + row // 8 * stride + row % 8 * width + k * 2
    if transposed and dtype.itemsize != 2:
        raise Fault("wgmma transposes only 16-bit operands")
    shared, addresses = strand.block.shared, _swizzled(addresses, width)
    shared.check_one_tile(addresses)
    cells = shared.cells(addresses, 2).reshape(rows, -1)
    for i, warp in enumerate(strand.warps):
        shared.read(
            cells[i * 16 : i * 16 + 16] if by_warp else cells,
            warp,
            strand.where,
            strand.engine(_PRODUCT, warp),
            needs_fence=True,
        )
    return elements(shared.get(cells).view(np.uint32), dtype).reshape(rows, -1)


def _lend(strand: Strand, pointer: Pointer, offsets: Sequence[int], writes: bool) -> Array:
    if pointer.memory in strand.changed:
        raise Fault("missing wait: wgmma uses registers that were written after the last wgmma.fence")
    if not writes and strand.busy.get(pointer.memory, (0, False))[1]:
        raise Fault("missing wait: a product reads the result of another that is still running")
    strand.busy[pointer.memory] = strand.engine(_PRODUCT, strand.warps[0])[1], writes
    return strand.uniform(pointer.offset) + np.array(offsets)


@model
def wgmma(
    strand: Strand,
    kinds: Sequence[DType],
    offsets: Sequence[int],
    a_offsets: Sequence[int] | None,
    transposed: tuple[bool, bool],
    result: Pointer,
    add: Array,
    b_low: Array,
    b_high: Array,
    *a: Any,
) -> None:
    if strand.mask is not None or len(strand.threads) != 128 or strand.threads[0] % 128:
        raise Fault("only part of a warpgroup reaches wgmma")
    if a_offsets is None:
        left = _operand(strand, a[0], a[1], 64, transposed[0], kinds[0], by_warp=True).reshape(4, 16, -1)
    else:
        left = left_operand(list(strand.registers[a[0].memory][_lend(strand, a[0], a_offsets, writes=False)]), kinds[0])
    product = to_accumulators(
        left @ _operand(strand, b_low, b_high, 2 * len(offsets), transposed[1], kinds[1], by_warp=False).T
    )
    registers, rows = strand.registers[result.memory], _lend(strand, result, offsets, writes=True)
    registers[rows] = product.astype(registers.dtype) + registers[rows] if strand.uniform(add) else product


# ---- the tensor copy engine ----


def _elected(strand: Strand, *values: Array) -> list[Array]:
    """The values in the one lane of each running warp that acts for it."""
    strand.require_whole_warps("an election")
    return [value[:: strand.block.lanes] for value in strand.active(*values)]


@model
def mbarrier_expect(strand: Strand, signal: Pointer, size: Array) -> None:
    is_elected = strand.threads % strand.block.lanes == 0
    mbarrier_arrive_if(strand, signal, is_elected, int(_elected(strand, size)[0].sum()))


def _box(strand: Strand, address: int, number: int, corner: Sequence[int]) -> tuple[Pointer, Array, Array]:
    """The offsets of the box's elements that are inside the tensor, which those are, and all their shared cells."""
    tensor, fields = strand.block.maps[number]
    base, size, width, extents, outer_strides, box = fields
    rank, strides = len(extents), [size, *outer_strides]
    if (
        len(corner) != rank
        or max(box) > 256
        or min(extents) < 1
        or (width and box[0] * size > width)
        or address % 128
        or any(x % 16 for x in (base, *outer_strides, box[0] * size, corner[0] * size))
    ):
        raise Fault(f"the copy engine does not take this box: {fields}")
    indices = np.indices(box[::-1]).reshape(rank, -1)[::-1] + np.array(corner)[:, None]
    inside = ((indices >= 0) & (indices < np.array(extents)[:, None])).all(axis=0)
    addresses = _swizzled(address + np.arange(inside.size) * size, width)
    strand.block.shared.check_one_tile(addresses)
    cells = strand.block.shared.cells(addresses, size)
    return Pointer(tensor, base + np.array(strides) @ indices[:, inside]), inside, cells


@model
def tensor_load(strand: Strand, blocks: int, target: Pointer, signal: Pointer, number: Array, *corner: Array) -> None:
    own, (warp,) = strand.block, _elected(strand, strand.warp_of)[0]
    place = [*map(strand.uniform, corner)]
    source, inside, cells = _box(strand, address_of(strand, target, 16), strand.uniform(number), place)
    size = own.shared.get(cells[0]).size
    data = own.buffers[source.memory].read(source.offset, size, own.by(warp))
    for block in own.cluster if blocks > 1 else [own]:
        barrier = _start_write(strand, block, warp, cells, signal, "a background load", ordinary=False)
        block.shared.put(cells, None)
        block.shared.put(cells[inside], data)
        barrier.update(bytes_due=-len(cells) * size)


def _start_write(
    strand: Strand, block: RunningBlock, warp: int, cells: Array, signal: Pointer, name: str, *, ordinary: bool
) -> Mbarrier:
    """Into any block of the cluster. It counts as done for those who wait for that block's mbarrier."""
    barrier = mbarrier_at(strand, signal, block)
    engine = block.clocks.engine(name, id(barrier)), barrier.phase + 1
    known = block.clocks.translated(strand.block.clocks.known[warp], strand.block.clocks)
    block.shared.write(cells, warp, strand.where, engine, ordinary, known)
    barrier.gathering[engine[0]] = engine[1]
    return barrier


@model
def tensor_store(strand: Strand, add: bool, source: Pointer, number: Array, *corner: Array) -> None:
    block = strand.block
    for warp, offset, *coordinates in zip(*_elected(strand, strand.warp_of, source.offset, *corner), strict=True):
        if min(coordinates) < 0:
            raise Fault("out of bounds: the copy engine stores at no negative coordinate")
        target, inside, cells = _box(
            strand,
            int(block.shared.address(source.memory, np.array([offset]), 16)[0]),
            strand.uniform(number),
            coordinates,
        )
        block.shared.read(cells, warp, strand.where, strand.engine(_BULK_STORE, warp), needs_fence=True)
        data = block.shared.get(cells[inside])
        if add:
            block.buffers[target.memory].combine(np.add, target.offset, data.view(np.float32)[:, 0], block.by(warp))
        else:
            block.buffers[target.memory].write(target.offset, data, block.by(warp))
        strand.at_exit[warp] = functools.partial(_check_drained, strand, warp, *strand.engine(_BULK_STORE, warp))


def _check_drained(strand: Strand, warp: int, agent: int, time: int) -> None:
    if strand.block.clocks.known[warp, agent] < time:
        raise Fault(f"missing wait: warp {warp} ends while a background store is still reading shared memory")


@model
def bulk_commit(strand: Strand) -> None:
    strand.commit(_BULK_STORE)


@model
def bulk_wait(strand: Strand) -> None:
    strand.wait(_BULK_STORE, 0)


# ---- clusters ----


@model
def cluster_barrier(strand: Strand, threads: int) -> Iterator[Ready]:
    """It orders no memory, as its arrivals are relaxed."""
    cluster = strand.block.cluster
    barrier = cluster[0].barriers.setdefault(_CLUSTER_BARRIER, Barrier(strand.block.clocks.nothing()))
    barrier.arrived += len(strand.warps) * strand.block.lanes
    if barrier.arrived >= threads * len(cluster):
        barrier.done = True
        del cluster[0].barriers[_CLUSTER_BARRIER]
    yield lambda: barrier.done


@model
def remote_arrive(strand: Strand, signal: Pointer, member: Array) -> None:
    clocks = strand.block.clocks
    for warp, receiver in zip(*strand.active(strand.warp_of, member), strict=True):
        block = strand.block.cluster[receiver]
        barrier = mbarrier_at(strand, signal, block)
        np.maximum(barrier.gathering, block.clocks.translated(clocks.known[warp], clocks), out=barrier.gathering)
        barrier.update(arrivals=1)
    clocks.release(strand.warps, clocks.nothing())


@model
def remote_store(strand: Strand, target: Pointer, signal: Pointer, member: Array, *words: Array) -> None:
    block = strand.block.cluster[strand.uniform(member)]
    offsets, warps, *values = strand.active(target.offset, strand.warp_of, *words)
    data = np.stack(values, axis=-1).view(np.uint8)
    cells = strand.shared_cells(target.memory, offsets, data.shape[1])
    for warp in np.unique(warps):
        barrier = _start_write(strand, block, warp, cells[warps == warp], signal, "a remote store", ordinary=True)
    block.shared.put(cells, data)
    barrier.update(bytes_due=-data.size)
