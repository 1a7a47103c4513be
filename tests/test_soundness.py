"""Python in a kernel gives the value that reading it suggests, or a KernelError at its line."""
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import linecache
import random
import sys
import types
import warnings

import numpy as np
import pytest

import tinytk as tk

from .support import BF16, F16, F32, array, rounded, running_on, tensor

# isort: split
from tinygrad import dtypes
from tinygrad.helpers import TRAINING, Context

X = np.arange(1.0, 1025).reshape(4, 16, 16)
I32 = dtypes.int32


def run(function, shape, *inputs, dtype=F32, **options):
    kernel = function if isinstance(function, tk.Kernel) else tk.kernel(function)
    return array(kernel(tk.Output(shape, dtype, zeroed=True), *map(tensor, inputs), **options)[0])


def cases(table):
    """Collects the functions below it, each with what it should give."""
    def collect(expected):
        return lambda function: table.append(pytest.param(function, expected, id=function.__name__))
    return collect


REFUSED, RIGHT, IN_ONE_BLOCK = [], [], []
refused, gives, gives_slowly = cases(REFUSED), cases(RIGHT), cases(IN_ONE_BLOCK)


# ---- control flow that Python follows once ----

@refused("rebinds or changes it")
def a_tile_made_by_a_cached_property(ker, out, x):
    class Job:
        total = functools.cached_property(lambda _: ker.zeros(16, 16))

    job = Job()
    for i in ker.range(4):  # here
        out[i] = job.total.assign(job.total + x[i])


@refused("rebinds or changes it")
def a_tile_made_by_a_cached_function(ker, out, x):
    total = functools.cache(lambda: ker.zeros(16, 16))
    for i in ker.range(4):  # here
        out[i] = total().assign(total() + x[i])


@refused("rebinds or changes it")
def a_method_that_is_named_append(ker, out, x):
    class Sums:
        total = ker.zeros(16, 16)

        def append(self, i):
            self.total = self.total + x[i]
            out[i] = self.total

    sums = Sums()
    for i in ker.range(4):  # here
        sums.append(i)


@refused("rebinds or changes it")
def a_bound_method_of_an_iterator(ker, out, x):
    following = itertools.count().__next__
    for i in ker.range(4):  # here
        out[i] = following()


@refused("rebinds or changes it")
def a_dict_that_rotates(ker, out, x):
    factors = collections.OrderedDict({2: None, 3: None})
    for i in ker.range(4):  # here
        out[i] = (factor := next(iter(factors)))
        factors.move_to_end(factor)


@refused("map\\(\\) cannot follow")
def map_of_two(ker, out, x):
    for i, factor in map(lambda *pair: pair, ker.range(4), [2, 3, 5, 7]):  # here
        out[i] = factor


@refused("rebinds chosen")
def another_list_that_looks_the_same(ker, out, x):
    one, other = [1], [1]
    chosen = one
    with ker.when(x[0, 0, 0].item() == 0):  # here
        chosen = other
    chosen[0] = 2
    out[0] = one[0]


@refused("inside a fetch")
def a_fetched_tile_after_its_release(ker, out, x):
    for i in ker.range(4):
        with ker.fetch(x[i]) as tile:
            pass
        out[i] = tile  # here


@refused("cannot leave a traced branch")
def return_under_when(ker, out, x):
    with ker.when(x[0, 0, 0].item() == 0):  # here
        return
    out[0] = x[0]


@refused("cannot leave a traced branch")
def continue_under_when(ker, out, x):
    for i in ker.range(4):
        with ker.when(i == 1):  # here
            continue
        out[i] = x[i]


@refused("cannot leave a traced branch")
def breaking_pythons_loop_under_when(ker, out, x):
    for i in range(4):
        with ker.when(x[i, 0, 0].item() == 0):  # here
            break
        out[i] = x[i]


@refused("cannot leave a traced branch")
def a_helper_that_returns_under_when(ker, out, x):
    def factor(i):
        with ker.when(i == 1):  # here
            return 2
        return 3

    for i in ker.range(4):
        out[i] = factor(i)


@contextlib.contextmanager
def when_odd(ker, i):
    with ker.when(i % 2 == 1):
        yield


@refused("cannot leave a traced branch")
def continue_under_a_wrapped_when(ker, out, x):
    for i in ker.range(4):
        with when_odd(ker, i):  # here
            continue
        out[i] = x[i]


