"""Turns reductions and scans into steps within a thread, within a warp and across warps."""

from __future__ import annotations

from ...ir.layout import Axis, Digit, Layout
from ...ir.planned import ReduceInThread, ReduceInWarp, ScanCarry, ScanDigit
from ...ir.statements import Map, Monoid, Reduce, Scan
from ...ir.tiles import Registers
from ...ir.variables import Function
from .moves import Moves

Tiles = tuple[Registers, ...]


def reduce_tile(moves: Moves, reduce: Reduce) -> None:
    tile = reduce.tile if reduce.axis else moves.transposed(reduce.tile)
    terms = _reduced_in_thread(moves, tile, reduce)
    if not reduce.partial:
        terms = _reduced_in_warp(moves, terms, reduce)
    if not reduce.partial and terms.shape[1] > 1:
        gathered = Layout(moves.layout(terms).rows, Axis.of(Digit(terms.shape[1])))
        terms = _reduced_in_thread(moves, moves.brought(terms, gathered, tile.warps), reduce)
    _deliver(moves, terms, reduce.result, reduce.axis)


def _reduced_in_thread(moves: Moves, tile: Registers, reduce: Reduce) -> Registers:
    layout = moves.layout(tile)
    result = moves.new(Layout(layout.rows, layout.cols.across_threads), reduce.result.dtype, tile.warps)
    moves.add(ReduceInThread(result, tile, reduce.combine))
    return result


def _reduced_in_warp(moves: Moves, terms: Registers, reduce: Reduce) -> Registers:
    layout = moves.layout(terms)
    result = moves.new(Layout(layout.rows, layout.cols.across_warps(moves.target.lanes)), terms.dtype, terms.warps)
    moves.add(ReduceInWarp(result, terms, reduce.combine))
    return result


def _deliver(moves: Moves, found: Registers, result: Registers, axis: int) -> None:
    """Reductions and scans work along rows, so those along columns were turned."""
    if axis:
        moves.assign(moves.declare(result, moves.layout(found)), found)
    else:
        moves.transposed(found, result)


def scan_tiles(moves: Moves, scan: Scan) -> None:
    layout, warps = moves.layout(scan.tiles[0]), scan.tiles[0].warps
    pairs = zip(scan.tiles, scan.results, strict=True)
    tiles = tuple(moves.assign(moves.new(layout, result.dtype, warps), tile) for tile, result in pairs)
    if not scan.axis:
        tiles = tuple(map(moves.transposed, tiles))
    totals = _scan_rows(moves, tiles, scan.monoid, inclusive=not scan.exclusive)
    for found, result in zip(tiles + totals, scan.results + scan.totals, strict=True):
        _deliver(moves, found, result, scan.axis)


def _scan_rows(moves: Moves, tiles: Tiles, monoid: Monoid, inclusive: bool) -> Tiles:
    """In place. Totals go up through the digits of the column, and carries come back down. Returns the totals."""
    layout, warps = moves.layout(tiles[0]), tiles[0].warps
    if not layout.cols.digits:
        totals = tuple(moves.converted(tile, tile.dtype) for tile in tiles)
        for tile, identity in () if inclusive else zip(tiles, monoid.identity, strict=True):
            moves.add(Map(tile, (), Function((), (identity,))))
        return totals
    digit, *higher = layout.cols.digits
    gathered: Tiles = ()
    if 0 < digit.stride < moves.target.lanes and digit.size % 2 == 0:  # by shuffles, one bit at a time
        digit, higher = Digit(2, digit.stride), [Digit(digit.size // 2, digit.stride * 2), *higher]
    elif digit.stride:
        whole_run = Layout(layout.rows, Axis.of(Digit(digit.size), *higher))
        gathered = tuple(moves.brought(tile, whole_run, warps) for tile in tiles)
    groups = tuple(moves.new(Layout(layout.rows, Axis.of(*higher)), tile.dtype, warps) for tile in tiles)
    moves.add(ScanDigit(tiles, groups, gathered, digit, monoid, inclusive))
    totals = _scan_rows(moves, groups, monoid, inclusive=False)
    if groups[0].shape[1] > 1:
        moves.add(ScanCarry(tiles, groups, digit, monoid))
    return totals
