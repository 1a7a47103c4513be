"""Checks a call's tensors, and puts their heads before time."""

from __future__ import annotations

import numbers

from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import UOp

from ..checks import as_int32, check_head_dim, check_only_time_varies, check_tensors, concrete, int_tensor
from ..sizes import Size

LARGEST_DIM = 128


class Arguments(dict[str, Tensor]):
    """A call's tensors by name, with heads before time. Errors speak of the caller's own layout."""

    def __init__(self, head_first: bool, g: Tensor | None, **tensors: Tensor) -> None:
        self._head_first = head_first
        if g is not None:
            tensors["g"] = g
        check_tensors(**tensors)
        for name, tensor in tensors.items():
            rank = 3 if name in ("beta", "g") else 4
            if tensor.ndim != rank:
                raise ValueError(f"{name} must have {rank} axes, {self._axes(rank)}, got shape {tensor.shape}")
            check_only_time_varies(name, tensor, 2 if head_first else 1)
            self[name] = self.turned(concrete(tensor))

        _, heads, _, dim = self["q"].max_shape
        self.key_heads = self["k"].max_shape[1]
        if heads == 0 or self.key_heads == 0 or heads % self.key_heads:
            shapes = f"q {tensors['q'].shape} and k {tensors['k'].shape}"
            raise ValueError(f"k's heads must divide q's; got {shapes}, read as {self._axes(4)}")
        check_head_dim("q", dim, LARGEST_DIM)

    def turned(self, tensor: Tensor) -> Tensor:
        """From the caller's layout to the kernels', or back."""
        return tensor if self._head_first else tensor.transpose(1, 2)

    def value_dim(self, name: str) -> int:
        dim = self[name].max_shape[3]
        check_head_dim(name, dim, LARGEST_DIM)
        return dim

    def require(self, name: str, *shape: Size) -> None:
        """That the tensor has this shape, if it was given."""
        if name in self and self[name].shape != shape:
            needed = shape if self._head_first else (shape[0], shape[2], shape[1], *shape[3:])
            given = self.turned(self[name]).shape
            raise ValueError(f"{name} must have shape {needed}, as {self._axes(len(shape))}, got {given}")

    def _axes(self, rank: int) -> str:
        names = ["batch", "heads", "time", "dim"] if self._head_first else ["batch", "time", "heads", "dim"]
        return f"[{', '.join(names[:rank])}]"


def check_position(position: object, batch: int, capacity: int, tokens: int, like: Tensor) -> Tensor:
    """As an int32 Tensor, so that a new value never recompiles. A Tensor's contents are clamped in the kernel."""
    if isinstance(position, UOp):
        position = Tensor(position)
    elif isinstance(position, numbers.Integral) and not isinstance(position, bool):
        if not 0 <= int(position) <= capacity - tokens:
            place = "the cache's last place" + ("" if tokens == 1 else f" with room for {tokens} tokens")
            raise ValueError(f"position must be from 0 to {capacity - tokens}, {place}, got {position}")
        position = int_tensor([int(position)], like)
    if not isinstance(position, Tensor) or not dtypes.is_int(position.dtype):
        raise TypeError(f"position must be an int, a bound Variable or an int Tensor, got {position!r}")
    if position.shape not in ((), (1,), (batch,)):
        wanted = f"one entry, or one for each of the {batch} rows of the batch"
        raise ValueError(f"position must have {wanted}, got shape {position.shape}")
    return as_int32(position).reshape(-1)
