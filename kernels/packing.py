"""Sequences packed end to end by `cu_seqlens`: the check at the call, and finding a sequence inside a kernel."""

from __future__ import annotations

import itertools
import numbers
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from .checks import as_int32, int_tensor


def check_cu_seqlens(cu_seqlens: Any, batch: int, length: int, like: Tensor, state: Any = None) -> Tensor | None:
    """As an int32 Tensor on `like`'s device. A list's contents are checked here; a Tensor's are clamped in the kernel."""
    if cu_seqlens is None:
        return None
    if batch != 1:
        raise ValueError(f"cu_seqlens packs sequences end to end along time, so the batch size must be 1, got {batch}")
    if isinstance(state, Tensor) and isinstance(state.device, tuple) and state.uop.axis == 0:
        raise ValueError(
            "with cu_seqlens, initial_state must not be sharded along its sequences, since their tokens are not; got axis 0"
        )
    if isinstance(cu_seqlens, Tensor):
        if not dtypes.is_int(cu_seqlens.dtype):
            raise TypeError(f"cu_seqlens must hold integers, got {cu_seqlens.dtype}")
        if cu_seqlens.ndim != 1 or not isinstance(cu_seqlens.shape[0], int) or cu_seqlens.shape[0] < 2:
            raise ValueError(
                f"cu_seqlens must have one axis of at least two entries, [0, ..., total], got shape {cu_seqlens.shape}"
            )
        return as_int32(cu_seqlens)
    if not isinstance(cu_seqlens, list | tuple) or not all(isinstance(n, numbers.Integral) for n in cu_seqlens):
        raise TypeError(f"cu_seqlens must be an int Tensor or a list of ints, got {cu_seqlens!r}")
    if (
        len(cu_seqlens) < 2
        or cu_seqlens[0] != 0
        or cu_seqlens[-1] > length
        or any(a > b for a, b in itertools.pairwise(cu_seqlens))
    ):
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end at or before the length {length}, got {list(cu_seqlens)}"
        )
    return int_tensor([int(n) for n in cu_seqlens], like)


def slot_counts(packed_sequences: int | None, batch: int, length: int, size: int) -> tuple[int, int]:
    """`Sequences.slots`, for sizing a tensor with an entry for each block."""
    return (batch, max(-(-length // size), 1)) if packed_sequences is None else (1, length // size + packed_sequences)


class Sequence(NamedTuple):
    """Its tokens are `x[batch, ..., tokens]`. That slice's edges are edges like any other: zeros load past them and nothing is stored."""

    number: Any
    batch: Any
    tokens: slice
    length: Any
    padding: (
        slice  # tokens that belong to no sequence and are this one's to fill with zeros; none unless it is the last
    )


class Sequences:
    """A kernel's sequences: the rows of the batch, or with `cu_seqlens`, the parts of its one row."""

    def __init__(
        self,
        ker: tk.Block,
        cu_seqlens: tk.Global | None,
        batch: int,
        length: int,
        *,
        shift: Any = 0,
        with_padding: bool = False,
    ):
        """`shift` is the first token's position among those that `cu_seqlens` divides. `with_padding` makes the padding one more sequence."""
        self._ker, self._bounds, self._length, self._shift = ker, cu_seqlens, length, shift
        self.count = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1 + with_padding

    def __getitem__(self, number: Any) -> Sequence:
        if self._bounds is None:
            return Sequence(number, number, slice(0, self._length), self._length, slice(0, 0))
        start = self._bound(number)
        stop = self._ker.let(tk.maximum(self._bound(number + 1), start))
        return Sequence(
            number,
            0,
            slice(start, stop),
            self._ker.let(tk.maximum(stop - start, 0)),
            slice(stop, tk.where(number == self.count - 1, self._length, stop)),
        )

    def slots(self, size: int) -> tuple[int, int]:
        """Two work axes that cover every sequence's blocks of `size` tokens. `block_at` turns a job into a block."""
        return slot_counts(None if self._bounds is None else self.count, self.count, self._length, size)

    def block_at(self, row: Any, slot: Any, size: int) -> tuple[Sequence, tk.Span]:
        """The sequence and its block, counted from its own start. With packing, a few slots give a block past the sequence's end."""
        if self._bounds is None:
            return self[row], tk.Span(slot * size, size)
        number: Any = 0  # sequence n's slots begin at start // size + n, which leaves room for all its blocks without a prefix sum
        for step in (1 << bit for bit in reversed(range((self.count - 1).bit_length()))):
            later = tk.minimum(number + step, self.count - 1)
            number = self._ker.let(tk.where(self._bound(later) // size + later <= slot, later, number))
        sequence = self[number]
        return sequence, tk.Span(
            self._ker.let(tk.maximum(slot - sequence.tokens.start // size - number, 0)) * size, size
        )

    def _bound(self, index: Any) -> tk.Scalar:
        assert self._bounds is not None
        bound = tk.where(
            index == 0,
            0,
            tk.where(index < self._bounds.shape[0], self._bounds[index].item() - self._shift, self._length),
        )
        return self._ker.let(tk.minimum(tk.maximum(bound, 0), self._length))
