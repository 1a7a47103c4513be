"""Plans the products that take more time to read their weights than to multiply, or whose weights are packed."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import ceildiv

import tinytk as tk

from ..kernels.families import is_amd
from ..kernels.matmul.tiles import Tiles
from . import weights
from .arguments import View, in_runs
from .experts import grouped
from .indices import Axis, Index
from .plans import Gather, Matvec, PackedProduct, Plan, Rewritten
from .products import Operands, operand_dtype
from .rescaling import rescaled
from .settings import Precision
from .templates.unpacking import Unpacking
from .templates.weights import EXPERT, Dense, Key, Weights
from .terms import Terms, count, factors_of
from .views import FLOATS, Element, followed

MOST_VECTORS = 4  # beyond which multiply-adds take longer than memory does
_FEWEST_COLUMNS, _LEAST_DENSE_DEPTH = 16, 128
_FEW_COLUMNS, _GREATEST_DEPTH = 256, 2**15  # with both, the sum is better cut into parts


def plan_weight_product(
    terms: Terms, target: tk.Target, precision: Precision, plans: Mapping[UOp, Plan]
) -> Matvec | PackedProduct | Rewritten | None:
    factors = factors_of(terms)
    if not terms.summed or not all(set(terms.summed) <= x.at.axes and x.tensor.dtype in FLOATS for x in factors):
        return None
    pairs = sorted(itertools.permutations(factors), key=lambda pair: -count(pair[1].at.axes)) if factors else []
    return next(filter(None, (_Planner(terms, a, b, target, plans).plan(precision) for a, b in pairs)), None)


class _Planner:
    """Takes `b` for the weights. If they are chosen by a key, as experts are, the key's axes are batches."""

    def __init__(self, terms: Terms, a: Element, b: Element, target: tk.Target, plans: Mapping[UOp, Plan]):
        self._terms, self._a, self._b, self._target, self._plans = terms, a, b, target, plans
        self._key, self._weight = _chosen(b, terms.summed, plans)
        own = self._weight.at.axes - a.at.axes - (self._key.at.axes if self._key else frozenset())
        self._cols = _last_run(terms.kept, own)
        self._rows = _last_run(terms.kept, a.at.axes - b.at.axes)
        self._batches = [axis for axis in terms.kept if axis not in self._rows + self._cols]
        self._experts = next((axis for axis in self._weight.at.axes if axis.name == EXPERT), None)

    def plan(self, precision: Precision) -> Matvec | PackedProduct | Rewritten | None:
        lines = count(self._batches) * count(self._cols)
        if count(self._cols) < _FEWEST_COLUMNS or (
            lines < _FEW_COLUMNS and count(self._terms.summed) > _GREATEST_DEPTH
        ):
            return None
        if (
            self._experts is not None
            and count(self._batches) > self._experts.size
            and (plan := self._grouped(precision))
        ):
            return plan
        return self._matvec() if count(self._rows) <= MOST_VECTORS else self._packed(precision)

    def _matvec(self) -> Matvec | None:
        operands = self._operands(self._batches, self._rows, self._a.tensor.dtype)
        rows, _, depth = operands.merged_axes
        dense = self._dense(operands) if depth.size >= _LEAST_DENSE_DEPTH else None
        if (form := dense or self._unpacking(operands)) is None:
            return None
        return Matvec(
            operands.axes, depth, operands.strided(self._a, rows), operands.result, self._weights(form, operands)
        )

    def _packed(self, precision: Precision) -> PackedProduct | Rewritten | None:
        if not weights.packed_tensors(self._weight.tensor, self._plans):
            is_stored = self._dense(self._operands(self._batches, self._rows, dtypes.float16)) is not None
            return rescaled(self._terms, self._a, self._b, self._target, precision) if is_stored else None
        if (instead := rescaled(self._terms, self._a, self._b, self._target, precision)) is not None:
            return instead
        dtype = operand_dtype(self._a, self._b, self._target, precision)
        operands = self._operands(self._batches, self._rows, dtype)
        if (form := self._unpacking(operands)) is None:
            return None
        rows, cols, depth = operands.merged_axes
        tile = _tile(self._target, count(self._batches), rows.size, cols.size)
        a = operands.loadable(self._a, rows)
        return PackedProduct(operands.axes, depth, a, operands.result, self._weights(form, operands), dtype, tile)

    def _grouped(self, precision: Precision) -> PackedProduct | Rewritten | None:
        """Each of the batches becomes a row, and rows that have the same expert are multiplied together."""
        assert self._key is not None and self._experts is not None
        is_plain = not self._rows and self._terms.kept == self._batches + self._cols
        if (
            not is_plain
            or not self._weight.at.axes.isdisjoint(self._batches)
            or (self._target.is_gpu and precision == "exact")
        ):
            return None
        if (instead := rescaled(self._terms, self._a, self._b, self._target, precision)) is not None:
            return instead
        dtype = operand_dtype(self._a, self._b, self._target, precision)
        operands = self._operands([], self._batches, dtype)
        rows, _, depth = operands.merged_axes
        a, form = operands.merged(self._a), self._dense(operands) or self._unpacking(operands)
        start = a.substituted({depth: Index()})
        if form is None or not isinstance(self._key.tensor.device, str) or a.at != start.at + depth.value:
            return None
        groups = grouped(operands.merged(self._key), rows, self._experts, self._target)
        tile = _tile(self._target, self._experts.size, ceildiv(rows.size, self._experts.size), count(self._cols))
        return PackedProduct(operands.axes, depth, a, operands.result, Weights(form, None), dtype, tile, groups)

    def _operands(self, batches: list[Axis], rows: list[Axis], dtype: DType) -> Operands:
        return Operands(self._terms, batches, rows, self._cols, dtype, self._target)

    def _dense(self, operands: Operands) -> Dense[View] | None:
        return weights.dense(operands.merged(self._weight), operands.merged_axes[2])

    def _unpacking(self, operands: Operands) -> Unpacking[View] | None:
        if not weights.packed_tensors(self._weight.tensor, self._plans):
            return None
        return weights.unpacking(operands.merged(self._weight), operands.merged_axes[2], self._plans)

    def _weights(self, form: Dense[View] | Unpacking[View], operands: Operands) -> Weights[View]:
        if self._key is None or self._experts is None:
            return Weights(form, None)
        return Weights(form, Key(in_runs(self._key.tensor), operands.merged(self._key).at, self._experts))