@refused("nor can an exception")
def an_exception_under_when(ker, out, x):
    with contextlib.suppress(ValueError):
        with ker.when(x[0, 0, 0].item() == 0):  # here
            raise ValueError
        out[0] = 1


@refused("enumerate")
def enumerating(ker, out, x):
    for n, i in enumerate(ker.range(4)):  # here
        out[i] = n // 2


@refused("zip")
def zipping_a_list_that_starts_alike(ker, out, x):
    for i, weight in zip(ker.work(4), [2, 2, 3, 5], strict=True):  # here
        out[i] = weight


def indices(ker):
    yield from ker.range(4)


@refused("enumerate")
def enumerating_a_helper(ker, out, x):
    for n, i in enumerate(map(abs, indices(ker))):  # here
        out[i] = n


@refused("enumerate")
def enumerating_what_a_branch_yields(ker, out, x):
    def large():
        for i in range(4):
            with ker.when(x[i, 0, 0].item() > 300):
                yield i

    for n, i in enumerate(large()):  # here
        out[n] = x[i]


@refused("pairwise|cannot be collected|break and return")
def pairs_of_steps(ker, out, x):
    for a, b in itertools.pairwise(ker.range(4)):  # here
        out[a] = x[b]


@refused("cannot be collected")
def counting_steps(ker, out, x):
    out[0] = sum(1 for _ in ker.range(4))  # here


@refused("cannot be collected")
def a_comprehension(ker, out, x):
    out[0] = len([0 for _ in ker.range(4)])  # here


@refused("sees nothing from an earlier iteration")
def reading_the_last_iterations_variable(ker, out, x):
    for i in ker.range(4):
        with ker.when(i > 0):
            out[i] = previous  # here  # noqa: F821
        previous = x[i]  # noqa: F841


# ---- Python state that a body changes ----

@refused("reads state.total")
def an_attribute(ker, out, x):
    state = types.SimpleNamespace(total=ker.zeros(16, 16))
    for i in ker.range(4):  # here
        state.total = state.total + x[i]
        out[i] = state.total


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0

    def bump(self):
        self.count += 1
        return self.count // 3


@refused("reads tally.count")
def a_counter_that_shows_only_later(ker, out, x):
    tally = Tally()
    for i in ker.range(4):  # here
        out[i] = tally.bump()


@refused(r"reads state\['seen'\]")
def a_first_time_flag(ker, out, x):
    state = {"seen": False}
    for i in ker.range(4):  # here
        out[i] = int(state["seen"])
        state["seen"] = True


@refused("reads count")
def a_nonlocal(ker, out, x):
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    for i in ker.range(4):  # here
        out[i] = bump()


CALLS = 0


def count_call():
    global CALLS
    CALLS += 1
    return CALLS


@refused("CALLS")
def a_global(ker, out, x):
    for i in ker.range(4):  # here
        out[i] = count_call()


@refused("reads weights")
def an_iterator(ker, out, x):
    weights = iter([2, 2, 3, 5])
    for i in ker.range(4):  # here
        out[i] = next(weights)


@refused("reads weights")
def a_generator(ker, out, x):
    weights = (weight for weight in [2, 2, 2, 5])
    for i in ker.range(4):  # here
        out[i] = next(weights)


@refused("reads .*random")
def pythons_random_numbers(ker, out, x):
    for i in ker.range(4):  # here
        out[i] = random.random()


@refused("reads table")
def a_numpy_array(ker, out, x):
    table = np.zeros(1)
    for i in ker.range(4):  # here
        table += 1
        out[i] = table[0]


@refused("reads a")
def swapping_two_tiles(ker, out, x):
    a, b = ker.zeros(16, 16), ker.load(x[0])
    for i in ker.range(4):  # here
        out[i] = a
        a, b = b, a


@refused(r"reads tiles\[0\]")
def a_list_that_grows(ker, out, x):
    tiles = []
    for i in ker.range(4):  # here
        tiles.append(ker.load(x[i]))
    out[0] = len(tiles)


@refused("loop rebinds ran")
def a_flag_in_a_loop_that_may_not_run(ker, out, x):
    ran = 0
    for _ in ker.range(x[0, 0, 0].cast(I32).item() - 1):  # here
        ran = 1
    out[0] = ran


@refused("branch rebinds state.factor")
def an_attribute_in_a_branch(ker, out, x):
    state = types.SimpleNamespace(factor=1)
    with ker.when(x[0, 0, 0].item() == 0):  # here
        state.factor = 2
    out[0] = state.factor


