"""Kernels that start before the one before them has ended."""
import re

import numpy as np
from tinygrad import Tensor, TinyJit

import tinytk as tk

from .support import array, running_on, tensor


@tk.kernel
def rolled(ker, out, x):
    """Each block reads what another block of the last launch wrote."""
    ker.launch(4, early=True)
    for row in ker.work(x.shape[0], persistent=False):
        out[row, None] = x[(row + 1) % x.shape[0], None] + 1


def test_a_chain_of_early_kernels_runs_in_order(target):
    @TinyJit
    def steps(x):
        for _ in range(6):
            (x,) = rolled(tk.Output.like(x), x)
        return x.realize()
    rows = 1000 if target.is_gpu and not target.simulated else 8
    for start in range(4):
        x = np.arange(rows * 256.0).reshape(rows, 256) + start
        assert np.array_equal(array(steps(tensor(x))), np.roll(x, -6, 0) + 6)


def test_every_block_waits_before_it_loads():
    with running_on("sim:sm_90"):
        x = Tensor.empty(8, 256)
        source = rolled.source(tk.Output.like(x), x).partition("tk_rolled")[2]
    wait = re.search(r'^  asm volatile\("griddepcontrol.wait', source, re.MULTILINE)  # outside any branch
    assert wait.start() < source.index("(*(float") and "__restrict__" not in source
