"""Finds matrix products: sums of one factor times another, where each factor has an axis that the other lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import round_up

import tinytk as tk

from ..kernels.matmul.tiles import Problem, Schedule, best_schedule
from .expressions import Unsupported
from .indices import Axis, Index
from .plans import Reordered, Split, TiledProduct
from .settings import Precision
from .terms import Terms, count, factors_of, merged, position
from .views import FLOATS, HALVES, Element, followed, is_static, size_of

_TILE = 64  # a shorter axis wastes some of each tile
_SHORTEST_RUN = 16  # of the rows or the columns, when more of them lie elsewhere
_LARGEST_COPY = 4  # of an operand, over the tensor that it is a view of
_MOST_TINY_MATRICES, _TINY = 512, 16**3
_LEAST_WORK = 2**22  # multiply-adds; under this, a copy that aligns an operand costs more than it saves
_LOAD_BYTES, _SECTOR_BYTES = 16, 32


def is_product(reduce: UOp) -> bool:
    return is_static(reduce) and len({factor for factor, _ in _runs(Terms(reduce))}) == 2


def _runs(terms: Terms) -> list[tuple[Element, list[Axis]]]:
    """Each stretch of the result's axes that only one factor has, with that factor."""
    factors = factors_of(terms)
    if not all(set(terms.summed) <= factor.at.axes for factor in factors):
        return []
    owners = {axis: [factor for factor in factors if axis in factor.at.axes] for axis in terms.kept}
    return [(own[0], list(run)) for own, run in itertools.groupby(terms.kept, owners.__getitem__) if len(own) == 1]


def plan_product(
    terms: Terms, target: tk.Target, precision: Precision, may_split: bool
) -> TiledProduct | Split | Reordered | None:
    runs = _runs(terms)
    last_runs = dict(runs)
    if len(last_runs) < 2:
        return None
    b = runs[-1][0]  # so that the columns are the result's faster axis
    (a,) = last_runs.keys() - {b}
    dtype = operand_dtype(a, b, target, precision)
    rows, cols = (_strided_suffix(last_runs[factor], factor) for factor in (a, b))
    for factor in (a, b):
        if count(factor.at.axes) > _LARGEST_COPY * size_of(factor.tensor):
            raise Unsupported("it is a product over windows that overlap")
    if len(runs) > 2 and min(count(rows), count(cols)) < _SHORTEST_RUN:
        return _grouped(terms, a, b)
    batches = [axis for axis in terms.kept if axis not in rows + cols]
    is_row_major = b.at.at(dict.fromkeys(b.at.axes, 0) | {cols[-1]: 1}) == b.at.constant + 1
    problem = Problem(count(batches), count(rows), count(cols), count(terms.summed), is_row_major=is_row_major)
    if problem.batches > _MOST_TINY_MATRICES and problem.rows * problem.cols * problem.depth < _TINY:
        raise Unsupported("it is a product of many tiny matrices")
    schedule = _schedule(terms, (a, b), problem, target, may_split)
    if schedule.parts > 1:
        return Split(schedule.parts)
    operands = Operands(terms, batches, rows, cols, dtype, target)
    down, across, depth = operands.merged_axes
    a, b = operands.loadable(a, down), operands.loadable(b, across)
    return TiledProduct(operands.axes, depth, a, operands.result, b, dtype, schedule.tile)


def _grouped(terms: Terms, a: Element, b: Element) -> Reordered:
    """The batches, then all of the rows' axes, and then all of the columns'."""
    groups = [(axis in b.at.axes) - (axis in a.at.axes) for axis in terms.axes[len(terms.axes) - terms.rank :]]
    return Reordered(tuple(sorted(range(terms.rank), key=lambda i: (0, -1, 1).index(groups[i]))))


def operand_dtype(a: Element, b: Element, target: tk.Target, precision: Precision) -> DType:
    kinds = {a.tensor.dtype, b.tensor.dtype} - {dtypes.weakfloat}
    if not kinds or not kinds <= set(FLOATS):
        raise Unsupported(f"it is a product of {a.tensor.dtype} and {b.tensor.dtype}")
    if not target.is_gpu:
        return dtypes.float32
    if len(kinds) == 1 and (kind := kinds.pop()) in HALVES:
        return kind
    if precision == "bfloat16":
        return dtypes.bfloat16
    if precision == "exact":
        raise Unsupported('it is a product of float32, and float32="exact" rules out the tensor cores')
    return dtypes.float32


