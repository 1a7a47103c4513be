"""The layout pass: decides which thread holds each element, and how each shared tile is arranged.

Afterwards a statement's register operands have the layouts that it needs. Where one did not, it has gone through
shared memory; and reductions and scans have become steps within a thread, within a warp and across warps.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from ...ir.layout import Layout
from ...ir.record import Record
from ...ir.statements import (
    Allocate,
    Declare,
    Exchange,
    Insert,
    Load,
    Map,
    MapRows,
    Open,
    Product,
    Reduce,
    Scan,
    Share,
    Slice,
    Statement,
    Transpose,
    walk,
)
from ...ir.tensors import GlobalWindow
from ...ir.tiles import Registers, SharedBuffer, SharedWindow
from ...ir.uops import HALVES
from ..hardware import Hardware
from . import collectives, products, slices
from .moves import Moves

_LEAST_TURNED_RUN = 4


def assign_layouts(record: Record, hardware: Hardware) -> Record:
    layouts = _Layouts(record, hardware)
    body = layouts.rewrite(record.body)
    return replace(record, body=body, formats=layouts.formats, arrangements=layouts.arrangements)


def find_layout(record: Record, tile: Registers, hardware: Hardware) -> Layout:
    """A tile's layout depends only on the statements before it, so `record` may be unfinished."""
    return assign_layouts(record, hardware).formats[tile].layout


class _Layouts(Moves):
    def __init__(self, record: Record, hardware: Hardware):
        super().__init__(record, hardware)
        self._cluster = record.cluster
        self._wanted = _wanted_transposes(record) if hardware.turns_streams else {}

    def visit(self, statement: Statement) -> None:
        match statement:
            case Declare(tile=tile, like=None):
                self.declare(tile, self.default_layout(tile.shape, tile.warps, statement.wide))
            case Declare(tile=tile, like=Registers() as like):
                self.declare(tile, self.layout_like(tile, like))
            case Map():
                self.map(statement.result, statement.operands, statement.function)
            case MapRows():
                self.map_rows(statement)
            case Load():
                self.load(statement.result, statement.source)
            case Transpose():
                self.transposed(statement.tile, statement.result)
            case Slice():
                slices.take(self, statement)
            case Insert():
                slices.insert(self, statement)
            case Reduce():
                collectives.reduce_tile(self, statement)
            case Scan():
                collectives.scan_tiles(self, statement)
            case Product():
                products.multiply(self, statement)
            case Share():
                self.shared(statement.tile, statement.target)
            case Exchange():
                self._exchange(statement)
            case Allocate():
                self.arrange(statement.buffer, transposed=False)
                self.add(statement)
            case Open():
                for slot, (source, *_) in zip(statement.queue.slots, statement.queue.sources, strict=True):
                    self.arrange(slot, transposed=self._is_stored_transposed(slot, source))
                self.add(statement)
            case _:
                super().visit(statement)

    def _exchange(self, exchange: Exchange) -> None:
        """A thread sends its registers to the same thread of another block, so every share is held as the first is."""
        first_share = exchange.tiles[: len(exchange.tiles) // self._cluster]
        sent = []
        for tile, result, model in zip(exchange.tiles, exchange.results, itertools.cycle(first_share)):
            self.declare(result, self.layout(model))
            is_alike = self.formats[tile] == self.formats[result]
            sent.append(tile if is_alike else self.assign(self.new(self.layout(model), tile.dtype, tile.warps), tile))
        self.add(Exchange(exchange.results, tuple(sent)))

    def _is_stored_transposed(self, slot: SharedBuffer, source: GlobalWindow) -> bool:
        """As its source is, unless all its readers want the opposite and the copy can give them that."""
        is_wide = source.is_near and max(source.run, source.T.run) >= _LEAST_TURNED_RUN
        if slot.dtype in HALVES and is_wide and self._wanted.get(slot) == {not source.is_by_columns}:
            return not source.is_by_columns
        return source.is_by_columns


def _wanted_transposes(record: Record) -> dict[SharedBuffer, set[bool]]:
    """A product wants the summed axis adjacent, and any other reader its rows."""
    wanted = defaultdict(set)
    for statement in walk(record.body):
        is_product = isinstance(statement, Product)
        for place, tile in enumerate(statement.operands_and_results):
            if isinstance(tile, SharedWindow):
                wanted[tile.buffer].add(tile.transposed != (is_product and place == 1))
    return wanted
