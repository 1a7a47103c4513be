"""Models of AMD's matrix instructions, D = A @ B + C on 16 x 16 matrices.

They follow the ISA manuals and use none of the language's layouts. In all of them lane l holds part of row l % 16 of
A, and of column l % 16 of B, C and D.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from tinygrad.dtype import DType

from .memory import Fault, Pointer
from .numbers import Array, elements
from .strand import Strand, model

Place = Callable[
    [Array, Array], Array
]  # from a lane's group of 16 and an element's number in the lane, to its other coordinate


@model
def ds_bpermute(strand: Strand, address: Array, value: Array) -> Array:
    strand.require_whole_warps("a permute")
    lanes = strand.block.lanes
    return strand.spread(value)[0][..., strand.columns // lanes * lanes + address // 4 % lanes]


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
    def multiply(strand: Strand, kinds: Sequence[DType], result: Pointer, *words: Array) -> None:
        strand.require_whole_warps("a matrix instruction")
        for i, addend in enumerate(product(words, kinds, *LAYOUTS[name])):
            strand.add_to_registers(Pointer(result.memory, result.offset + i), addend)

    multiply.__name__ = name
    model(multiply)


for _name in LAYOUTS:
    _register(_name)
