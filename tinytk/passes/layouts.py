"""The layout pass: decides which thread holds each element, and how each shared tile is arranged.

Afterwards a statement's register operands have the layouts that it needs. Where one did not, it has gone through
shared memory; and reductions and scans have become steps within a thread, within a warp and across warps.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tinygrad.dtype import DType

from ..errors import DoesNotFit
from ..ir.floats import held_as
from ..ir.layout import FRAGMENT, Axis, Digit, Format, Layout, matrix_layout, wide_layout
from ..ir.planned import Pick, ReduceInThread, ReduceInWarp, ScanCarry, ScanDigit
from ..ir.record import Record
from ..ir.scalar import divides, known, scalar
from ..ir.shared import Arrangement
from ..ir.statements import (
    Allocate,
    Declare,
    Insert,
    Load,
    Map,
    Monoid,
    Open,
    Product,
    Reduce,
    Scan,
    Share,
    Slice,
    Statement,
    Transpose,
)
from ..ir.tensors import GlobalWindow
from ..ir.tiles import Cut, Operand, Registers, Shape, SharedBuffer, SharedWindow, Window
from ..ir.uops import FP8, HALVES
from ..ir.variables import Function, index_below, variable
from . import emulation
from .hardware import Hardware
from .rewriter import Rewriter

_DEFAULT_RUN = 8  # adjacent columns for each thread, in a tile whose shape products cannot take

Tiles = tuple[Registers, ...]


def assign_layouts(record: Record, hardware: Hardware) -> Record:
    layouts = _Layouts(record, hardware)
    body = layouts.rewrite(record.body)
    return replace(record, body=body, formats=layouts.formats, arrangements=layouts.arrangements)


def find_layout(record: Record, tile: Registers, hardware: Hardware) -> Layout:
    """A tile's layout depends only on the statements before it, so `record` may be unfinished."""
    return assign_layouts(record, hardware).formats[tile].layout


