import collections
import gc
import itertools
import os
import time

import numpy as np
import pytest

import tinytk as tk
from tinytk.sim import memory

from .support import GPU, RUNS, SIMULATED, randn, running_on

# isort: split
from tinygrad.helpers import PARALLEL

# With a test on each core, tinygrad's compiling processes only add their start-up, and its graphs make collection slow.
if "PYTEST_XDIST_WORKER" in os.environ:
    PARALLEL.value, os.environ["PARALLEL"] = 0, "0"
gc.set_threshold(200_000, 50, 100)


def _fixture(name, runs, doc):
    def fixture(request):
        with running_on(request.param):
            yield tk.target_for(None)
    fixture.__doc__ = doc
    return pytest.fixture(fixture, name=name, params=runs)


every_target = _fixture("target", RUNS, "Runs the test on the CPU, in the simulator for each family, and on the GPU if there is one.")
main_targets = _fixture("main_target", ["cpu", "sim:sm_90", *GPU[:1]], "For behaviour that does not depend on the family.")
native_targets = _fixture("native", ["cpu", *GPU[:1]], "For sizes that the simulator is too slow for.")
simulated_targets = _fixture("simulated", SIMULATED, "Each family, in the simulator.")
cpu_only = _fixture("cpu", ["cpu"], "For what happens before any kernel runs.")


_OP_TESTS = ("test_attention", "test_every_op", "test_hgrn", "test_linear", "test_matmul", "test_package", "test_path", "test_swiglu")


_STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, help="run each test's first case, then its second, and so on; skip what is left after so long")


def pytest_runtest_setup(item):
    if (seconds := item.config.getoption("seconds")) is not None and time.monotonic() - _STARTED > seconds:
        pytest.skip("out of time")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    _mark_sweeps(items)
    yield
    if config.getoption("seconds") is not None:
        cases = collections.defaultdict(itertools.count)
        items.sort(key=lambda item: next(cases[item.function]))


def _mark_sweeps(items):
    """`make test` simulates the language on every family and each op's main cases on Hopper; `make sweep` simulates the rest."""
    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        simulated = {x for x in parameters if isinstance(x, str) and x.startswith("sim:")}
        is_main_case = simulated == {"sim:sm_90"} and "on_every_target" in item.name
        if simulated and not is_main_case and item.path.name.startswith(_OP_TESTS):
            item.add_marker(pytest.mark.sweep)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    randn.calls = 0


@pytest.fixture
def bounds_only(monkeypatch):
    """Keeps the simulator going past races in global memory: a cu_seqlens that falls makes sequences overlap."""
    def bytes_at(self, offsets, width, by, reading):
        memory.check_bounds(self.name, offsets, width, self.bytes.size)
        return offsets[:, None] + np.arange(width)
    monkeypatch.setattr(memory.GlobalMemory, "_bytes_at", bytes_at)
