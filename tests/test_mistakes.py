"""An author's mistake raises at the author's line: while tracing where that can be known, and otherwise in the simulator."""
import contextlib
import linecache
from dataclasses import replace

import pytest

import tinytk as tk
from tinytk.bridge import program

from .support import BF16, F32, randn, running_on, tensor

# isort: split
from tinygrad import TinyJit, dtypes


def launch(function, dtype=BF16):
    return tk.kernel(function)(tk.Output((64, 64), F32), tensor(randn(64, 64), dtype))[0]


def assert_points_here(raised):
    where = raised.value.where
    assert where.file == __file__ and "# here" in linecache.getline(where.file, where.line), str(raised.value)


def shapes_differ(ker, out, x):
    out[:] = ker.zeros(64, 32) + x  # here


def inner_sizes_differ(ker, out, x):
    ker.mma(ker.zeros(64, 32, BF16), ker.load(x))  # here


def rescaling_by_a_row(ker, out, x):
    ker.zeros(64, 64).rescale(ker.zeros(1, 64))  # here


def mixed_product(ker, out, x):
    ker.mma(ker.zeros(64, 64), ker.load(x))  # here


def product_of_global_memory(ker, out, x):
    ker.mma(x, x)  # here


def python_if(ker, out, x):
    for i in ker.range(4):
        if i > 2:  # here
            out[:] = 1


def python_range(ker, out, x):
    for _ in range(ker.warp.index):  # here
        pass


def too_much_shared_memory(ker, out, x):
    ker.shared(128, 128)
    ker.shared(256, 256)  # here


def too_many_registers(ker, out, x):
    ker.zeros(256, 256)  # here


def rebinding(ker, out, x):
    total = ker.zeros(64, 64)
    for _ in ker.range(4):  # here
        total = total + x
        out[:] = total


def bumping_an_offset(ker, out, x):
    offset = 0
    for _ in ker.range(4):  # here
        out[offset:offset + 16] = 1
        offset += 16


def rebinding_in_a_list(ker, out, x):
    sums = [ker.zeros(64, 64)]
    for _ in ker.range(4):  # here
        sums[0] = sums[0] + x


def rebinding_in_a_branch(ker, out, x):
    factor = 1.0
    with ker.when(ker.warp.index == 0):  # here
        factor = 2.0
    out[:] = x * factor


def escaping(ker, out, x):
    with ker.when(ker.warp.index == 0):
        tile = ker.load(x)
    out[:] = tile  # here


def breaking(ker, out, x):
    for _ in ker.range(4):  # here
        break


def writing_an_input(ker, out, x):
    x[:] = 0  # here


def mixing_scopes(ker, out, x):
    ker.zeros(16, 16) + ker.warp.zeros(16, 16)  # here


def late_launch(ker, out, x):
    ker.zeros(16, 16)
    ker.launch(8)  # here


def too_many_indices(ker, out, x):
    x[0, 0, 0]  # here


def outside_a_shared_tile(ker, out, x):
    ker.shared(16, 16)[8:24]  # here


@pytest.mark.parametrize("function, words", [
    (shapes_differ, r"\(64, 32\) and \(64, 64\) do not broadcast"), (inner_sizes_differ, "cannot multiply"),
    (mixed_product, "two float16, two bfloat16"), (product_of_global_memory, "register or shared tiles"), (python_if, r"ker.when\(\)"),
    (python_range, r"ker.range\(\)"), (too_much_shared_memory, "shared memory to 327680 bytes"), (too_many_registers, "512 registers"),
    (rebinding, r"total.assign\(\)"), (escaping, "branch that has ended"), (breaking, "break and return"), (writing_an_input, "x is an input"),
    (mixing_scopes, "different scopes"), (late_launch, "before anything else"), (too_many_indices, "too many indices"),
    (outside_a_shared_tile, "lies outside"), (bumping_an_offset, "reads offset and rebinds"), (rebinding_in_a_list, r"reads sums\[0\]"),
    (rebinding_in_a_branch, "branch rebinds factor"), (rescaling_by_a_row, r"not fit in a \(64, 1\)"),
], ids=lambda x: getattr(x, "__name__", ""))
def test_mistakes_found_while_tracing(function, words):
    with running_on("sim:sm_90"), pytest.raises(tk.KernelError, match=words) as raised:
        launch(function)
    assert_points_here(raised)


