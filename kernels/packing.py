"""Sequences packed end to end by `cu_seqlens`: the check at the call, and finding a sequence inside a kernel."""

from __future__ import annotations

import itertools
import numbers
from typing import NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.helpers import ceildiv

import tinytk as tk

from .checks import as_int32, int_tensor


def check_cu_seqlens(cu_seqlens: object, batch: int, length: int, like: Tensor, state: object = None) -> Tensor | None:
    """As an int32 Tensor on `like`'s device. A list's contents are checked here; a Tensor's are clamped in kernels."""
    if cu_seqlens is None:
        return None
    if batch != 1:
        raise ValueError(f"cu_seqlens packs sequences end to end along time, so the batch size must be 1, got {batch}")
    if isinstance(state, Tensor) and isinstance(state.device, tuple) and state.uop.axis == 0:
        raise ValueError(
            "with cu_seqlens, initial_state must not be sharded along its sequences, since their tokens are not; "
            "got axis 0"
        )
    if isinstance(cu_seqlens, Tensor):
        return as_int32(_checked_tensor(cu_seqlens))
    return int_tensor(_checked_list(cu_seqlens, length), like)


def _checked_tensor(cu_seqlens: Tensor) -> Tensor:
    if not dtypes.is_int(cu_seqlens.dtype):
        raise TypeError(f"cu_seqlens must hold integers, got {cu_seqlens.dtype}")
    shape = cu_seqlens.shape
    if len(shape) != 1 or not isinstance(shape[0], int) or shape[0] < 2:
        raise ValueError(f"cu_seqlens must have one axis of at least two entries, [0, ..., total], got shape {shape}")
    return cu_seqlens


def _checked_list(cu_seqlens: object, length: int) -> list[int]:
    if not isinstance(cu_seqlens, list | tuple) or not all(isinstance(n, numbers.Integral) for n in cu_seqlens):
        raise TypeError(f"cu_seqlens must be an int Tensor or a list of ints, got {cu_seqlens!r}")
    bounds = [int(n) for n in cu_seqlens]
    falls = any(start > stop for start, stop in itertools.pairwise(bounds))
    if len(bounds) < 2 or bounds[0] != 0 or falls or bounds[-1] > length:
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end at or before the length {length}, got {list(cu_seqlens)}"
        )
    return bounds


def slot_counts(packed_sequences: int | None, batch: int, length: int, size: int) -> tuple[int, int]:
    """`Sequences.slots`, for sizing a tensor with an entry for each block."""
    if packed_sequences is None:
        return batch, max(ceildiv(length, size), 1)
    return 1, length // size + packed_sequences


class Sequence(NamedTuple):
    """Its tokens are `x[batch, ..., tokens]`. Past that slice's edges, zeros load and nothing is stored."""

    number: tk.Int
    batch: tk.Int
    tokens: slice
    length: tk.Int
    padding: slice  # tokens of no sequence, which are this one's to fill with zeros; none unless it is the last


class Sequences:
    """A kernel's sequences: the rows of the batch, or with `cu_seqlens`, the parts of its one row.

    `shift` is the first token's position among those that `cu_seqlens` divides. `with_padding` makes the padding one
    more sequence.
    """

    def __init__(
        self,
        ker: tk.Block,
        cu_seqlens: tk.Global | None,
        batch: int,
        length: int,
        *,
        shift: tk.Int = 0,
        with_padding: bool = False,
    ):
        self._ker = ker
        self._bounds = cu_seqlens
        self._length = length
        self._shift = shift
        if cu_seqlens is None:
            self.count = batch
        else:
            self.count = cu_seqlens.shape[0] if with_padding else cu_seqlens.shape[0] - 1

    def __getitem__(self, number: tk.Int) -> Sequence:
        if self._bounds is None:
            whole_row = slice(0, self._length)
            return Sequence(number, batch=number, tokens=whole_row, length=self._length, padding=slice(0, 0))
        start = self._start_of(number)
        stop = self._ker.let(tk.maximum(self._start_of(number + 1), start))
        length = self._ker.let(tk.maximum(stop - start, 0))
        padding_stop = tk.where(number == self.count - 1, self._length, stop)
        return Sequence(number, batch=0, tokens=slice(start, stop), length=length, padding=slice(stop, padding_stop))

    def slots(self, size: int) -> tuple[int, int]:
        """Two work axes that cover every sequence's blocks of `size` tokens. `block_at` turns a job into a block."""
        packed_sequences = None if self._bounds is None else self.count
        return slot_counts(packed_sequences, self.count, self._length, size)

    def block_at(self, row: tk.Int, slot: tk.Int, size: int) -> tuple[Sequence, tk.Span]:
        """The sequence, and its block counted from its own start. With packing, a few blocks lie past its end.

        Sequence n's slots begin at start // size + n, which leaves room for all its blocks without a prefix sum.
        """
        if self._bounds is None:
            return self[row], tk.Span(slot * size, size)
        sequence = self[self._owner_of(slot, size)]
        block = self._ker.let(tk.maximum(slot - sequence.tokens.start // size - sequence.number, 0))
        return sequence, tk.Span(block * size, size)

    def _owner_of(self, slot: tk.Int, size: int) -> tk.Int:
        """A binary search for the last sequence whose slots begin at or before this one."""
        last = self.count - 1
        number: tk.Int = 0
        for bit in reversed(range(last.bit_length())):
            later = tk.minimum(number + 2**bit, last)
            first_slot = self._start_of(later) // size + later
            number = self._ker.let(tk.where(first_slot <= slot, later, number))
        return number

    def _start_of(self, number: tk.Int) -> tk.Scalar:
        """Within the row, whatever `cu_seqlens` holds."""
        assert self._bounds is not None
        listed = self._bounds[number].item() - self._shift
        start = tk.where(number < self._bounds.shape[0], listed, self._length)
        start = tk.where(number == 0, 0, start)
        return self._ker.let(tk.minimum(tk.maximum(start, 0), self._length))
