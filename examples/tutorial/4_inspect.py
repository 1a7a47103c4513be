"""Step 4: look inside a kernel, with no GPU: its source, its layouts, its values and its mistakes."""
from tinygrad import Tensor, dtypes

import tinytk as tk


@tk.kernel
def transpose(ker: tk.Block, out: tk.Global, x: tk.Global, *, careless: bool = False) -> None:
    ker.launch(warps=2)
    tile, staged = ker.load(x), ker.shared(32, 16)
    staged.store(tile)
    if not careless:  # keywords are compiled in, so Python's own `if` picks the code
        print(tile.picture())  # while tracing: which thread holds each element
        ker.print(tile.sum(0), "column sums")  # while running, in the simulator only
        ker.sync()
    out.store(ker.load(staged.T, wide=True))


x, output = Tensor([[row + 100.0 * col for col in range(16)] for row in range(32)], device="CPU"), tk.Output((16, 32), dtypes.float32)

with tk.use_target("sim:sm_90"):  # Hopper's own instructions, simulated on the CPU
    assert transpose(output, x)[0].tolist() == x.T.tolist()
    print("\n".join(transpose.source(output, x).splitlines()[-12:]))
    try:
        print(transpose.resources(output, x))
    except tk.TargetError as problem:  # this one needs the GPU's real compiler
        print(problem)

    try:
        transpose(output, x, careless=True)[0].realize()
    except tk.SimulationError as problem:
        print(f"Without the sync: {problem}")
    else:
        raise AssertionError("the simulator should have found the race")
