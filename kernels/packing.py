"""Sequences packed end to end by `cu_seqlens`: the check at the call, and finding a sequence inside a kernel."""

from __future__ import annotations

import itertools
import numbers
import reprlib
from typing import NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from .checks import as_int32, int_tensor
from .sizes import AnySize, at_least, ceildiv, clamped


def check_cu_seqlens(
    cu_seqlens: object, batch: int, length: int, like: Tensor, state: object = None, name: str = "cu_seqlens"
) -> Tensor | None:
    """As an int32 Tensor on `like`'s device. A list's contents are checked here; a Tensor's are clamped in kernels."""
    if cu_seqlens is None:
        return None
    if batch != 1:
        raise ValueError(f"{name} packs sequences end to end along time, so the batch size must be 1, got {batch}")
    if isinstance(state, Tensor) and isinstance(state.device, tuple) and state.uop.axis == 0:
        raise ValueError(
            "with cu_seqlens, initial_state must not be sharded along its sequences, since their tokens are not; "
            "got axis 0"
        )
    if isinstance(cu_seqlens, Tensor):
        return as_int32(_checked_tensor(cu_seqlens, name))
    return int_tensor(_checked_list(cu_seqlens, length, name), like)


def _checked_tensor(cu_seqlens: Tensor, name: str) -> Tensor:
    if not dtypes.is_int(cu_seqlens.dtype):
        raise TypeError(f"{name} must hold integers, got {cu_seqlens.dtype}")
    shape = cu_seqlens.shape
    if len(shape) != 1 or not isinstance(shape[0], int) or shape[0] < 2:
        raise ValueError(f"{name} must have one axis of at least two entries, [0, ..., total], got shape {shape}")
    return cu_seqlens


def _checked_list(cu_seqlens: object, length: int, name: str) -> list[int]:
    if not isinstance(cu_seqlens, list | tuple) or not all(isinstance(n, numbers.Integral) for n in cu_seqlens):
        raise TypeError(f"{name} must be an int Tensor or a list of ints, got {reprlib.repr(cu_seqlens)}")
    bounds = [int(n) for n in cu_seqlens]
    falls = any(start > stop for start, stop in itertools.pairwise(bounds))
    if len(bounds) < 2 or bounds[0] != 0 or falls or bounds[-1] > length:
        raise ValueError(
            f"{name} must start at 0, never fall, and end at or before the length {length}, got {reprlib.repr(bounds)}"
        )
    return bounds


def slot_count(length: AnySize, size: int, cu_seqlens: Tensor | None) -> AnySize:
    """The last of `Sequences.slots`, for sizing a tensor with an entry for each block."""
    if cu_seqlens is None:
        return at_least(ceildiv(length, size), 1)
    return length // size + (cu_seqlens.max_shape[0] - 1)


class Sequence(NamedTuple):
    """Its tokens are `x[batch, ..., tokens]`. Past that slice's edges, zeros load and nothing is stored."""

    number: tk.Int
    batch: tk.Int
    tokens: slice
    length: tk.Int
    padding: slice  # tokens of no sequence, which are this one's to fill with zeros; none unless it is the last

    @property
    def is_packed(self) -> bool:
        return self.tokens.stop is not None

    def first_slot(self, size: tk.Int) -> tk.Int:
        """Of its blocks of `size` tokens. This leaves room for all the earlier sequences' without a prefix sum."""
        return self.tokens.start // size + self.number if self.is_packed else 0


class Sequences:
    """A kernel's sequences: the rows of the batch, or with `cu_seqlens`, the parts of its one row.

    `shift` is the first token's position among those that `cu_seqlens` divides. `with_padding` makes the padding one
    more sequence.
    """

    def __init__(
        self,
        ker: tk.Block,
        cu_seqlens: tk.Global | None,
        batch: tk.Int,
        length: tk.Int,
        *,
        shift: tk.Int = 0,
        with_padding: bool = False,
    ):
        self._ker = ker
        self._bounds = cu_seqlens
        self._length = length
        self._shift = shift
        self.count: tk.Int
        if cu_seqlens is None:
            self.count = batch
        else:
            self.count = cu_seqlens.shape[0] if with_padding else at_least(cu_seqlens.shape[0] - 1, 1)

    def __getitem__(self, number: tk.Int) -> Sequence:
        if self._bounds is None:
            whole_row = slice(0, None)
            return Sequence(number, batch=number, tokens=whole_row, length=self._length, padding=slice(0, 0))
        start = self._start_of(number)
        stop = self._ker.let(tk.maximum(self._start_of(number + 1), start))
        length = self._ker.let(tk.maximum(stop - start, 0))
        padding_stop = tk.where(number == self.count - 1, self._length, stop)
        return Sequence(number, batch=0, tokens=slice(start, stop), length=length, padding=slice(stop, padding_stop))

    def slots(self, size: tk.Int) -> tuple[tk.Int, tk.Int]:
        """Two work axes that cover every sequence's blocks of `size` tokens. `block_at` turns a job into a block."""
        if self._bounds is None:
            return self.count, at_least(ceildiv(self._length, size), 1)
        return 1, self._length // size + self.count

    def block_at(self, row: tk.Int, slot: tk.Int, size: int) -> tuple[Sequence, tk.Span]:
        """The sequence, and its block counted from its own start. With packing, a few blocks lie past its end."""
        sequence, block = self.owner_of(row, slot, size)
        return sequence, tk.Span(block * size, size)

    def owner_of(self, row: tk.Int, slot: tk.Int, size: tk.Int) -> tuple[Sequence, tk.Int]:
        """The sequence, and which of its blocks this is."""
        if self._bounds is None:
            return self[row], slot
        sequence = self[self._search(slot, size)]
        return sequence, self._ker.let(tk.maximum(slot - sequence.first_slot(size), 0))

    def _search(self, slot: tk.Int, size: tk.Int) -> tk.Scalar:
        """By bisection, the last sequence whose slots begin at or before this one."""
        ker = self._ker
        first, candidates = ker.variable(0), ker.variable(self.count)
        for _ in ker.while_(lambda: candidates > 1):
            middle = self._within_count(first + candidates // 2)
            first.assign(tk.where(self._start_of(middle) // size + middle <= slot, middle, first))
            candidates -= candidates // 2
        return self._within_count(+first)

    def _within_count(self, number: tk.Scalar) -> tk.Scalar:
        """It is already, but knowing so keeps the arithmetic on it in 32 bits."""
        return self._ker.let(clamped(number, 0, self.count - 1))

    def _start_of(self, number: tk.Int) -> tk.Scalar:
        """Within the row, whatever `cu_seqlens` holds."""
        assert self._bounds is not None
        listed = self._bounds[number].item() - self._shift
        start = tk.where(number < self._bounds.shape[0], listed, self._length)
        start = tk.where(number == 0, 0, start)
        return self._ker.let(clamped(start, 0, self._length))
