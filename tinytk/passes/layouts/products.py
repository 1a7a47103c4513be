"""Brings a product's operands to where its instructions want them."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from ...ir.layout import FRAGMENT, Axis, Digit, Layout
from ...ir.scalar import divides
from ...ir.statements import Map, Product
from ...ir.tiles import Registers, SharedWindow
from ...ir.uops import FP8, HALVES
from ...ir.variables import Function, variable
from . import emulation
from .moves import Moves


def multiply(moves: Moves, product: Product) -> None:
    result, warps = product.result, product.result.warps
    layout = moves.default_layout(result.shape, warps)
    is_rounded = product.a.dtype in FP8 and moves.hardware.rounds_fp8_sums
    loses_bits = product.accumulate and is_rounded and not product.fast_sums
    if moves.layout(result) != layout or result in (product.a, product.b) or loses_bits:
        apart = moves.new(layout, result.dtype, warps)
        multiply(moves, Product(apart, product.a, product.b, accumulate=False))
        before, term = variable("x", result.dtype), variable("x", result.dtype)
        moves.map(result, (result, apart), Function((before, term), (before + term,)))
    elif not moves.target.is_gpu:
        moves.add(replace(product, a=_held(moves, product.a, warps), b=_held(moves, product.b, warps)))
    elif product.a.dtype in HALVES:
        a = _left_operand(moves, product.a, layout)
        b = moves.shared(product.b) if isinstance(product.b, Registers) else product.b
        if moves.target.overlaps_products:
            _align_panels(moves, b, layout)
        moves.add(replace(product, a=a, b=b))
    elif product.a.dtype in moves.target.native_operands:
        a, b = _along_sum(moves, product.a, warps, axis=1), _along_sum(moves, product.b, warps, axis=0)
        moves.add(replace(product, a=a, b=b))
    else:
        _emulated(moves, product)


def _align_panels(moves: Moves, b: SharedWindow, result: Layout) -> None:
    """An instruction that starts inside a panel must end in it, so each warpgroup's columns should be whole panels."""
    arrangement, own_cols = moves.arrangements[b.buffer], result.cols.held * 4
    panels_divide_cols = arrangement.swizzle > 0 and arrangement.transposed == b.transposed
    if panels_divide_cols and arrangement.panel_cols < own_cols < b.shape[1]:
        swizzle = math.gcd(own_cols * b.dtype.itemsize, arrangement.swizzle)
        moves.arrangements[b.buffer] = replace(arrangement, swizzle=swizzle)


def _held(moves: Moves, operand: Registers | SharedWindow, warps: int) -> Registers:
    if isinstance(operand, Registers):
        return operand
    return moves.brought(operand, moves.default_layout(operand.shape, warps), warps)


def _along_sum(moves: Moves, operand: Registers | SharedWindow, warps: int, axis: int) -> SharedWindow:
    """In shared memory, with the summed `axis` adjacent. Only 16-bit elements can be transposed as they load."""
    if isinstance(operand, SharedWindow):
        arrangement, unit = moves.arrangements[operand.buffer], 16 // operand.dtype.itemsize
        is_adjacent = (arrangement.transposed != operand.transposed) == (axis == 0)
        if is_adjacent and arrangement.cols % unit == 0 and divides(unit, operand.corner[not arrangement.transposed]):
            return operand
    return moves.shared(_held(moves, operand, warps), transposed=axis == 0)


def _emulated(moves: Moves, product: Product) -> None:
    a, b = (_terms(moves, _held(moves, x, product.result.warps)) for x in (product.a, product.b))
    for count, (left, right) in enumerate(itertools.product(a, map(moves.shared, b))):
        multiply(moves, Product(product.result, left, right, accumulate=product.accumulate or count > 0))


def _terms(moves: Moves, tile: Registers) -> list[Registers]:
    dtype, functions = emulation.as_halves(tile.dtype)
    terms = [moves.new(moves.layout(tile), dtype, tile.warps) for _ in functions]
    for term, function in zip(terms, functions, strict=True):
        moves.add(Map(term, (tile,), function))
    return terms


def _left_operand(moves: Moves, a: Registers | SharedWindow, result: Layout) -> Registers | SharedWindow:
    """It stays in registers if each warp holds whole rows of it, the same ones as of the result."""
    if isinstance(a, SharedWindow):
        return a
    whole_rows = Axis.of(*moves.hardware.fragment.cols.digits, Digit(a.shape[1] // FRAGMENT))
    if moves.layout(a) != Layout(result.rows, whole_rows):
        return moves.shared(a)
    return a if moves.formats[a].packed else moves.converted(a, a.dtype)
