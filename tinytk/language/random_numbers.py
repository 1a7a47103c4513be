"""Random numbers that depend only on their arguments, so that they can be drawn again."""

from __future__ import annotations

from typing import Any

from tinygrad import UOp, dtypes

from ..ir import scalar as scalars
from ..ir import uops
from ..ir.scalar import Scalar, uop
from ..ir.uops import unsigned
from .tile import elementwise

_THREEFRY_ROTATIONS, _THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


def threefry(counter: Any, key: Any) -> Any:
    """64 random bits for each counter and key of 64 bits: Threefry-2x32 with 20 rounds, as tinygrad draws them."""

    def of_scalars(counter: Scalar, key: Scalar) -> Scalar:
        (low, high), keys = _words(counter), _words(key)
        keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
        low, high = low + keys[0], high + keys[1]
        for group in range(5):
            for rotation in _THREEFRY_ROTATIONS[group % 2]:
                low += high
                high = low ^ (high << rotation | high >> 32 - rotation)
            low, high = low + keys[(group + 1) % 3], high + keys[(group + 2) % 3] + (group + 1)
        return high.cast(dtypes.uint64) << 32 | low

    return elementwise(of_scalars, counter, key)


def _words(bits: Scalar) -> list[Scalar]:
    whole = scalars.integer(bits).cast(dtypes.uint64)
    return [whole.cast(dtypes.uint32), (whole >> 32).cast(dtypes.uint32)]


def uniform(seed: Any, row: Any, col: Any) -> Any:
    """A random number in [0, 1) that depends only on `seed` and two integers."""

    def of_scalars(seed: Scalar, row: Scalar, col: Scalar) -> Scalar:
        of_row = _mixed(_seed_bits(seed) ^ uop(scalars.integer(row), dtypes.uint32))
        bits = _mixed(of_row + uop(scalars.integer(col), dtypes.uint32) * unsigned(0x61C88647))
        return Scalar(uops.bitcast(bits >> unsigned(9) | unsigned(0x3F800000), dtypes.float32)) - 1

    return elementwise(of_scalars, seed, row, col)


def _mixed(bits: UOp) -> UOp:
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = (bits ^ bits >> unsigned(shift)) * unsigned(factor)
    return bits


def _seed_bits(seed: Scalar) -> UOp:
    """An integer seed acts as the float of the same value. One too large for that is mixed from its own bits."""
    bits = _mixed(uops.bitcast(uop(seed, dtypes.float32), dtypes.uint32))
    if scalars.is_float(seed):
        return bits
    whole = Scalar(uop(seed, dtypes.int64))
    low, high = (uop(part, dtypes.uint32) for part in (whole, whole // 2**32))
    return uops.select(uop(abs(seed) <= 2**24, dtypes.bool), bits, _mixed(_mixed(_mixed(high) + unsigned(1)) ^ low))