@refused("branch rebinds found")
def a_tile_or_none(ker, out, x):
    found = None
    with ker.when(x[0, 0, 0].item() == 0):  # here
        found = ker.load(x[0])
    out[0] = 0 if found is None else 1


@refused("must not change")
def a_function_with_state(ker, out, x):
    tally = Tally()
    out[0] = tk.apply(lambda value: value + tally.bump(), x[0])  # here


@refused("only on scalars")
def a_tile_inside_apply(ker, out, x):
    tile = ker.load(x[0])
    out[0] = tk.apply(lambda value: value + tile, x[0])  # here


# ---- run-time values where Python wants its own ----

@refused("dict or a set")
def a_dict_lookup(ker, out, x):
    for i in ker.work(4):
        out[i] = {2: 5}.get(i, 1)  # here


@refused("dict or a set")
def a_span_in_a_set(ker, out, x):
    for rows in ker.work(tk.blocks(16, 8)):
        out[0, rows] = int(rows in {tk.Span(0, 8)})  # here


@refused("dict or a set")
def a_cached_helper(ker, out, x):
    for i in ker.work(4):
        out[i] = functools.cache(abs)(i)  # here


@refused("does not have this")
def an_operator_that_is_missing(ker, out, x):
    out[0] = round(ker.load(x[0]))  # here


@refused("float result in a int tile")
def adding_a_float_to_integers(ker, out, x):
    count = ker.zeros(16, 16, I32)
    count += 0.5  # here


@refused("does not fit in int32")
def a_constant_that_is_too_large(ker, out, x):
    out[0] = ker.zeros(16, 16, I32) + 2**40  # here


@refused("does not count from the end")
def the_last_block(ker, out, x):
    out[0, tk.blocks(16, 8)[-1]] = 1  # here


@pytest.mark.parametrize("function, words", REFUSED)
def test_refused_at_its_line(cpu, function, words):
    with pytest.raises(tk.KernelError, match=words) as raised:
        run(function, X.shape, X)
    where = raised.value.where
    assert where.file == __file__ and "# here" in linecache.getline(where.file, where.line), str(raised.value)


def test_a_tile_of_another_kernel_is_refused(cpu):
    kept = []
    run(lambda ker, out: kept.append(ker.zeros(16, 16)), (16, 16))
    with pytest.raises(tk.KernelError, match="another kernel"):
        run(lambda ker, out: out.store(kept[0]), (16, 16))


# ---- what works ----

@gives(2 * X)
def adding_to_a_named_window(ker, out, x):
    for i in ker.work(4):
        window = out[i]
        window += ker.load(x[i])
        ker.sync()
        out[i] += x[i]


@gives(3 * X)
def an_inputs_window_is_a_value(ker, out, x):
    for i in ker.work(4):
        window = x[i]
        window *= 2
        out[i] = window + x[i]


