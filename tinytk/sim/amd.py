"""Models of AMD's instructions. They follow the ISA manuals, and use none of the language's layouts.

A matrix instruction is D = A @ B + C on 16 x 16 matrices. Lane l holds part of row l % 16 of A, and of column l % 16
of B, C and D.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tinygrad.dtype import DType

from .memory import Fault, Pointer
from .numbers import Array, elements
from .strand import Ready, Strand, model

# From a lane's group of 16 and an element's number in the lane, to its other coordinate.
Place = Callable[[Array, Array], Array]
_LOAD_TO_LDS = "a load into LDS"


@model
def ds_bpermute(strand: Strand, address: Array, value: Array) -> Array:
    strand.require_whole_warps("a permute")
    lanes = strand.block.lanes
    return strand.spread(value)[0][..., strand.columns // lanes * lanes + address // 4 % lanes]


@model
def lds_barrier(strand: Strand) -> Iterator[Ready]:
    return strand.wait_at(0, strand.block.program.threads)


@model
def kept(strand: Strand, value: Array) -> Array:
    return value


@model
def permlanex16(strand: Strand, value: Array) -> Array:
    strand.require_whole_warps("a permute")
    return strand.spread(value)[0][..., strand.columns ^ 16].view(np.uint32)


@model
def quad_perm(strand: Strand, control: int, value: Array) -> Array:
    strand.require_whole_warps("a permute")
    lane = strand.columns
    return strand.spread(value)[0][..., lane // 4 * 4 + (control >> lane % 4 * 2 & 3)]


@model
def v_perm(strand: Strand, high: Array, low: Array, selector: Array) -> Array:
    both = high.astype(np.uint64) << np.uint64(32) | low
    picked = ((both >> (selector >> shift & 0xFF) * 8 & 0xFF) << shift for shift in range(0, 32, 8))
    return functools.reduce(np.bitwise_or, picked).astype(np.uint32)


@model
def join_high_halves(strand: Strand, first: Array, second: Array) -> Array:
    return first >> 16 | second & 0xFFFF0000


def _write_pair(strand: Strand, result: Pointer, eight_bytes: Array) -> None:
    words = np.ascontiguousarray(eight_bytes).view(np.uint32)
    for i in range(2):
        strand.write_registers(Pointer(result.memory, result.offset + i), words[..., i])


@model
def ds_read_b64(strand: Strand, result: Pointer, source: Pointer) -> None:
    _write_pair(strand, result, strand.load(source, 8))


@model
def ds_read_b64_tr_b16(strand: Strand, result: Pointer, source: Pointer) -> None:
    """In each 16 lanes, lanes 4 i to 4 i + 3 read row i of a 4 x 16 matrix, and lane j gets its column j."""
    strand.require_whole_warps("a transposing read")
    read = strand.load(source, 8).view(np.uint16)
    matrices = read.reshape(*read.shape[:-2], -1, 4, 16)
    _write_pair(strand, result, matrices.swapaxes(-1, -2).reshape(read.shape))


@model
def buffer_load_lds(strand: Strand, target: Pointer, corner: Pointer, distance: Array) -> None:
    lane = strand.threads % strand.block.lanes
    offsets, sources, inside, warps = strand.active(
        target.offset + 16 * lane, corner.offset + distance.astype(np.int64), distance >= 0, strand.warp_of
    )
    data = np.zeros((len(offsets), 16), np.uint8)
    data[inside] = strand.block.buffers[corner.memory].read(sources[inside], 16, strand.block.by(warps[inside]))
    cells = strand.shared_cells(target.memory, offsets, 16)
    for warp in np.unique(warps):
        strand.block.shared.write(cells[warps == warp], warp, strand.where, strand.engine(_LOAD_TO_LDS, warp))
    strand.block.shared.put(cells, data)


@model
def wait_for_lds_loads(strand: Strand) -> None:
    strand.commit(_LOAD_TO_LDS)
    strand.wait(_LOAD_TO_LDS, 0)


def _operand(words: Sequence[Array], dtype: DType, lanes: int, depth: Place) -> Array:
    """[..., waves, 16, depth], with the summed axis last."""
    held = np.concatenate([elements(word, dtype) for word in words], axis=-1)
    held, lane = held.reshape(*held.shape[:-2], -1, lanes, held.shape[-1]), np.arange(lanes)[:, None]
    along = depth(lane // 16, np.arange(held.shape[-1]))
    matrix, place = np.zeros((*held.shape[:-2], 16, along.max() + 1), np.float32), (..., lane % 16, along)
    matrix[place] = held
    if held.size > matrix.size and not np.array_equal(matrix[place], held, equal_nan=True):
        raise Fault("the two halves of a wave must hold the same operand")
    return matrix


def product(words: Sequence[Array], kinds: Sequence[DType], lanes: int, depth: Place, row: Place) -> Array:
    """A @ B as [registers, ..., threads], from A's registers followed by B's."""
    parts = words[: len(words) // 2], words[len(words) // 2 :]
    a, b = (_operand(part, dtype, lanes, depth) for part, dtype in zip(parts, kinds, strict=True))
    lane, register = np.arange(lanes), np.arange(256 // lanes)[:, None]
    held = np.moveaxis((a @ b.swapaxes(-1, -2))[..., row(lane // 16, register), lane % 16], -2, 0)
    return held.reshape(*held.shape[:-2], -1)


LAYOUTS: dict[str, tuple[int, Place, Place]] = {
    "mfma": (64, lambda group, i: len(i) * group + i, lambda group, i: 4 * group + i),
    "wmma_rdna3": (32, lambda group, i: i + 0 * group, lambda group, i: 2 * i + group),
    "wmma_rdna4": (32, lambda group, i: i // 4 * 8 + 4 * group + i % 4, lambda group, i: 8 * group + i),
}


def _register(name: str) -> None:
    def multiply(strand: Strand, kinds: Sequence[DType], step: int, result: Pointer, *words: Array) -> None:
        strand.require_whole_warps("a matrix instruction")
        for i, addend in enumerate(product(words, kinds, *LAYOUTS[name])):
            strand.add_to_registers(Pointer(result.memory, result.offset + i * step), addend)

    multiply.__name__ = name
    model(multiply)


for _name in LAYOUTS:
    _register(_name)
