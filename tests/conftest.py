import pytest

import tinytk as tk

from .support import GPU, RUNS, SIMULATED, randn, running_on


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


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    randn.calls = 0
