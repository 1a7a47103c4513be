"""Products on GPUs whose matrix instructions take both operands from a warp's registers."""
from __future__ import annotations

from ..language.layout import FRAGMENT, Axis, Digit, Layout
from ..language.registers import RegisterTile, in_registers
from ..language.scalar import Scalar, scalar
from ..language.shared_memory import SharedTile
from ..language.spans import Span
from ..language.flow import in_turn
from ..language.transfer import load
from .base import Backend


class FragmentBackend(Backend):
    def multiply(self, result: RegisterTile, m: Scalar, n: Scalar, a: RegisterTile, k: Scalar, b: RegisterTile) -> None:
        """Adds the product of fragment (m, k) of `a` and the one fragment of `b`, transposed, to fragment (m, n) of `result`."""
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
        for k in in_turn(a.shape[1] // FRAGMENT):
            depth = Span(k * FRAGMENT, FRAGMENT)
            left = a if isinstance(a, RegisterTile) else self.operand(a[:, depth], result, Layout(layout.rows, fragment.cols))
            for n in in_turn(layout.cols.held // fragment.cols.held):
                right = self.operand(b.T[Span(first_col + n * FRAGMENT, FRAGMENT), depth], result, fragment)
                for m in in_turn(layout.rows.held // fragment.rows.held):
                    self.multiply(result, m, n, left, k if left is a else scalar(0), right)
        return result

    def operand(self, source: SharedTile, result: RegisterTile, layout: Layout) -> RegisterTile:
        tile = load(source, result._scope, layout)
        return tile if tile._packed else tile.cast(tile.dtype)
