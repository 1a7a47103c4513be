"""The gradient of solve.py, whose names it uses. A name that ends in _t is held transposed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Generic, NamedTuple

import tinytk as tk

from ..matrices import Split, below, split_mma, triu
from .groups import WY, Leaves, Solved, T, Tokens
from .tiles import solve_backward_launches
from .tree import Extent, Place, Plan, group_size, places, query_heads, tree_kernel


class SolveSaved(NamedTuple, Generic[T]):
    """What path_solve read and found. Its w is read back from `solved`, as it was rounded."""

    q: T
    k: T
    beta: T
    solved: Solved[T]


@tree_kernel()
def path_solve_backward(
    ker: tk.Block,
    grads: Tokens[tk.Global],
    leaf_grads: Leaves[tk.Global],
    tree_grads: WY[tk.Global],
    saved: SolveSaved[tk.Global],
    extent: Extent[tk.Global],
    *,
    plan: Plan,
) -> None:
    """From the gradients of a block's leaf, and those that its w and u got through the tree, to q, k, w and beta.

    1. Through the queries:   dalong = -tril(dq_start u^T + dlocal z^T)     dq = dq_start + dlocal k + dalong w
    2. To the solutions:      dz = -below(along^T dlocal + w dk_end^T)      du = du_tree - along^T dq_start
    3. Through the solve:     y = below(T^T dz)      x = T^T du             da = -below(y z^T + x u^T)
                              dbeta = rowsum(y * w k^T + x * w + da * w w^T)
    4. To k and w:            dk = dlocal^T q + dk_end + (beta y)^T w
                              dw = dalong^T q + beta x - z dk_end + (beta y) k + (beta da + (beta da)^T) w + dw_tree

    y and x are the gradients of the system's right-hand sides, and da that of its triangle. The softmax's scale, which
    the incoming gradients lack, is applied to the results. A job is one block of one key head. Step 1 runs for each of
    the group's query heads, and the terms with q or `along` are summed over them.
    """
    dims = tk.Span(0, saved.solved.wy.u.shape[-1])
    launch = ker.choose(*solve_backward_launches(ker.target, plan.block, dims.size))
    ker.launch(launch.warps, occupancy=launch.occupancy)
    group = group_size(saved.q, saved.k)
    # Step 4's terms with q can wait, which trades registers for shared memory.
    postpones = group == 1 and ker.target.overlaps_products

    for place, key_head in places(ker, plan, extent, saved.k, costs="uneven"):  # that order takes fewer registers
        here = place.at(key_head)
        with _loaded(ker, place, key_head, leaf_grads, tree_grads, saved) as (block, first_head):
            sums = _zero_sums(ker, plan.block, dims.size)
            if group == 1:
                dq = place.of(grads.q, key_head)[place.rows, dims]
                query_terms = _through_queries(ker, block, first_head, sums, dq)
                if not postpones:
                    _add_query_terms(ker, query_terms, sums)
            else:
                for head in query_heads(ker, key_head, group):
                    given = _load_head(ker, place, head, saved.q, leaf_grads)
                    dq = place.of(grads.q, head)[place.rows, dims]
                    _add_query_terms(ker, _through_queries(ker, block, given, sums, dq), sums)

            dz, du = _solution_grads(ker, block, sums, tree_grads.u[here])
            inverse = Split(saved.solved.inverse.high[here], saved.solved.inverse.low[here])
            dbeta = place.of(grads.beta, key_head)[place.rows]
            beta_y, beta_da = _through_solve(ker, block, inverse, dz, du, sums, dbeta)

            _add_key_end_terms(ker, block, sums)
            if postpones:
                _add_query_terms(ker, query_terms, sums)
            dw_tree = ker.load(tree_grads.w[here])
            _add_solve_terms(ker, block, beta_y, beta_da, sums)
        place.of(grads.k, key_head)[place.rows, dims] = sums.dk * block.restore
        place.of(grads.w, key_head)[place.rows, dims] = sums.dw * block.restore + dw_tree * plan.scale


class _Block(NamedTuple):
    """What every step reads.

    The sums cancel, so they want float16's precision. To fit its range, the block's gradients are multiplied by `gain`
    as they come in, and by `restore` as they go out.
    """

    w: tk.SharedTile
    u: tk.SharedTile
    z: tk.SharedTile
    k: tk.SharedTile
    dk_end: tk.SharedTile
    beta: tk.RegisterTile
    gain: tk.RegisterTile
    restore: tk.RegisterTile


class _Head(NamedTuple):
    """One query head's part of the block, as it was loaded."""

    q: tk.RegisterTile
    dq_start: tk.RegisterTile
    dlocal_t: tk.RegisterTile