def _strided_suffix(run: Sequence[Axis], *factors: Element) -> list[Axis]:
    """The most axes at the end of `run` that are one axis in memory, unless that is short. Otherwise a copy is due."""

    def is_strided(axes: Sequence[Axis], factor: Element) -> bool:
        whole = Axis("whole", count(axes))
        others = {axis: Index() for axis in factor.at.axes}
        return factor.at.substituted(others | merged(axes, whole)).strides([whole]) is not None

    suffixes = (list(run[start:]) for start in range(len(run)) if count(run[start:]) >= _TILE)
    return next((axes for axes in suffixes if all(is_strided(axes, factor) for factor in factors)), list(run))


def _schedule(
    terms: Terms, factors: Sequence[Element], problem: Problem, target: tk.Target, may_split: bool
) -> Schedule:
    """Summed axes that are not one axis in memory become parts, if their results are smaller than the operands."""
    unsplit = best_schedule(target, problem, [1])
    if not may_split:
        return unsplit
    parts = problem.depth // count(_strided_suffix(terms.summed, *factors))
    if parts > 1 and parts * count(terms.kept) <= sum(count(factor.at.axes) for factor in factors):
        return unsplit._replace(parts=parts)
    counts = [parts for parts in range(1, 33) if problem.depth % (8 * parts) == 0 and target.overlaps_products]
    return best_schedule(target, problem, counts or [1])


class Operands:
    """Merges a product's axes into rows, columns and depth, and copies each operand that cannot be read in place."""

    def __init__(
        self, terms: Terms, batches: list[Axis], rows: list[Axis], cols: list[Axis], dtype: DType, target: tk.Target
    ):
        self._terms, self._batches, self._dtype, self._target = terms, batches, dtype, target
        groups = {"rows": rows, "cols": cols, "depth": terms.summed}
        self._groups = {Axis(name, count(axes)): axes for name, axes in groups.items()}
        self._merged = {old: new for into, axes in self._groups.items() for old, new in merged(axes, into).items()}
        self.merged_axes = tuple(self._groups)
        self.axes = (*batches, *self.merged_axes[:2])
        self.result = position(terms.kept).substituted(self._merged)

    def merged(self, factor: Element) -> Element:
        return factor.substituted(self._merged)

    def strided(self, factor: Element, outer: Axis) -> Element:
        depth = self.merged_axes[2]
        is_strided = self.merged(factor).at.strides([*self._batches, outer, depth]) is not None
        return (
            self.merged(factor)
            if is_strided and factor.tensor.dtype not in dtypes.weaks
            else self._copied(factor, outer, depth)
        )

    def loadable(self, factor: Element, outer: Axis) -> Element:
        """Also aligned and converted, where streams need that."""
        in_place, depth = self.strided(factor, outer), self.merged_axes[2]
        strides = in_place.at.strides([*self._batches, outer, depth])
        assert strides is not None
        if in_place.tensor is not factor.tensor:
            return in_place
        if not self._target.is_gpu or count(self._terms.axes) < _LEAST_WORK:
            return in_place
        steps = [in_place.at.constant, *(stride for stride in strides if stride != 1)]
        is_aligned = math.gcd(*steps) * self._dtype.itemsize % _LOAD_BYTES == 0 and 1 in strides[-2:]
        if is_aligned and 1 not in strides[:-2] and factor.tensor.dtype == self._dtype:
            return in_place
        return self._copied(factor, *((depth, outer) if strides[-2] == 1 else (outer, depth)))

    def _copied(self, factor: Element, slow: Axis, fast: Axis) -> Element:
        batches = [axis for axis in self._batches if axis in factor.at.axes]
        wanted = [*batches, *self._groups[slow], *self._groups[fast]]
        width = round_up(fast.size, _SECTOR_BYTES // self._dtype.itemsize) if self._target.is_gpu else fast.size
        matrix = self._terms.factor(factor, wanted).reshape(count(batches) * slow.size, fast.size)
        copy = matrix.cast(self._dtype).pad_to(None, width).contiguous()
        return followed(Element(copy, position([*batches, slow]) * width + fast.value))
