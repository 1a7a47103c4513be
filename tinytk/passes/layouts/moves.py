"""Gives tiles their layouts, and moves them from one to another."""

from __future__ import annotations

from dataclasses import replace

from tinygrad.dtype import DType

from ...errors import DoesNotFit
from ...ir.floats import held_as
from ...ir.layout import FRAGMENT, Format, Layout, matrix_layout, wide_layout
from ...ir.record import Record
from ...ir.shared import Arrangement
from ...ir.statements import Declare, Load, Map, MapRows, Share, Transpose
from ...ir.tensors import GlobalWindow
from ...ir.tiles import Operand, Registers, Shape, SharedBuffer, SharedWindow, Window
from ...ir.uops import HALVES
from ...ir.variables import Function, index_below, variable
from ..hardware import Hardware
from ..rewriter import Rewriter

_DEFAULT_RUN = 8  # adjacent columns for each thread, in a tile whose shape products cannot take


class Moves(Rewriter):
    def __init__(self, record: Record, hardware: Hardware):
        super().__init__()
        self.target, self.hardware = record.target, hardware
        self.formats: dict[Registers, Format] = {}
        self.arrangements: dict[SharedBuffer, Arrangement] = {}

    def layout(self, tile: Registers) -> Layout:
        return self.formats[tile].layout

    def default_layout(self, shape: Shape, warps: int, wide: int = 0) -> Layout:
        if wide or any(size > 1 and size % FRAGMENT for size in shape):
            return wide_layout(shape, warps * self.target.lanes, wide or _DEFAULT_RUN)
        return matrix_layout(self.hardware.fragment, shape, warps, self.target.lanes)

    def layout_like(self, tile: Registers, like: Registers) -> Layout:
        rows, cols = (
            self.layout(like).rows.repeated_to(tile.shape[0]),
            self.layout(like).cols.repeated_to(tile.shape[1]),
        )
        return Layout(rows, cols) if rows and cols else self.default_layout(tile.shape, tile.warps)

    def declare(self, tile: Registers, layout: Layout, may_pack: bool = True) -> Registers:
        target = self.target
        packed = may_pack and tile.dtype in HALVES and layout.cols.held % 2 == 0 and target.is_gpu
        self.formats[tile] = Format(layout, packed)
        if (words := self.formats[tile].words * max(tile.dtype.itemsize // 4, 1)) > target.registers:
            raise DoesNotFit(
                f"a {layout.shape} tile needs {words} registers of each of {tile.warps * target.lanes} threads, and "
                f"{target.name} has {target.registers}. Threads divide a size only by its factors of two, so pad one "
                "that has few with a Span that overhangs its tensor. Or use a smaller tile, or more warps",
                self.where,
            )
        self.add(Declare(tile))
        return tile

    def new(self, layout: Layout, dtype: DType, warps: int) -> Registers:
        return self.declare(Registers(layout.shape, dtype, warps), layout)

    def map(self, result: Registers, operands: tuple[Operand, ...], function: Function) -> None:
        layout = self.layout(result)
        held = tuple(self.brought(x, layout.narrowed_to(x.shape), result.warps) for x in operands)
        self.add(Map(result, held, function))

    def map_rows(self, statement: MapRows) -> None:
        """A thread holds whole rows."""
        result, warps = statement.result, statement.result.warps
        held = tuple(
            self.brought(x, self.default_layout(x.shape, warps, x.shape[1]), warps) for x in statement.operands
        )
        self.declare(result, self.default_layout(result.shape, warps, result.shape[1]))
        self.add(replace(statement, operands=held))

    def assign(self, result: Registers, source: Registers) -> Registers:
        self.map(result, (source,), Function.identity(held_as(source.dtype)))
        return result

    def converted(self, tile: Registers, dtype: DType) -> Registers:
        return self.assign(self.new(self.layout(tile), dtype, tile.warps), tile)

    def brought(self, operand: Operand, layout: Layout, warps: int) -> Registers:
        """`operand` in registers of this layout."""
        if not isinstance(operand, Registers):
            return self.load(self.new(layout, operand.dtype, warps), operand)
        if self.layout(operand) == layout:
            return operand
        return self.brought(self.shared(operand), layout, warps)

    def load(self, result: Registers, source: Window) -> Registers:
        if not isinstance(source, GlobalWindow) or not source.casts:
            self.add(Load(result, source))
            return result
        tile = self.load(self.new(self.layout(result), source.stored, result.warps), replace(source, casts=()))
        for dtype in source.casts[:-1]:
            tile = self.converted(tile, dtype)
        return self.assign(result, tile)

    def transposed(self, tile: Registers, result: Registers | None = None) -> Registers:
        layout = self.layout(tile).T
        result = self.declare(result or Registers(layout.shape, tile.dtype, tile.warps), layout, may_pack=False)
        self.add(Transpose(result, tile))
        return result

    def arrange(self, buffer: SharedBuffer, transposed: bool) -> None:
        rows, cols = buffer.shape[::-1] if transposed else buffer.shape
        if self.target.is_gpu and not self.hardware.row_padding:
            arrangement = Arrangement.swizzled(rows, cols, buffer.dtype)
        else:
            arrangement = Arrangement(rows, cols, buffer.dtype)
            if rows > 1 and cols * buffer.dtype.itemsize % 32 == 0:
                arrangement = replace(arrangement, padding=self.hardware.row_padding, skew=self.hardware.skew)
        self.arrangements[buffer] = replace(arrangement, transposed=transposed)

    def shared(
        self, tile: Registers, window: SharedWindow | None = None, transposed: bool | None = None
    ) -> SharedWindow:
        """Unless told, it is stored along whichever axis a thread holds more adjacent elements of."""
        window = window or SharedBuffer(tile.shape, tile.dtype, tile.warps).whole(index_below(variable("copy"), 2))
        layout = self.layout(tile)
        transposed = layout.rows.run > layout.cols.run if transposed is None else transposed
        self.arrange(window.buffer, transposed)
        self.add(Share(window.T, self.transposed(tile)) if transposed else Share(window, tile))
        return window
