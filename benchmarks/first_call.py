"""Times an op's first call in a process, forward and backward: tracing, compiling, loading and running."""

from __future__ import annotations

import sys
import time

import tinytk.kernels

# isort: split
from tinygrad import Device, Tensor

from .cases import chosen
from .ours import steps, uploaded


def main(name: str) -> None:
    case = chosen([name])[0]
    step, tensors = steps(case, getattr(tinytk.kernels, case.op))["both"], uploaded(case)
    Device.default.synchronize()
    start = time.perf_counter()
    Tensor.realize(*step(*tensors))
    Device.default.synchronize()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1])
