"""One chunk of the recurrence, and of its gradient, in the WY representation. Every sweep is a loop over one of these.

The formulas use prepare.py's matrices and decay.py's factors. The code has each of them transposed.
"""

from __future__ import annotations

from typing import NamedTuple

import tinytk as tk

from . import table
from .arguments import Parts
from .products import transposed
from .sweep import Job, Operands


class Advanced(NamedTuple):
    errors: tk.RegisterTile
    out: tk.RegisterTile | None


def advance(job: Job, state: tk.RegisterTile, tiles: Operands[tk.SharedTile], *, is_gated: bool) -> Advanced:
    """Changes `state`.

    R = V - (from_start * K) S                   each value, less what the entering state holds for its key
    E = inverse R                                the same, for the state that each token really meets
    O = (from_start * Q) S + scores E
    S = whole * S + (beta * to_end * K)^T E
    """
    ker = job.ker
    factors = table.rows_of(tiles.table)
    entering = job.rounded(state)
    if is_gated and tiles.inverse is None:  # there is no solve for it to overlap
        _decay(state, tiles)
    held = None if tiles.inverse is None else entering.times(ker, Parts(tiles.reading_keys.T))
    out = None if tiles.queries is None else entering.times(ker, Parts(tiles.queries.T))
    errors = values = ker.load(tiles.values.T)
    if held is not None and tiles.inverse is not None:
        residuals = values - held * factors.key_reads
        errors = job.precise(residuals).times(ker, transposed(tiles.inverse))
        if is_gated:
            _decay(state, tiles)
    if out is not None and tiles.scores is not None:
        out *= factors.query_reads
        job.precise(errors).add_times(ker, transposed(tiles.scores), into=out)
    job.precise(errors * factors.writes).add_times(ker, Parts(tiles.writing_keys), into=state)
    return Advanced(errors, out)


def retreat(
    job: Job, state_grad: tk.RegisterTile, tiles: Operands[tk.SharedTile], *, is_gated: bool
) -> tk.RegisterTile:
    """Changes `state_grad`, and returns dR, which is also dV.

    dE = (beta * to_end * K) dS + scores^T dO
    dR = inverse^T dE
    dS = whole * dS + (from_start * Q)^T dO - (from_start * K)^T dR
    """
    assert tiles.queries is not None and tiles.scores is not None
    ker = job.ker
    factors = table.rows_of(tiles.table)
    error_grads = job.rounded(state_grad).times(ker, Parts(tiles.writing_keys.T))
    out_grads = ker.load(tiles.values.T)
    error_grads *= factors.writes
    job.rounded(out_grads).add_times(ker, tiles.scores, into=error_grads)
    if is_gated:
        _decay(state_grad, tiles)
    job.rounded(out_grads * factors.query_reads).add_times(ker, Parts(tiles.queries), into=state_grad)
    if tiles.inverse is None:
        return error_grads
    residual_grads = job.precise(error_grads).times(ker, tiles.inverse)
    job.precise(-residual_grads * factors.key_reads).add_times(ker, Parts(tiles.reading_keys), into=state_grad)
    return residual_grads


def _decay(state: tk.RegisterTile, tiles: Operands[tk.SharedTile]) -> None:
    state *= table.rows_of(tiles.table).whole[:, 0] if tiles.channel_decays is None else tiles.channel_decays
