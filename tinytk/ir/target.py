"""What a kernel may ask about the hardware that it is compiled for."""

from __future__ import annotations

from dataclasses import dataclass, field

from tinygrad import dtypes
from tinygrad.dtype import DType

CLUSTER_SIZES = 1, 2, 3, 4, 6, 8


@dataclass(frozen=True)
class Target:
    """A kind of hardware: the limits and capabilities from which a kernel picks its tile sizes."""

    name: str
    shared_bytes: int
    multiprocessors: int
    lanes: int  # threads in a warp
    registers: int  # 32-bit registers that one thread may have
    arch: str = field(default="", repr=False)  # what the compiler is told
    simulated: bool = False
    # Whether `mma` runs in the background, reading shared tiles directly.
    overlaps_products: bool = field(default=False, repr=False)
    # Whether streams load in the background. That converts nothing, and needs rows at multiples of 16 bytes.
    loads_ahead: bool = field(default=False, repr=False)
    # The axis of a product's result that should be adjacent in memory, for the fastest `atomic_add`.
    atomic_axis: int = field(default=1, repr=False)
    # Besides the 16-bit floats, the dtypes that `mma` multiplies without converting them.
    native_operands: tuple[DType, ...] = field(default=(), repr=False)
    # Whether a kernel can start before the one that precedes it has ended.
    starts_early: bool = field(default=False, repr=False)
    # Whether one instruction rounds to bfloat16. Without it, each element takes four or five.
    rounds_to_bfloat16: bool = field(default=True, repr=False)
    # The most blocks that a cluster can have.
    cluster_blocks: int = field(default=1, repr=False)

    @property
    def is_gpu(self) -> bool:
        return self.lanes > 1

    def clusters(self, blocks: int) -> int:
        """About how many clusters of so many blocks run at once, with one block on each multiprocessor.

        A cluster stays within one group of multiprocessors (a GPC), so sizes over 2 leave some of each group idle.
        It is 0 for a size that this target lacks.
        """
        if blocks not in CLUSTER_SIZES or blocks > self.cluster_blocks:
            return 0
        usable = self.multiprocessors if blocks <= 2 else self.multiprocessors * 10 // 11
        return max(usable // blocks, 1)

    def operand_dtype(self, *given: DType) -> DType:
        """The dtype in which `mma` should multiply tensors of the given dtypes.

        On a GPU that is float16 if it is the only 16-bit dtype among them, and otherwise bfloat16. The CPU rounds
        nothing.
        """
        if not self.is_gpu:
            return dtypes.float32
        return dtypes.float16 if dtypes.float16 in given and dtypes.bfloat16 not in given else dtypes.bfloat16
