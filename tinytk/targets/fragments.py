"""Products on GPUs whose matrix instructions take both operands from a warp's registers."""
from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

from tinygrad.uop.ops import UOp

from ..language.flow import at_once, in_turn
from ..language.layout import FRAGMENT, Axis, Digit, Layout
from ..language.registers import RegisterTile, in_registers
from ..language.scalar import Scalar, scalar
from ..language.scope import Scope
from ..language.shared_memory import SharedTile
from ..language.spans import Span
from ..language.transfer import load
from ..trace import backend
from .base import Backend

_RIGHT_FRAGMENTS = 4  # held at a time


class Fragment(NamedTuple):
    """The 16 x 16 part of a warp's share of a tile that is `down` fragments from its top and `across` from its left."""
    tile: RegisterTile
    down: Scalar
    across: Scalar

    def _at(self, r: int, c: int) -> tuple[Scalar, Scalar]:
        fragment = backend().fragment
        return self.down * fragment.rows.held + r, self.across * fragment.cols.held + c

    def cell(self, r: int, c: int) -> UOp:
        return self.tile._cell(*self._at(r, c))

    def word(self, r: int, c: int) -> UOp:
        return self.tile._word(*self._at(r, c))


class FragmentBackend(Backend):
    right_fragment: ClassVar[Layout]  # of the right operand, transposed

    def multiply(self, result: Fragment, a: Fragment, b: Fragment) -> None:
        """result += a @ b.T"""
        raise NotImplementedError

    def operands(self, result: RegisterTile, a: RegisterTile | SharedTile,
                 b: RegisterTile | SharedTile) -> tuple[RegisterTile | SharedTile, SharedTile]:
        """`a` stays in registers if each warp holds whole rows of it, the same ones as of the result. All else is shared."""
        scope = result._scope
        if isinstance(a, RegisterTile):
            scope._check_owns(a)
            whole_rows = Layout(result._layout.rows, Axis.of(*self.fragment.cols.digits, Digit(a.shape[1] // FRAGMENT)))
            if a._layout != whole_rows:
                a = scope.share(a)
            else:
                a = in_registers(a) if a._packed else a.cast(a.dtype)
        return a, scope.share(b) if isinstance(b, RegisterTile) else b

    def mma(self, result: RegisterTile, a: RegisterTile | SharedTile, b: RegisterTile | SharedTile, accumulate: bool) -> RegisterTile:
        a, b = self.operands(result, a, b)
        scope, layout, fragment = result._scope, result._layout, self.fragment
        if accumulate:
            in_registers(result)
        else:
            result.assign(0)
        first_col = layout.cols.position(self.warp % scope._warps * self.target.lanes, 0)
        own_fragments = layout.cols.held // fragment.cols.held
        at_a_time = math.gcd(own_fragments, _RIGHT_FRAGMENTS)
        right_layout = Layout(Axis.of(*self.right_fragment.rows.digits, Digit(at_a_time)), self.operand_cols)
        for k in in_turn(a.shape[1] // FRAGMENT):
            depth = Span(k * FRAGMENT, FRAGMENT)
            left, left_k = self.left_from_registers(a, k) if isinstance(a, RegisterTile) else (
                load(a[:, depth], scope, Layout(layout.rows, self.operand_cols)), scalar(0))
            for group in in_turn(own_fragments // at_a_time):
                right = self.load_right(b.T[Span(first_col + group * (at_a_time * FRAGMENT), at_a_time * FRAGMENT), depth], scope, right_layout)
                for n in at_once(at_a_time):
                    for m in at_once(layout.rows.held // fragment.rows.held):
                        self.multiply(Fragment(result, m, group * at_a_time + n), Fragment(left, m, left_k), Fragment(right, n, scalar(0)))
        return result

    def load_right(self, source: SharedTile, scope: Scope, layout: Layout) -> RegisterTile:
        return load(source, scope, layout)

    @property
    def operand_cols(self) -> Axis:
        return self.right_fragment.cols

    def left_from_registers(self, a: RegisterTile, k: Scalar) -> tuple[RegisterTile, Scalar]:
        """A tile that holds `a`'s k-th column of fragments as the instruction wants it, and which column of it that is."""
        return a, k