class _Layouts(Rewriter):
    def __init__(self, record: Record, hardware: Hardware):
        super().__init__()
        self._target, self._hardware = record.target, hardware
        self.formats: dict[Registers, Format] = {}
        self.arrangements: dict[SharedBuffer, Arrangement] = {}

    def visit(self, statement: Statement) -> None:
        match statement:
            case Declare(tile=tile, like=None):
                self._declare(tile, self._default_layout(tile.shape, tile.warps, statement.wide))
            case Declare(tile=tile, like=Registers() as like):
                self._declare(tile, self._layout_like(tile, like))
            case Map():
                self._map(statement.result, statement.operands, statement.function)
            case Load():
                self._load(statement.result, statement.source)
            case Transpose():
                self._transposed(statement.tile, statement.result)
            case Slice():
                self._slice(statement)
            case Insert():
                self._insert(statement)
            case Reduce():
                self._reduce(statement)
            case Scan():
                self._scan(statement)
            case Product():
                self._product(statement)
            case Share():
                self._shared(statement.tile, statement.target)
            case Allocate():
                self._arrange(statement.buffer, transposed=False)
                self.add(statement)
            case Open():
                for slot, source in zip(statement.queue.slots, statement.queue.sources, strict=True):
                    self._arrange(slot, transposed=source.is_by_columns)  # so that copying needs no transpose
                self.add(statement)
            case _:
                super().visit(statement)

    # ---- registers ----

    def _layout(self, tile: Registers) -> Layout:
        return self.formats[tile].layout

    def _default_layout(self, shape: Shape, warps: int, wide: int = 0) -> Layout:
        if wide or any(size > 1 and size % FRAGMENT for size in shape):
            return wide_layout(shape, warps * self._target.lanes, wide or _DEFAULT_RUN)
        return matrix_layout(self._hardware.fragment, shape, warps, self._target.lanes)

    def _layout_like(self, tile: Registers, like: Registers) -> Layout:
        rows, cols = (
            self._layout(like).rows.repeated_to(tile.shape[0]),
            self._layout(like).cols.repeated_to(tile.shape[1]),
        )
        return Layout(rows, cols) if rows and cols else self._default_layout(tile.shape, tile.warps)

    def _declare(self, tile: Registers, layout: Layout, may_pack: bool = True) -> Registers:
        target = self._target
        packed = may_pack and tile.dtype in HALVES and layout.cols.held % 2 == 0 and target.is_gpu
        self.formats[tile] = Format(layout, packed)
        if (words := self.formats[tile].words * max(tile.dtype.itemsize // 4, 1)) > target.registers:
            raise DoesNotFit(
                f"a {layout.shape} tile needs {words} registers of each of {tile.warps * target.lanes} threads, and "
                f"{target.name} has {target.registers}. Use a smaller tile or more warps. Sizes that are multiples of "
                "16 or powers of two divide best, and a Span may overhang its tensor",
                self.where,
            )
        self.add(Declare(tile))
        return tile

    def _new(self, layout: Layout, dtype: DType, warps: int) -> Registers:
        return self._declare(Registers(layout.shape, dtype, warps), layout)

    def _map(self, result: Registers, operands: tuple[Operand, ...], function: Function) -> None:
        layout = self._layout(result)
        held = tuple(self._brought(x, layout.narrowed_to(x.shape), result.warps) for x in operands)
        self.add(Map(result, held, function))

    def _assign(self, result: Registers, source: Registers) -> Registers:
        self._map(result, (source,), Function.identity(held_as(source.dtype)))
        return result

    def _converted(self, tile: Registers, dtype: DType) -> Registers:
        return self._assign(self._new(self._layout(tile), dtype, tile.warps), tile)

    def _brought(self, operand: Operand, layout: Layout, warps: int) -> Registers:
        """`operand` in registers of this layout."""
        if not isinstance(operand, Registers):
            return self._load(self._new(layout, operand.dtype, warps), operand)
        if self._layout(operand) == layout:
            return operand
        return self._brought(self._shared(operand), layout, warps)

    def _load(self, result: Registers, source: Window) -> Registers:
        if not isinstance(source, GlobalWindow) or not source.casts:
            self.add(Load(result, source))
            return result
        tile = self._load(self._new(self._layout(result), source.stored, result.warps), replace(source, casts=()))
        for dtype in source.casts[:-1]:
            tile = self._converted(tile, dtype)
        return self._assign(result, tile)

    def _transposed(self, tile: Registers, result: Registers | None = None) -> Registers:
        layout = self._layout(tile).T
        result = self._declare(result or Registers(layout.shape, tile.dtype, tile.warps), layout, may_pack=False)
        self.add(Transpose(result, tile))
        return result

    # ---- slices ----

    def _slice(self, part: Slice) -> None:
        result = part.result
        if own := self._within_threads(part.tile, part.cuts):
            self.add(Pick(self._declare(result, own[0]), part.tile, own[1], inserts=False))
        else:
            self._declare(result, self._default_layout(result.shape, result.warps))
            self.add(Pick(result, self._shared(part.tile), part.cuts, inserts=False))

    def _insert(self, part: Insert) -> None:
        if own := self._within_threads(part.result, part.cuts):
            self.add(Pick(part.result, self._brought(part.tile, own[0], part.tile.warps), own[1], inserts=True))
        else:
            self.add(Pick(part.result, self._shared(part.tile), part.cuts, inserts=True))

    def _within_threads(self, tile: Registers, cuts: tuple[Cut, Cut]) -> tuple[Layout, tuple[Cut, Cut]] | None:
        """A slice's layout and which of a thread's own elements it has, if none need move."""
        found = []
        for axis, cut in zip((self._layout(tile).rows, self._layout(tile).cols), cuts, strict=True):
            if (start := known(cut.start)) is None or (sliced := axis.sliced(start, cut.step, cut.size)) is None:
                return None
            found.append((sliced[0], Cut(scalar(sliced[1]), cut.step, sliced[0].held)))
        (rows, down), (cols, across) = found
        return Layout(rows, cols), (down, across)

    # ---- shared memory ----

    def _arrange(self, buffer: SharedBuffer, transposed: bool) -> None:
        rows, cols = buffer.shape[::-1] if transposed else buffer.shape
        if self._target.is_gpu and not self._hardware.row_padding:
            arrangement = Arrangement.swizzled(rows, cols, buffer.dtype)
        else:
            needs_padding = rows > 1 and cols * buffer.dtype.itemsize % 32 == 0
            arrangement = Arrangement(rows, cols, buffer.dtype, padding=self._hardware.row_padding * needs_padding)
        self.arrangements[buffer] = replace(arrangement, transposed=transposed)

    def _shared(
        self, tile: Registers, window: SharedWindow | None = None, transposed: bool | None = None
    ) -> SharedWindow:
        """Unless told, it is stored along whichever axis a thread holds more adjacent elements of."""
        window = window or SharedBuffer(tile.shape, tile.dtype, tile.warps).whole(index_below(variable("copy"), 2))
        layout = self._layout(tile)
        transposed = layout.rows.run > layout.cols.run if transposed is None else transposed
        self._arrange(window.buffer, transposed)
        self.add(Share(window.T, self._transposed(tile)) if transposed else Share(window, tile))
        return window

    # ---- products ----

    def _product(self, product: Product) -> None:
        result, warps = product.result, product.result.warps
        layout = self._default_layout(result.shape, warps)
        loses_bits = product.accumulate and product.a.dtype in FP8 and self._hardware.rounds_fp8_sums
        if self._layout(result) != layout or result in (product.a, product.b) or loses_bits:
            apart = self._new(layout, result.dtype, warps)
            self._product(Product(apart, product.a, product.b, accumulate=False))
            before, term = variable("x", result.dtype), variable("x", result.dtype)
            self._map(result, (result, apart), Function((before, term), (before + term,)))
        elif not self._target.is_gpu:
            self.add(replace(product, a=self._held(product.a, warps), b=self._held(product.b, warps)))
        elif product.a.dtype in HALVES:
            a = self._left_operand(product.a, layout)
            b = self._shared(product.b) if isinstance(product.b, Registers) else product.b
            self.add(replace(product, a=a, b=b))
        elif product.a.dtype in self._target.native_operands:
            a, b = self._along_sum(product.a, warps, axis=1), self._along_sum(product.b, warps, axis=0)
            self.add(replace(product, a=a, b=b))
        else:
            self._emulated(product)

    def _held(self, operand: Registers | SharedWindow, warps: int) -> Registers:
        return (
            operand
            if isinstance(operand, Registers)
            else self._brought(operand, self._default_layout(operand.shape, warps), warps)
        )

    def _along_sum(self, operand: Registers | SharedWindow, warps: int, axis: int) -> SharedWindow:
        """In shared memory, with the summed `axis` adjacent. Only 16-bit elements can be transposed as they load."""
        if isinstance(operand, SharedWindow):
            arrangement, unit = self.arrangements[operand.buffer], 16 // operand.dtype.itemsize
            is_adjacent = (arrangement.transposed != operand.transposed) == (axis == 0)
            if (
                is_adjacent
                and arrangement.cols % unit == 0
                and divides(unit, operand.corner[not arrangement.transposed])
            ):
                return operand
        return self._shared(self._held(operand, warps), transposed=axis == 0)

    def _emulated(self, product: Product) -> None:
        a, b = (self._terms(self._held(x, product.result.warps)) for x in (product.a, product.b))
        for count, (left, right) in enumerate(itertools.product(a, map(self._shared, b))):
            self._product(Product(product.result, left, right, accumulate=product.accumulate or count > 0))

    def _terms(self, tile: Registers) -> list[Registers]:
        dtype, functions = emulation.as_halves(tile.dtype)
        terms = [self._new(self._layout(tile), dtype, tile.warps) for _ in functions]
        for term, function in zip(terms, functions, strict=True):
            self.add(Map(term, (tile,), function))
        return terms

    def _left_operand(self, a: Registers | SharedWindow, result: Layout) -> Registers | SharedWindow:
        """It stays in registers if each warp holds whole rows of it, the same ones as of the result."""
        if isinstance(a, SharedWindow):
            return a
        whole_rows = Axis.of(*self._hardware.fragment.cols.digits, Digit(a.shape[1] // FRAGMENT))
        if self._layout(a) != Layout(result.rows, whole_rows):
            return self._shared(a)
        return a if self.formats[a].packed else self._converted(a, a.dtype)

    # ---- reductions ----

    def _reduce(self, reduce: Reduce) -> None:
        tile = reduce.tile if reduce.axis else self._transposed(reduce.tile)
        terms = self._reduced_in_thread(tile, reduce)
        if not reduce.partial:
            terms = self._reduced_in_warp(terms, reduce)
        if not reduce.partial and terms.shape[1] > 1:
            gathered = Layout(self._layout(terms).rows, Axis.of(Digit(terms.shape[1])))
            terms = self._reduced_in_thread(self._brought(terms, gathered, tile.warps), reduce)
        self._deliver(terms, reduce.result, reduce.axis)

    def _reduced_in_thread(self, tile: Registers, reduce: Reduce) -> Registers:
        layout = self._layout(tile)
        result = self._new(Layout(layout.rows, layout.cols.across_threads), reduce.result.dtype, tile.warps)
        self.add(ReduceInThread(result, tile, reduce.combine))
        return result

    def _reduced_in_warp(self, terms: Registers, reduce: Reduce) -> Registers:
        layout = self._layout(terms)
        result = self._new(Layout(layout.rows, layout.cols.across_warps(self._target.lanes)), terms.dtype, terms.warps)
        self.add(ReduceInWarp(result, terms, reduce.combine))
        return result

    def _deliver(self, found: Registers, result: Registers, axis: int) -> None:
        """Reductions and scans work along rows, so those along columns were turned."""
        if axis:
            self._assign(self._declare(result, self._layout(found)), found)
        else:
            self._transposed(found, result)

    # ---- scans ----

    def _scan(self, scan: Scan) -> None:
        layout, warps = self._layout(scan.tiles[0]), scan.tiles[0].warps
        pairs = zip(scan.tiles, scan.results, strict=True)
        tiles = tuple(self._assign(self._new(layout, result.dtype, warps), tile) for tile, result in pairs)
        if not scan.axis:
            tiles = tuple(map(self._transposed, tiles))
        totals = self._scan_rows(tiles, scan.monoid, inclusive=not scan.exclusive)
        for found, result in zip(tiles + totals, scan.results + scan.totals, strict=True):
            self._deliver(found, result, scan.axis)

    def _scan_rows(self, tiles: Tiles, monoid: Monoid, inclusive: bool) -> Tiles:
        """In place. Totals go up through the digits of the column, and carries come back down. Returns the totals."""
        layout, warps = self._layout(tiles[0]), tiles[0].warps
        if not layout.cols.digits:
            totals = tuple(self._converted(tile, tile.dtype) for tile in tiles)
            for tile, identity in () if inclusive else zip(tiles, monoid.identity, strict=True):
                self.add(Map(tile, (), Function((), (identity,))))
            return totals
        digit, *higher = layout.cols.digits
        gathered: Tiles = ()
        if 0 < digit.stride < self._target.lanes and digit.size % 2 == 0:  # by shuffles, one bit at a time
            digit, higher = Digit(2, digit.stride), [Digit(digit.size // 2, digit.stride * 2), *higher]
        elif digit.stride:
            whole_run = Layout(layout.rows, Axis.of(Digit(digit.size), *higher))
            gathered = tuple(self._brought(tile, whole_run, warps) for tile in tiles)
        groups = tuple(self._new(Layout(layout.rows, Axis.of(*higher)), tile.dtype, warps) for tile in tiles)
        self.add(ScanDigit(tiles, groups, gathered, digit, monoid, inclusive))
        totals = self._scan_rows(groups, monoid, inclusive=False)
        if groups[0].shape[1] > 1:
            self.add(ScanCarry(tiles, groups, digit, monoid))
        return totals