@gives(X % 7 // 2 * 3)
def every_in_place_operator_reaches_an_alias(ker, out, x):
    for i in ker.work(4):
        tile = alias = ker.load(x[i]).cast(I32)
        tile %= 7
        tile //= 2
        tile ^= 0
        tile **= 1
        out[i] = alias * 3


@gives(np.broadcast_to(np.kron(np.eye(2), np.ones((8, 8))), X.shape))
def spans_compare_by_position(ker, out, x):
    for i, rows, cols in ker.work(4, tk.blocks(16, 8), tk.blocks(16, 8)):
        with ker.when((rows == cols) & ~(rows != cols)):
            out[i, rows, cols] = 1


@gives(1 / X**2 + 1 + np.abs(500 - X))
def powers_and_signs(ker, out, x):
    for i in ker.work(4):
        out[i] = x[i] ** -2 + x[i] ** 0 + abs(500 - +x[i])


@gives(rounded(X, BF16))
def casts_apply_in_turn(ker, out, x):
    for i in ker.work(4):
        with ker.fetch(x[i].cast(BF16).cast(F32)) as tile:
            out[i] = (tile + x[i].cast(BF16).cast(F32)) / 2


@gives(np.full(X.shape, 2.0**40))
def a_large_integer_in_floats(ker, out, x):
    for i in ker.work(4):
        out[i] = 2**40


@gives(X[::-1])
def apply_may_gather(ker, out, x):
    position = tk.Span(0, 16).indices
    for i in ker.work(4):
        out[i] = tk.apply(lambda row, col: x[ker.let(3 - i), row, col].item(), ker.load(position), position.T)


@gives(np.broadcast_to(2.0 * np.arange(16)[:, None], X.shape))
def a_formula_keeps_the_values_it_was_made_with(ker, out, x):
    factor = 2
    doubled = tk.apply(lambda row: row * factor, tk.Span(0, 16).indices)
    factor = 3
    for i in ker.work(4):
        out[i] = doubled


@gives(X * np.array([0, 1, 0, 1])[:, None, None])
def wrappers_that_keep_no_count(ker, out, x):
    for i in map(abs, itertools.chain(indices(ker))):
        with when_odd(ker, i), contextlib.ExitStack() as stack:
            stack.enter_context(ker.when(i > 0))
            out[i] = x[i]


@gives(X)
def jumps_that_skip_nothing(ker, out, x):
    for i in ker.range(4):
        with ker.when(i >= 0 * x[0, 0, 0].item()):
            for j in range(3):
                if j == 1:
                    break
            if x.shape[0] == 5:
                return
            out[i] = x[i]
            continue


@gives(2 * X)
def an_attribute_as_scratch(ker, out, x):
    job = types.SimpleNamespace(tile=None)
    for i in ker.range(x[0, 0, 3].cast(I32).item()):
        job.tile, job.window = ker.load(x[i]), out[i]
        job.window.store(job.tile * 2)


@gives(X + np.arange(4)[:, None, None])
def enumerate_around_whole_loops(ker, out, x):
    def rows():
        for i in range(4):
            tile = ker.zeros(16, 16)
            for _ in ker.range(2):
                tile += x[i] / 2
            yield tile

    for n, tile in enumerate(rows()):
        out[n] = tile + n


LOG = []


@gives(X)
def a_log_may_grow(ker, out, x):
    for i in ker.work(4):
        LOG.append(x[i].shape)
        out[i] = x[i]


@gives(np.concatenate([X.sum(0, keepdims=True), 0 * X[1:]]))
def code_outside_work_counts_once(ker, out, x):
    out[0].atomic_add(ker.load(x[0]))
    for i in ker.work(3):
        out[0].atomic_add(ker.load(x[i + 1]))


@gives(np.concatenate([X.sum(0, keepdims=True) / 2, 0 * X[1:]]))
def a_sum_in_each_block(ker, out, x):
    total = ker.zeros(16, 16)
    for i in ker.work(4):
        total += x[i]
    out[0].atomic_add(total * 0.5)


@gives(X)
def scratch_made_before_the_jobs(ker, out, x):
    tile = ker.zeros(16, 16)
    out[0] = x[0]
    for i in ker.work(3):
        out[i + 1] = tile.assign(x[i + 1])


def first(tile):
    return np.concatenate([tile[None], 0 * X[1:]])


def sum_of_jobs(ker, x):
    total = ker.zeros(16, 16)
    for i in ker.work(4):
        total.assign(total + x[i])
    return total


@gives(first(X.sum(0)))
def a_sum_that_may_be_cleared(ker, out, x):
    total = sum_of_jobs(ker, x)
    with ker.when(x[0, 0, 0].item() == 0):
        total.assign(0)
    out[0].atomic_add(total)


@gives(first(X.sum(0)))
def a_sum_that_a_later_iteration_adds(ker, out, x):
    total, late = sum_of_jobs(ker, x), ker.zeros(16, 16)
    for _ in ker.range(2):
        out[0].atomic_add(late)
        late.assign(total)


@gives(first(np.where(X > 300, X, 0).sum(0).cumsum(1)))
def a_masked_sum_that_is_scanned(ker, out, x):
    total = ker.zeros(16, 16)
    for i in ker.work(4):
        total.assign(tk.where(x[i] > 300, total + x[i], total))
    out[0].atomic_add(total.cumsum(1))


@gives(X)
def scratch_that_each_job_clears(ker, out, x):
    tile = ker.zeros(16, 16)
    for i in ker.work(4):
        tile += x[i]
        out[i] = tile
        tile.assign(0)


@gives(X + 1 + np.arange(4)[:, None, None])
def a_branch_and_a_loop_that_are_used_twice(ker, out, x):
    taken, steps = ker.when(x[0, 0, 0].item() == 1), ker.range(4)
    for i in steps:
        out[i] = x[i]
    ker.sync()
    for i in steps:
        tile = ker.load(out[i])
        with taken:
            tile += 1
        with taken:
            tile += i
        ker.sync()
        out[i] = tile


@gives(first(X[0] + 1 + (X[0] + 1).T))
def shared_memory_updated_from_itself(ker, out, x):
    tile = ker.shared(16, 16)
    tile.store(x[0])
    ker.sync()
    tile += 1
    ker.sync()
    tile += tile.T
    ker.sync()
    out[0] = tile


@gives(first(X[0]))
def a_copy_is_another_tile(ker, out, x):
    tile = ker.load(x[0])
    other = copy.copy(tile)
    other += 1
    out[0] = tile


@gives(first(np.minimum.accumulate(2000 - X[0], 1)))
def an_identity_beyond_int32(ker, out, x):
    tile = ker.load(2000 - x[0]).cast(I32)
    (out[0],), _ = tk.scan(lambda a, b: (tk.minimum(a[0], b[0]),), [tile], [sys.maxsize], 1)


@gives(X)
def caches_and_logs_fill_under_a_branch(ker, out, x):
    class Mode(enum.Flag):
        A, B = 1, 2

    state, double = types.SimpleNamespace(log=[]), functools.cache(lambda n: 2 * n)
    for i in ker.range(4):
        with ker.when(x[0, 0, 0].item() == 1):
            state.log.append(Mode.A | Mode.B)
            out[i] = x[i] * double(0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function, want", RIGHT)
def test_right(main_target, function, want):
    np.testing.assert_allclose(run(function, X.shape, X), want, rtol=1e-6)


@gives_slowly(X.cumsum(0))
def a_tile_that_passes_between_jobs(ker, out, x):
    total = ker.zeros(16, 16)
    for i in ker.work(4):
        total += x[i]
        out[i] = total


@gives_slowly(np.concatenate([X.sum(0, keepdims=True) + 1, 0 * X[1:]]))
def a_sum_that_does_not_start_at_zero(ker, out, x):
    total = ker.full(16, 16, 1)
    for i in ker.work(4):
        total += x[i]
    out[0].atomic_add(total)


@gives_slowly(np.concatenate([X.sum(0, keepdims=True) ** 2, 0 * X[1:]]))
def a_sum_that_is_squared(ker, out, x):
    total = ker.zeros(16, 16)
    for i in ker.work(4):
        total += x[i]
    out[0].atomic_add(total * total)


@gives_slowly(X + np.array([7, 0, 0, 0])[:, None, None])
def a_store_before_the_jobs_add(ker, out, x):
    out[0] = 7
    ker.sync()
    for i in ker.work(4):
        out[i].atomic_add(x[i])


@gives_slowly(first(X.sum(0)))
def a_sum_that_may_be_cleared_and_is_stored(ker, out, x):
    total = sum_of_jobs(ker, x)
    with ker.when(x[0, 0, 0].item() == 0):
        total.assign(0)
    out[0] = total


@gives_slowly(first(0 * X[0] + 3))
def a_constant_that_may_become_a_sum(ker, out, x):
    total, tile = sum_of_jobs(ker, x), ker.full(16, 16, 3)
    with ker.when(x[0, 0, 0].item() == 0):
        tile.assign(total)
    out[0].atomic_add(tile)


@gives_slowly(first(X.sum(0) + 1))
def a_sum_that_a_loop_starts_at_one(ker, out, x):
    total, step = ker.zeros(16, 16), ker.zeros(16, 16)
    for _ in ker.range(2):
        total += step
        step += 1
    for i in ker.work(4):
        total += x[i]
    out[0].atomic_add(total)


@gives_slowly(first(X.sum(0)))
def a_sum_in_a_part_of_shared_memory(ker, out, x):
    tile = ker.shared(32, 16)
    tile[:16] = sum_of_jobs(ker, x)
    tile[16:] = 0
    ker.sync()
    out[0] = tile[:16]


@pytest.mark.parametrize("function, want", IN_ONE_BLOCK)
def test_jobs_that_depend_on_others_run_in_order(main_target, function, want):
    with warnings.catch_warnings(record=True, action="always") as warned:
        np.testing.assert_allclose(run(function, X.shape, X), want, rtol=1e-6)
    assert [(w.filename, "one block" in str(w.message)) for w in warned] == [(__file__, True)] * main_target.is_gpu


def test_only_what_a_kernel_reads_traces_it_again(cpu):
    settings, traces = types.SimpleNamespace(scale=2.0, step=0), []

    @tk.kernel
    def scaled(ker, out, x):
        traces.append(None)
        out.store(x * settings.scale * (10 if TRAINING else 1))

    def first_element():
        return run(scaled, (16, 16), X[0])[0, 0], len(traces)

    assert first_element() == (2, 1)
    settings.step += 1
    assert first_element() == (2, 1)
    settings.scale = 3.0
    assert first_element() == (3, 2)
    with Context(TRAINING=1):
        assert first_element() == (30, 3)


def test_keywords_that_are_equal_but_differ(cpu):
    @tk.kernel
    def divided(ker, out, x, *, by):
        out.store(x / by[0])

    assert [run(divided, (16, 16), X[0], by=(zero,))[0, 0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_pipeline_follows_a_block_table(target):
    def paged(ker, out, pages, table):
        for row in ker.work(2):
            total = ker.zeros(16, 16)
            for _, (page,) in ker.pipeline(3, lambda step: pages[table[row, step].item()]):
                total += page
            out[row] = total

    table = np.array([[3, 0, 2], [1, 1, 3]])
    arguments = tk.Output((2, 16, 16), F32), tensor(X, F16), tensor(table)
    assert np.array_equal(array(tk.kernel(paged)(*arguments)[0]), X[table].sum(1))
    assert tk.kernel(paged).resources(*arguments).shared_bytes >= 2 * 512


def test_item_honours_casts(target):
    def items(ker, out, x):
        for i, dtype in enumerate((I32, BF16, F16, dtypes.bool)):
            out[i] = x.cast(dtype)[0].item()

    value = float(np.float32(-257.3))
    assert run(items, (4,), np.array([value])).tolist() == [-257, rounded(value, BF16), rounded(value, F16), 1]
    assert tk.kernel(items).resources(tk.Output((4,), F32), tensor(np.array([value]))).blocks == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_integer_scans_are_exact(target, axis):
    x = np.ones((32, 32), np.int32)
    x[0], x[:, 0] = 2**24, 2**24
    assert np.array_equal(run(lambda ker, out, x: out.store(ker.load(x).cumsum(axis)), x.shape, x, dtype=I32), x.cumsum(axis))


def test_every_seed_draws_its_own_numbers(main_target):
    seeds = [5, 5.0, 2**24, 2**24 + 1, 1766000000, 1766000001, 2**40, 2**40 + 2**32, -1766000000]

    def draws(ker, out):
        index = tk.Span(0, 16).indices
        for i, seed in enumerate(seeds):
            out[i] = tk.uniform(seed, index, index.T)

    as_int, *found = run(draws, (len(seeds), 16, 16))
    assert np.array_equal(as_int, found[0]) and not any((a == b).any() for a, b in itertools.combinations(found, 2))


SETTINGS = {"offset": 0}


def test_a_kernel_follows_what_it_can_reach(cpu, monkeypatch):
    factor, traces = 2, []
    options = Tally()

    @tk.kernel
    def scaled(ker, out, x):
        traces.append(None)
        out.store(x * factor + SETTINGS["offset"] + options.count)

    assert np.array_equal(run(scaled, (16, 16), X[0]), 2 * X[0])
    assert np.array_equal(run(scaled, (16, 16), X[0]), 2 * X[0]) and len(traces) == 1
    factor = 3
    assert np.array_equal(run(scaled, (16, 16), X[0]), 3 * X[0])
    monkeypatch.setitem(SETTINGS, "offset", 1)
    assert np.array_equal(run(scaled, (16, 16), X[0]), 3 * X[0] + 1)
    options.bump()
    assert np.array_equal(run(scaled, (16, 16), X[0]), 3 * X[0] + 2)


def test_the_function_runs_once_for_each_candidate():
    runs = []

    def tight(ker, out, x):
        runs.append(rows := ker.choose(2**12, 16))
        ker.shared(rows, 64)
        tile = ker.load(x)
        for _ in ker.range(2):
            for _ in range(16):
                tile.assign(ker.share(tile).T)
        out.store(tile)

    with running_on("sim:sm_90"):
        tk.kernel(tight).source(tk.Output((64, 64), F32), tensor(np.zeros((64, 64))))
    assert runs == [2**12, 16]
