"""Fills an output with zeros. tinygrad's own fill reaches a fifth of a GPU's bandwidth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tinygrad import UOp
from tinygrad.uop.ops import sint

from ..language.block import Block
from ..language.global_memory import Global
from ..language.spans import blocks
from ..targets.choose import target_for
from . import program
from .numbers import Numbers
from .options import frozen
from .specialisation import Specialisation
from .views import Devices, Strided


def zeroed(buffer: UOp, sizes: Sequence[sint], device: Devices) -> UOp:
    """`sizes` are the real ones of the buffer's axes. Past the end of the last symbolic one, nothing is filled."""
    split = max((axis for axis, size in enumerate(sizes) if isinstance(size, UOp)), default=0)
    largest = math.prod(buffer.max_shape[:split]), math.prod(buffer.max_shape[split:])
    real = largest[0], sizes[split] * math.prod(buffer.max_shape[split + 1 :])
    numbers = Numbers()
    memory = numbers.describe("memory", Strided.dense(buffer.dtype, largest), real, runtime=(0, 1))
    has_short_rows = isinstance(sizes[split], UOp) and math.prod(buffer.max_shape[split + 1 :]) < 16
    options = frozen({"height": 32 if has_short_rows else 1})
    kernel = Specialisation(
        _zero_fill, (replace(memory, written=True, initialised=False),), options, target_for(device)
    )
    return buffer.after(program.launch(kernel, device, [buffer], numbers.values, buffer.nbytes()))


def _zero_fill(ker: Block, memory: Global, *, height: int) -> None:
    for rows, cols in ker.work(
        blocks(memory.shape[0], height), blocks(memory.shape[1], 4096 // height), persistent=False
    ):
        memory[rows, cols] = ker.zeros(rows.size, cols.size, memory.dtype, wide=16 // memory.dtype.itemsize)
