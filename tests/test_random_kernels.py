"""Seeded random kernels, against the same program run in numpy."""
import numpy as np
import pytest

import tinytk as tk

from . import random_kernels
from .support import F32, SIMULATED, array, running_on, tensor

BATCH = 20


def outcomes(seeds, wild):
    """Whether each kernel was accepted. One that is must be right."""
    for seed in seeds:
        source, random = random_kernels.Writer(seed, wild).source(), np.random.default_rng(seed)
        x, n = random.integers(-9, 10, (random_kernels.SLOTS, random_kernels.ROWS, random_kernels.COLS)) * 1.0, random.integers(0, 4, 4)
        try:
            (result,) = random_kernels.as_kernel(source)(tk.Output(x.shape, F32, zeroed=True), tensor(x), tensor(n))
        except tk.KernelError as problem:
            assert wild and problem.where.file == "<string>", f"seed {seed}: {problem}\n{source}"
            yield False
        else:
            assert np.array_equal(array(result), random_kernels.in_numpy(source, x, n)), f"seed {seed}:\n{source}"
            yield True


def batches(quick, total):
    return [pytest.param(range(n * BATCH, (n + 1) * BATCH), id=str(n), marks=[pytest.mark.sweep] * (n >= quick)) for n in range(total)]


@pytest.mark.parametrize("seeds", batches(2, 4))
def test_what_the_docs_promise_is_accepted_and_right(seeds):
    with running_on([*SIMULATED, "cpu"][seeds.start // BATCH]):
        assert all(outcomes(seeds, wild=False))


@pytest.mark.parametrize("seeds", batches(4, 8))
def test_any_other_python_is_right_or_refused(seeds):
    with running_on("sim:sm_80"):
        assert set(outcomes(seeds, wild=True)) == {True, False}