class _QueryTerms(NamedTuple):
    """What step 1 leaves for step 4."""

    q: tk.SharedTile
    dlocal_t: tk.SharedTile
    dalong_t: tk.SharedTile


class _Sums(NamedTuple):
    """The accumulators, to which the steps add their terms."""

    minus_dz: tk.RegisterTile
    minus_du: tk.RegisterTile
    dw: tk.RegisterTile
    dk: tk.RegisterTile


def _zero_sums(ker: tk.Block, size: int, dim: int) -> _Sums:
    return _Sums(ker.zeros(size, size), ker.zeros(size, dim), ker.zeros(size, dim), ker.zeros(size, dim))


@contextlib.contextmanager
def _loaded(
    ker: tk.Block,
    place: Place,
    key_head: tk.Scalar,
    leaf_grads: Leaves[tk.Global],
    tree_grads: WY[tk.Global],
    saved: SolveSaved[tk.Global],
) -> Iterator[tuple[_Block, _Head]]:
    """Holds the block on the chip, with the gain that makes its largest gradient 1. Also gives its first query head."""
    here = place.at(key_head)
    wy = saved.solved.wy
    dims = tk.Span(0, wy.u.shape[-1])
    group = group_size(saved.q, saved.k)

    # All loads start before the first barrier, so that their latencies overlap.
    first = _load_head(ker, place, key_head * group, saved.q, leaf_grads)
    given_k = ker.load(place.of(saved.k, key_head)[place.rows, dims], wide=True)
    given_dk_end = ker.load(leaf_grads.k_end[here], wide=True)
    beta = ker.load(place.of(saved.beta, key_head)[place.rows])
    du_tree = ker.load(tree_grads.u[here], wide=True)

    size = tk.maximum(_largest(given_dk_end, du_tree, first.dq_start), _largest(first.dlocal_t))
    size = tk.maximum(size, 1e-30)
    for member in ker.range(group - 1):
        other = _load_head(ker, place, key_head * group + (member + 1), saved.q, leaf_grads)
        larger = tk.maximum(size, _largest(other.dq_start))
        size.assign(tk.maximum(larger, _largest(other.dlocal_t)))
    gain = 1 / size
    restore = size * place.plan.scale

    k = ker.share(given_k.cast(wy.u.dtype))
    dk_end = ker.share((given_dk_end * gain).cast(wy.u.dtype))
    with ker.fetch(wy.w[here], wy.u[here], saved.solved.z[here]) as (w, u, z):
        yield _Block(w, u, z, k, dk_end, beta, gain, restore), first


def _load_head(ker: tk.Block, place: Place, head: tk.Scalar, q: tk.Global, leaf_grads: Leaves[tk.Global]) -> _Head:
    dims = tk.Span(0, leaf_grads.q_start.shape[-1])
    return _Head(
        q=ker.load(place.of(q, head)[place.rows, dims], wide=True),
        dq_start=ker.load(leaf_grads.q_start[place.at(head)], wide=True),
        dlocal_t=ker.load(leaf_grads.local[place.at(head)], wide=True),
    )


def _largest(*tiles: tk.RegisterTile) -> tk.RegisterTile:
    """The largest magnitude in tiles of one shape."""
    magnitudes = (tk.maximum(tile, -tile) for tile in tiles)
    return functools.reduce(tk.maximum, magnitudes).max(1).max(0)


