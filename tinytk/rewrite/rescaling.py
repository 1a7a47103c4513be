"""Lets float32 activations meet float16 weights on the float16 tensor cores, which read the weights as they are.

float16 has tf32's 10 bits of fraction, but not its range. So each row is first divided by a power of two that brings
its largest element to about 2 ** 14, and the result is multiplied by the same.
"""

from __future__ import annotations

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

import tinytk as tk

from ..adapter.graphs import reduced
from ..kernels.units import EXPONENT_BITS, FLOAT16_HEADROOM, GREATEST, LEAST
from .plans import Rewritten
from .settings import Precision
from .terms import Terms, count, position
from .views import Element, size_of


def rescaled(terms: Terms, a: Element, b: Element, target: tk.Target, precision: Precision) -> Rewritten | None:
    if (
        not target.is_gpu
        or precision == "exact"
        or (a.tensor.dtype, b.tensor.dtype) != (dtypes.float32, dtypes.float16)
    ):
        return None
    kept = [axis for axis in terms.kept if axis in a.at.axes]
    axes = [*kept, *terms.summed]
    # Products that share an input should share its copy, so that comes from the tensor itself if it can.
    is_in_order = a.at == position(axes) and size_of(a.tensor) == count(axes)
    matrix = (a.tensor if is_in_order else terms.factor(a, axes)).reshape(count(kept), count(terms.summed))
    units = _units(matrix)
    narrow = terms.spread((matrix * units.reciprocal()).cast(dtypes.float16), axes)
    products = narrow.cast(dtypes.float32) * terms.aligned(b).cast(dtypes.float32)
    total = terms.reduced(products)
    spread = terms.spread(units, kept)
    return Rewritten(total * spread.reshape(spread.shape[-terms.rank :]))


def _units(matrix: UOp) -> UOp:
    """`unit_for`, in the graph."""
    largest = reduced(matrix.maximum(-matrix), Ops.MAX, 1).reshape(-1, 1)
    power = (largest.bitcast(dtypes.uint32) & EXPONENT_BITS).bitcast(dtypes.float32)
    return (power * (1 / FLOAT16_HEADROOM)).clip(LEAST, GREATEST)
