"""Exact scaling, for values that must fit a narrower range than float32's."""

from __future__ import annotations

from typing import Any

from tinygrad import dtypes

import tinytk as tk

EXPONENT_BITS = 0x7F800000
LEAST, GREATEST = 2.0**-126, 2.0**126  # of the units, so that each has a reciprocal
FLOAT16_HEADROOM = 2.0**14  # what a largest magnitude can safely be in float16


def unit_for(largest: Any, wanted: float = 1) -> Any:
    """The power of two by which `largest` divides to between `wanted` and twice that. It is a scalar or a tile."""
    power = (largest.bitcast(dtypes.uint32) & EXPONENT_BITS).bitcast(dtypes.float32)
    return tk.minimum(tk.maximum(power * (1 / wanted), LEAST), GREATEST)
