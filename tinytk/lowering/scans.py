"""Rules for the steps of a scan. An element is a tuple, with one part from each of several tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tinygrad import UOp

from ..ir import uops
from ..ir.arithmetic import where
from ..ir.planned import ScanCarry, ScanDigit
from ..ir.scalar import Int, Scalar, expression, scalar
from ..ir.tiles import Registers
from .emitter import Emitter

Element: TypeAlias = Sequence[Scalar]


class _Parts:
    def __init__(self, code: Emitter, tiles: Sequence[Registers]):
        self._tiles = [code.tiles[tile] for tile in tiles]
        self.first = self._tiles[0]

    def get(self, r: Int, c: Int) -> Element:
        return [tile.get(r, c) for tile in self._tiles]

    def storing(self, r: Int, c: Int, element: Element) -> list[UOp]:
        return [tile.storing(r, c, part) for tile, part in zip(self._tiles, element, strict=True)]


def scan_digit(code: Emitter, step: ScanDigit) -> None:
    how = _across_warps if step.gathered else _across_lanes if step.digit.stride else _within_thread
    how(code, step, _Parts(code, step.tiles), _Parts(code, step.groups))


def scan_carry(code: Emitter, step: ScanCarry) -> None:
    tiles, groups = _Parts(code, step.tiles), _Parts(code, step.groups)
    for r, c in tiles.first.each():
        before = groups.get(r, c if step.digit.stride else c // step.digit.size)
        code.add(uops.together(tiles.storing(r, c, step.monoid.combine(*before, *tiles.get(r, c)))))


def _within_thread(code: Emitter, step: ScanDigit, tiles: _Parts, groups: _Parts) -> None:
    size, monoid = step.digit.size, step.monoid
    for r, group in groups.first.each():
        first = group * size + _in_order(step, 0)
        code.add(uops.together(groups.storing(r, group, tiles.get(r, first))))
        if not step.inclusive:
            code.add(uops.together(tiles.storing(r, first, monoid.identity)))
        for i in code.in_turn(size - 1):
            c = group * size + _in_order(step, i + 1)
            before = groups.get(r, group)
            after = monoid.combine(*before, *tiles.get(r, c))
            prefix = after if step.inclusive else before
            code.add(uops.together(tiles.storing(r, c, prefix) + groups.storing(r, group, after)))


def _across_lanes(code: Emitter, step: ScanDigit, tiles: _Parts, groups: _Parts) -> None:
    is_later = _in_order(step, tiles.first.thread // step.digit.stride % 2) == 1
    for r, c in tiles.first.each():
        mine = tiles.get(r, c)
        other = [Scalar(code.shuffle(expression(part), step.digit.stride)) for part in mine]
        both = step.monoid.combine(*_select(is_later, other, mine), *_select(is_later, mine, other))
        prefix = _select(is_later, both, mine) if step.inclusive else _select(is_later, other, step.monoid.identity)
        code.add(uops.together(tiles.storing(r, c, prefix) + groups.storing(r, c, both)))


def _across_warps(code: Emitter, step: ScanDigit, tiles: _Parts, groups: _Parts) -> None:
    (size, stride), monoid, gathered = step.digit, step.monoid, _Parts(code, step.gathered)
    mine = _in_order(step, tiles.first.thread // stride % size)
    for r, c in tiles.first.each():
        code.add(uops.together(tiles.storing(r, c, monoid.identity) + groups.storing(r, c, monoid.identity)))
        for i in code.in_turn(size):
            after = monoid.combine(*groups.get(r, c), *gathered.get(r, c * size + _in_order(step, i)))
            prefix = _select(i <= mine if step.inclusive else i < mine, after, tiles.get(r, c))
            code.add(uops.together(tiles.storing(r, c, prefix) + groups.storing(r, c, after)))


def _in_order(step: ScanDigit, index: Int) -> Scalar:
    return scalar(step.digit.size - 1 - index if step.monoid.reverse else index)


def _select(condition: Scalar, a: Element, b: Element) -> Element:
    return [where(condition, x, y) for x, y in zip(a, b, strict=True)]