@pytest.mark.parametrize("run", ["cpu", "sim:sm_90", "sim:gfx1100"])
@pytest.mark.parametrize("mistake, words", [
    (lambda ker, out, x: ker.zeros(4, 4, dtypes.float64), "not dtypes.double"),  # here
    (lambda ker, out, x: x.cast(dtypes.fp8e4m3fnuz), "not dtypes.fp8e4m3fnuz"),  # here
    (lambda ker, out, x: ker.zeros(32, 32, dtypes.int16) @ ker.zeros(32, 32, dtypes.int16), "two int8 tiles"),  # here
    (lambda ker, out, x: ker.zeros(16, 16, dtypes.int8) @ ker.zeros(16, 16, dtypes.int8), "of 32 along the sum"),  # here
    (lambda ker, out, x: ker.mma(*[ker.zeros(32, 32, dtypes.int8)] * 2, into=ker.zeros(32, 32)), "must be an int32"),  # here
    (lambda ker, out, x: x.bitcast(F32), "two dtypes of one size"),  # here
    (lambda ker, out, x: x << 1, "take integers"),  # here
    (lambda ker, out, x: x.cast(dtypes.uint8) + 256, "256 does not fit in uint8"),  # here
    (lambda ker, out, x: x.cast(dtypes.uint64) + x.cast(dtypes.int32), "uint64 and a signed"),  # here
    (lambda ker, out, x: x.cast(dtypes.int32) // 0, "division by zero"),  # here
    (lambda ker, out, x: x[x[0]], "holds integers"),  # here
    (lambda ker, out, x: x[:, ::2], "slice the register tile"),  # here
    (lambda ker, out, x: ker.load(x)[64], "outside an axis"),  # here
    (lambda ker, out, x: ker.load(x)[4:4], "is empty"),  # here
    (lambda ker, out, x: ker.load(x)[: x[0, 0].item().cast(dtypes.int32)], "use a Span"),  # here
    (lambda ker, out, x: ker.load(x)[0].assign(1), "is a copy"),  # here
    (lambda ker, out, x: ker.load(x).item(), "needs one element"),  # here
    (lambda ker, out, x: tk.concatenate([x, x[:, :3]]), "do not join"),  # here
    (lambda ker, out, x: tk.topk(x, 65), "no 65 largest"),  # here
    (lambda ker, out, x: ker.break_(), "belong inside"),  # here
    (lambda ker, out, x: [ker.break_() for _ in ker.work(4)], "cannot end the rest"),  # here
    (lambda ker, out, x: ker.while_(ker.variable(0) < 3), "takes a function"),  # here
    (lambda ker, out, x: ker.variable(0).__iadd__(0.5), "float result"),  # here
    (lambda ker, out, x: (at := ker.variable(0), ker.stream(2, lambda step: x[at + step])), "cannot read a variable"),  # here
], ids=lambda x: x if isinstance(x, str) else "")
def test_what_no_target_can_do(run, mistake, words):
    def kernel(ker, out, x):
        mistake(ker, out, x)

    with running_on(run), pytest.raises(tk.KernelError, match=words) as raised:
        launch(kernel)
    assert_points_here(raised)


def rebinding_what_while_reads(ker, out, x):
    left = ker.variable(3)
    for turn in ker.while_(lambda: left > 0):  # here
        left = turn - 1


def changing_python_after_an_exit(ker, out, x):
    factor = 1.0
    for _ in ker.range(1):  # here
        ker.break_(x[0, 0].item() > 0)
        factor = 2.0
    out[:] = x * factor


@pytest.mark.parametrize("function, words", [(rebinding_what_while_reads, "left"), (changing_python_after_an_exit, "rebinds factor")])
def test_mistakes_with_exits(cpu, function, words):
    with pytest.raises(tk.KernelError, match=words) as raised:
        launch(function)
    assert_points_here(raised)


def test_atomics_of_narrow_dtypes_are_refused(cpu):
    def narrow(ker, out, x):
        out.atomic_max(x)  # here

    with pytest.raises(tk.KernelError, match="32- or 64-bit") as raised:
        tk.kernel(narrow)(tk.Output((4, 4), BF16), tensor(randn(4, 4)))
    assert_points_here(raised)


def out_of_bounds(ker, out, x):
    staged = ker.shared(32, 64)
    for i in ker.range(3):
        staged[tk.Span(16 * i, 16)] = 1  # here


def unwritten_shared(ker, out, x):
    staged = ker.shared(64, 64)
    staged[:32] = 1
    ker.sync()
    out[:] = staged  # here


def unwritten_global(ker, out, x):
    out[:] += x  # here


def read_before_the_barrier(ker, out, x):
    staged = ker.shared(64, 64)
    staged.store(ker.load(x))
    out[:] = staged.T  # here


def overwrite_before_the_barrier(ker, out, x):
    staged = ker.shared(64, 64)
    for _ in ker.range(2):
        staged.store(ker.load(x))  # here
        ker.sync()
        out[:] = staged.T


def two_stores_to_one_place(ker, out, x):
    out[:] = x
    out[50, None] = 0  # here


def two_blocks_in_one_place(ker, out, x):
    for _ in ker.work(2):
        out[:] = x  # here


def barrier_that_some_warps_skip(ker, out, x):
    with ker.when(ker.warp.index < 2):
        ker.sync()  # here


@pytest.mark.parametrize("function, words", [
    (out_of_bounds, "^out of bounds"), (unwritten_shared, "^unwritten memory"), (unwritten_global, "^unwritten memory"),
    (read_before_the_barrier, "^race: .* reads"), (overwrite_before_the_barrier, "^race: .* writes"), (barrier_that_some_warps_skip, "^deadlock"),
    (two_stores_to_one_place, "^race: a warp"), (two_blocks_in_one_place, "^race: two blocks"),
], ids=lambda x: getattr(x, "__name__", ""))
def test_faults_found_by_the_simulator(simulated, function, words):
    result = launch(function)
    with pytest.raises(tk.SimulationError, match=words) as raised:
        result.realize()
    assert_points_here(raised)


def never_released(ker, out, x):
    stream = ker.stream(tk.blocks(64, 16), x, stages=2)
    for rows in ker.range(tk.blocks(64, 16)):
        out[rows] = stream.take()  # here


def used_after_release(ker, out, x):
    stream = ker.stream(tk.blocks(64, 16), x, stages=1)
    for rows in ker.range(tk.blocks(64, 16)):
        tile = stream.take()
        stream.release()  # here, on targets that refill at once
        out[rows] = tile  # here


@pytest.mark.parametrize("run", ["sim:sm_90", "sim:sm_80"])
def test_misusing_a_stream(run):
    with running_on(run):
        with pytest.raises(tk.SimulationError, match="^deadlock") as raised:
            launch(never_released).realize()
        assert_points_here(raised)
        with pytest.raises(tk.SimulationError, match="^race|^missing wait"):
            launch(used_after_release).realize()


def without(statements, name):
    return [replace(s, body=without(s.body, name)) for s in statements if getattr(s.uop.arg, "name", None) != name]


@pytest.mark.parametrize("run, dropped, words", [
    ("sim:sm_90", "wgmma_wait", "registers are read while a product is still using them"), ("sim:sm_90", "wgmma_fence", "wgmma.fence"),
    ("sim:sm_90", "mbarrier_wait", "without waiting for a background load"), ("sim:sm_90", "proxy_fence", "no proxy fence"),
    ("sim:sm_90", "bulk_wait", "background store"), ("sim:sm_80", "mbarrier_wait", "without waiting for a background copy"),
])
def test_a_missing_wait(monkeypatch, run, dropped, words):
    """The language places its own waits, so this breaks a traced kernel by taking one kind out."""
    def square(ker, out, x):
        for _ in ker.work(1):
            with ker.fetch(x) as tile:
                product = ker.mma(ker.share(ker.load(tile)), tile, into=ker.zeros(64, 64))
            out[:] = product

    trace = program.trace
    monkeypatch.setattr(program, "trace", lambda kernel: replace(trace(kernel), steps=without(trace(kernel).steps, dropped)))
    with running_on(run), pytest.raises(tk.SimulationError, match=words) as raised:
        launch(square).realize()
    assert raised.value.where.file == __file__ or dropped == "bulk_wait"


@pytest.mark.parametrize("fenced", [True, False])
def test_a_load_may_overwrite_what_warps_read_only_after_a_proxy_fence(monkeypatch, fenced):
    def double(ker, out, x):
        for rows, (tile,) in ker.pipeline(tk.blocks(64, 16), x, stages=1):
            out[rows] = tile * 2

    if not fenced:
        trace = program.trace
        monkeypatch.setattr(program, "trace", lambda kernel: replace(trace(kernel), steps=without(trace(kernel).steps, "proxy_fence")))
    with running_on("sim:sm_90"), contextlib.nullcontext() if fenced else pytest.raises(tk.SimulationError, match="overwrites what was read.*no proxy fence"):
        assert (launch(double).numpy() != 0).all()


def test_a_fault_in_a_jit_replay_reaches_the_caller():
    @tk.kernel
    def pick(ker, out, index):
        staged = ker.shared(16, 16)
        staged.store(1)
        ker.sync()
        out[:] = staged[tk.Span(index[0].item(), 1)]

    with running_on("sim:sm_90"):
        step = TinyJit(lambda index: pick(tk.Output((1, 16), F32), index))
        for index in range(3):
            assert step(tensor([index]))[0].tolist() == [[1] * 16]
        with pytest.raises(tk.SimulationError, match="out of bounds"):
            step(tensor([16]))


def test_a_scan_of_a_bare_tile_says_to_pass_lists(cpu):
    @tk.kernel
    def running(ker, out, x):
        tk.scan(lambda a, b: a + b, ker.load(x), 0, 0)

    with pytest.raises(tk.KernelError, match="a list of tiles"):
        running(tk.Output((4, 4), dtypes.float32), tensor(randn(4, 4)))
