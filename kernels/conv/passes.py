"""The convolution's kernels. W is the number of taps, and x[t] for t < 0 is the initial state."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import tinytk as tk

from .jobs import Filter, Job, carry, jobs, weighted_sum
from .tiles import BACKWARD_STEPS, FORWARD_STEPS, backward_tiles, forward_tiles

T = TypeVar("T")

_SUMMED_ROWS, _SUMMED_COLS = 32, 64


class Inputs(NamedTuple, Generic[T]):
    x: T
    initial: T | None


class Coefficients(NamedTuple, Generic[T]):
    weight: T
    bias: T | None


class Results(NamedTuple, Generic[T]):
    """Or their gradients."""

    o: T
    final: T | None


class Gradients(NamedTuple, Generic[T]):
    x: T
    initial: T | None
    sums: T  # [batch, slots, W + 1, width]: each job's part of the weight's gradient, and then of the bias's


_WHOLE = ["coefficients", "cu_seqlens"]
_RUNTIME = {"*": (0, 1), "coefficients": (), "inputs.initial": (0,), "results.final": (0,)}


@tk.kernel(independent=1, whole=_WHOLE, runtime=_RUNTIME)
def conv_forward(
    ker: tk.Block,
    results: Results[tk.Global],
    inputs: Inputs[tk.Global],
    coefficients: Coefficients[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    silu: bool,
) -> None:
    """z[t] = bias + sum over i of weight[i] * x[t - (W - 1) + i], and o = z or silu(z).

    The last W - 1 inputs stay in registers, so a job reads each of its tokens once.
    """
    x, initial = inputs
    width, taps = coefficients.weight.shape
    tile = forward_tiles(ker.target, x.shape[1], width, taps)
    for job in jobs(ker, tile, x, cu_seqlens, FORWARD_STEPS):
        earlier = [job.seen(x, initial, job.steps.start + i) * 1.0 for i in range(1 - taps, 0)]
        own_filter = Filter(job, *coefficients)
        for group, (tokens,) in job.sweep(job.groups, (x, 0)):
            seen = earlier + tokens
            for i in range(group.size):
                z = own_filter.applied(seen[i : i + taps])
                job.token_of(results.o, group.start + i).store(z * tk.sigmoid(z) if silu else z)
            carry(earlier, seen[group.size :])
        if results.final is not None:
            with ker.when(job.steps.start == 0):
                for row in range(taps - 1):
                    step = job.sequence.length - (taps - 1) + row
                    job.entry_of(results.final, row).store(job.seen(x, initial, step))


@tk.kernel(independent=1, whole=_WHOLE, runtime=_RUNTIME | {"grads.initial": (0,)})
def conv_backward(
    ker: tk.Block,
    grads: Gradients[tk.Global],
    results: Results[tk.Global],
    inputs: Inputs[tk.Global],
    coefficients: Coefficients[tk.Global],
    cu_seqlens: tk.Global | None,
    *,
    silu: bool,
) -> None:
    """With dz = do or do * silu'(z):

        dx[t]      = sum over i of weight[i] * dz[t + (W - 1) - i]
        dweight[i] = sum over t of dz[t] * x[t - (W - 1) + i]
        dbias      = sum over t of dz[t]

    `results` holds the gradients that are given. The window slides back in time, and z is computed again.
    """
    x, initial = inputs
    width, taps = coefficients.weight.shape
    tile = ker.choose(*backward_tiles(ker.target, x.shape[1], width, taps))
    for job in jobs(ker, tile, x, cu_seqlens, BACKWARD_STEPS):
        own_filter = Filter(job, *coefficients)
        reversed_taps = own_filter.taps[::-1]
        sums = [job.zeros() for _ in range(taps + 1)]

        def z_grads(given: list[tk.RegisterTile], seen: list[tk.RegisterTile]) -> list[tk.RegisterTile]:
            if not silu:
                return [do * 1.0 for do in given]
            return [do * _silu_slope(own_filter.applied(seen[i : i + taps])) for i, do in enumerate(given)]

        stop = ker.let(job.steps.start + job.groups.count * tile.rows)
        around_stop = [job.seen(x, initial, stop + i) * 1.0 for i in range(1 - taps, taps - 1)]
        later_dz = z_grads([job.load(job.token_of(results.o, stop + i)) for i in range(taps - 1)], around_stop)
        later_seen = around_stop[: taps - 1]
        for group, (tokens, given) in job.sweep(job.groups.reversed(), (x, taps - 1), (results.o, 0)):
            first = group.start - (taps - 1)
            seen = [job.with_state(token, initial, first + i) for i, token in enumerate(tokens)] + later_seen
            dz = z_grads(given, seen) + later_dz
            for i in range(group.size):
                direct = _through_final_state(job, results.final, group.start + i)
                job.token_of(grads.x, group.start + i).store(weighted_sum(direct, reversed_taps, dz[i : i + taps]))
            own_dz = dz[: group.size]
            for tap in range(taps):
                sums[tap].assign(weighted_sum(sums[tap], own_dz, seen[tap : tap + group.size]))
            sums[taps].assign(sum(own_dz, start=sums[taps]))
            carry(later_seen + later_dz, seen[: taps - 1] + dz[: taps - 1])

        for row, total in enumerate(sums):
            grads.sums[job.sequence.batch, job.slot, tk.Span(row, 1), job.cols] = total
        if grads.initial is not None:
            with ker.when(job.steps.start == 0):
                for row in range(taps - 1):
                    direct = _through_final_state(job, results.final, row + 1 - taps)
                    total = weighted_sum(direct, own_filter.taps[row::-1], later_dz[: row + 1])
                    job.entry_of(grads.initial, row).store(total)


@tk.kernel(independent=1, runtime={"sums": (0, 1)})
def conv_filter_gradients(ker: tk.Block, dweight: tk.Global, dbias: tk.Global | None, sums: tk.Global) -> None:
    """Adds up the jobs' sums, in a fixed order. The outputs have a first axis of 1, along which devices add theirs."""
    batches, slots, _, width = sums.shape
    taps = dweight.shape[2]
    rows = taps if dbias is None else taps + 1
    for row, cols in ker.work(rows, tk.blocks(width, _SUMMED_COLS), persistent=False):
        terms = ker.zeros(_SUMMED_ROWS, cols.size, wide=4)
        for batch in ker.range(batches):
            for some_slots in ker.range(tk.blocks(slots, _SUMMED_ROWS)):
                terms += sums[batch, some_slots, row, cols]
        total = terms.sum(0)
        dweight[0].T[tk.Span(row, 1), cols] = total
        if dbias is not None:
            with ker.when(row == taps):
                dbias[:, cols] = total


def _silu_slope(z: tk.RegisterTile) -> tk.RegisterTile:
    sigmoid = tk.sigmoid(z)
    return sigmoid + z * sigmoid * (1 - sigmoid)


def _through_final_state(job: Job, final_grad: tk.Global | None, step: tk.Int) -> tk.RegisterTile:
    """The gradient that an input gets by being among the last W - 1."""
    if final_grad is None:
        return job.zeros()
    return job.load(job.entry_of(final_grad, step - job.sequence.length + final_grad.shape[1]))
