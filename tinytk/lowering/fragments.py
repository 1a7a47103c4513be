"""Products on GPUs whose matrix instructions take both operands from a warp's registers."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple, TypeAlias

from tinygrad import UOp
from tinygrad.dtype import DType

from ..ir.layout import FRAGMENT, Axis, Digit, Layout
from ..ir.scalar import Scalar, scalar
from ..ir.shared import SharedView
from ..ir.statements import Product
from ..ir.tiles import Registers, SharedWindow
from . import transfer
from .emitter import Emitter, Held

_RIGHT_FRAGMENTS = 4  # held at a time

Kinds: TypeAlias = tuple[DType, DType]  # of a product's two operands


class Fragment(NamedTuple):
    """A 16 x 16 part of a warp's share of a tile. The thread's own elements of it start at `r` and `c`."""

    tile: Held
    r: Scalar
    c: Scalar
    step: int = 1  # between those along a row, where several fragments are interleaved

    def cell(self, r: int, c: int) -> UOp:
        return self.tile.cell(self.r + r, self.c + c)

    def word(self, r: int, c: int) -> UOp:
        return self.tile.word(self.r + r, self.c + c)


class FragmentEmitter(Emitter):
    fragment: ClassVar[Layout]  # of the result and the left operand
    right_fragment: ClassVar[Layout]  # of the right operand, transposed
    deepest: ClassVar[int] = 1  # the fragments along the sum that `multiply` takes at once

    def multiply(self, result: Fragment, a: Fragment, b: Fragment, kinds: Kinds) -> None:
        """result += a @ b.T. The fragments hold the operands' bytes as 16-bit floats, whatever their `kinds`."""
        raise NotImplementedError

    def load_right(self, tile: Held, source: SharedView) -> None:
        transfer.load(self, tile, source)

    def load_interleaved(self, tile: Held, source: SharedView) -> bool:
        """May load the right operand so that the fragments' results alternate in the registers, and says so."""
        return False

    def left_from_registers(self, a: Held, k: Scalar) -> tuple[Held, Scalar]:
        """A tile with `a`'s k-th column of fragments as the instruction wants it, and which column of it that is."""
        return a, k

    def fragment_at(self, tile: Held, down: Scalar, across: Scalar) -> Fragment:
        return Fragment(tile, down * self.fragment.rows.held, across * self.fragment.cols.held)


def multiply(code: FragmentEmitter, product: Product) -> None:
    assert isinstance(product.b, SharedWindow)
    result, b = code.tiles[product.result], code.record.view(product.b).in_halves()
    layout = result.layout
    if not product.accumulate:
        result.fill(lambda r, c: scalar(0))
    first_col = layout.cols.position(code.warp % result.warps * code.target.lanes, 0)
    own_fragments = layout.cols.held // code.fragment.cols.held
    at_a_time = math.gcd(own_fragments, _RIGHT_FRAGMENTS)
    deep = math.gcd(b.shape[0] // FRAGMENT, code.deepest)
    along_sum = Axis.of(*code.right_fragment.cols.digits, Digit(deep))
    right_layout = Layout(Axis.of(*code.right_fragment.rows.digits, Digit(at_a_time)), along_sum)
    for step in code.in_turn(b.shape[0] // along_sum.size):
        left, left_k = _left(code, product.a, result, step * deep, along_sum)
        for group in code.in_turn(own_fragments // at_a_time):
            right = code.new_tile(right_layout, b.dtype, result.warps)
            cols = at_a_time * FRAGMENT
            source = b.T.part(first_col + group * cols, step * along_sum.size, right_layout.shape)
            if not (is_interleaved := code.load_interleaved(right, source)):
                code.load_right(right, source)
            for n in code.at_once(at_a_time):
                for m in code.at_once(layout.rows.held // code.fragment.rows.held):
                    sums = code.fragment_at(result, m, group * at_a_time + (0 if is_interleaved else n))
                    code.multiply(
                        Fragment(result, sums.r, sums.c + n, at_a_time) if is_interleaved else sums,
                        code.fragment_at(left, m, left_k),
                        code.fragment_at(right, n, scalar(0)),
                        (product.a.dtype, product.b.dtype),
                    )


def _left(
    code: FragmentEmitter, a: Registers | SharedWindow, result: Held, k: Scalar, along_sum: Axis
) -> tuple[Held, Scalar]:
    if isinstance(a, Registers):
        return code.left_from_registers(code.tiles[a], k)
    source = code.record.view(a).in_halves().part(0, k * FRAGMENT, (a.shape[0], along_sum.size))
    tile = code.new_tile(Layout(result.layout.rows, along_sum), source.dtype, result.warps)
    return transfer.load(code, tile, source), scalar(0)
