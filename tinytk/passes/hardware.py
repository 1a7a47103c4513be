"""What the passes need to know about a family of targets, beyond each one's limits."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.layout import Layout


@dataclass(frozen=True)
class Hardware:
    fragment: Layout  # of a 16 x 16 tile in one warp: a product's result, and its left operand
    banks: int = 32  # of 4 bytes, in shared memory, for reads of 8 bytes or more
    row_padding: int = 0  # the bytes after each row of a shared tile; with none, a GPU's tiles are swizzled
    skew: int = 0  # more bytes after each 8 padded rows
    loads_through_registers: bool = False  # so that a stream of one stage needs its slots only once it is taken
    turns_streams: bool = False  # whether a stream can transpose 16-bit tiles as they load, and gains by that
    has_loader: bool = False  # whether streams are loaded by warps of their own, which makes persistent blocks pay
    rounds_fp8_sums: bool = False  # to fewer bits than float32's, so that they must not be carried between products