def _through_queries(ker: tk.Block, block: _Block, given: _Head, sums: _Sums, dq: tk.Global) -> _QueryTerms:
    """Step 1 for one head: stores dq. It also adds step 2's terms with `along`, while their operands are at hand."""
    dtype = block.w.dtype
    q = ker.share(given.q.cast(dtype))
    dq_start = ker.share((given.dq_start * block.gain).cast(dtype))
    dlocal_t = ker.share((given.dlocal_t * block.gain).cast(dtype))

    minus_dalong_t = ker.mma(block.u, dq_start.T, into=ker.mma(block.z, dlocal_t))
    dalong_t = ker.share(triu(-minus_dalong_t).cast(dtype))
    products = ker.mma(dalong_t.T, block.w, into=ker.mma(dlocal_t.T, block.k))
    dq.store((products + dq_start) * block.restore)

    along_t = triu(ker.mma(block.w, q.T)).cast(dtype)
    ker.mma(along_t, dlocal_t.T, into=sums.minus_dz)
    ker.mma(along_t, dq_start, into=sums.minus_du)
    return _QueryTerms(q, dlocal_t, dalong_t)


def _solution_grads(
    ker: tk.Block, block: _Block, sums: _Sums, du_tree: tk.Global
) -> tuple[tk.SharedTile, tk.SharedTile]:
    """The rest of step 2: dz and du."""
    dtype = block.w.dtype
    ker.mma(block.w, block.dk_end.T, into=sums.minus_dz)
    dz = ker.share(below(-sums.minus_dz).cast(dtype))
    du = ker.share((ker.load(du_tree) * block.gain - sums.minus_du).cast(dtype))
    return dz, du


def _through_solve(
    ker: tk.Block,
    block: _Block,
    inverse: Split[tk.Global],
    dz: tk.SharedTile,
    du: tk.SharedTile,
    sums: _Sums,
    dbeta: tk.Global,
) -> tuple[tk.SharedTile, tk.SharedTile]:
    """Step 3: stores dbeta, adds beta x to dw, and returns beta y and beta da. y comes first, to free registers."""
    dtype = block.w.dtype
    with ker.fetch(inverse.high, inverse.low) as (high, low):
        inverse_t = Split(high.T, low.T)
        y = below(split_mma(ker, inverse_t, dz))
        row_sums = (y * ker.mma(block.w, block.k.T)).sum(1)
        beta_y = ker.share((y * block.beta).cast(dtype))
        minus_da = ker.mma(y.cast(dtype), block.z.T)

        x = split_mma(ker, inverse_t, du)
        row_sums += (x * block.w).sum(1)
    dw = sums.dw
    dw += x * block.beta
    ker.mma(x.cast(dtype), block.u.T, into=minus_da)

    da = below(-minus_da)
    row_sums += (da * ker.mma(block.w, block.w.T)).sum(1)
    dbeta.store(row_sums * block.restore)
    return beta_y, ker.share((da * block.beta).cast(dtype))


def _add_query_terms(ker: tk.Block, terms: _QueryTerms, sums: _Sums) -> None:
    """Of step 4:  dk += dlocal^T q,  dw += dalong^T q."""
    ker.mma(terms.dlocal_t, terms.q, into=sums.dk)
    ker.mma(terms.dalong_t, terms.q, into=sums.dw)


def _add_key_end_terms(ker: tk.Block, block: _Block, sums: _Sums) -> None:
    """Of step 4:  dw -= z dk_end,  dk += dk_end."""
    dw, dk = sums.dw, sums.dk
    dw -= ker.mma(block.z, block.dk_end)
    dk += block.dk_end


def _add_solve_terms(ker: tk.Block, block: _Block, beta_y: tk.SharedTile, beta_da: tk.SharedTile, sums: _Sums) -> None:
    """Of step 4:  dk += (beta y)^T w,  dw += (beta y) k + (beta da) w + (beta da)^T w."""
    ker.mma(beta_y.T, block.w, into=sums.dk)
    ker.mma(beta_y, block.k, into=sums.dw)
    ker.mma(beta_da, block.w, into=sums.dw)
    ker.mma(beta_da.T, block.w, into=sums.dw)