def _chosen(weight: Element, summed: Sequence[Axis], plans: Mapping[UOp, Plan]) -> tuple[Element | None, Element]:
    """The key that chooses among several matrices, if one does, and the element of the chosen matrix."""
    if isinstance(gather := plans.get(weight.tensor), Gather):
        place = {gather.kept: weight.at, gather.picked: Axis(EXPERT, gather.picked.size).value}
        key, chosen = gather.key.substituted(place), followed(gather.value.substituted(place))
        if key.at.axes.isdisjoint(summed) and any(axis.name == EXPERT for axis in chosen.at.axes):
            return key, chosen
    return None, weight


def _last_run(axes: Sequence[Axis], among: frozenset[Axis]) -> list[Axis]:
    runs = [list(run) for is_among, run in itertools.groupby(axes, among.__contains__) if is_among]
    return runs[-1] if runs else []


def _tile(target: tk.Target, batches: int, rows: int, cols: int) -> Tiles:
    """Each thread unpacks one column. More rows spread that cost, so long as the jobs still fill the GPU."""
    if not target.is_gpu:
        return Tiles(128, 32, 32, 1, 1)
    if is_amd(target):
        tall = Tiles(128, 4 * target.lanes, 32, 4, 1)
        fills = batches * ceildiv(rows, tall.rows) * ceildiv(cols, tall.cols) >= target.multiprocessors
        return tall if rows > 64 and fills else Tiles(64, 128, 32, 128 // target.lanes, 1)
    if not target.overlaps_products:
        return Tiles(64, 128, 32, 4, 3)
    jobs = batches * ceildiv(rows, 128) * ceildiv(cols, 256)
    return Tiles(128, 256, 64, 8, 4) if rows > 64 and 3 * jobs >= target.multiprocessors else Tiles(64, 128, 64, 4, 4)
