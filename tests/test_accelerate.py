"""accelerate(): what it takes over, that tinygrad's meaning stays, and the ways out."""
import functools
import operator
import os
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from tinygrad import Context, GlobalCounters, Tensor, TinyJit, UOp, Variable, dtypes, function, nn, schedule
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

import tinytk as tk
from tinytk.adapter import replays
from tinytk.rewrite import algebra, assembly, products, reuse
from tinytk.rewrite.templates import elements

from .random_graphs import Program
from .support import BF16, F16, array, error, randn, tensor

DEVICES = ("CPU", "CPU:1")


def rows(switch):
    """Each is the kind, what, times, operations, memory and the outcome."""
    return [re.split(r"\s{2,}", line) for line in switch.report().splitlines()[1:]]


def taken(switch, kind=None):
    return sum(int(row[2]) for row in rows(switch) if row[5] == "taken over" and kind in (None, row[0]))


def left(switch):
    return [row[5] for row in rows(switch) if row[5] != "taken over"]


def same_with_it_on(program, limit=None, **options):
    """`program` returns Tensors or arrays, and draws the same numbers each time."""
    def run():
        randn.calls = 0
        return [array(x) if isinstance(x, Tensor) else np.asarray(x, np.float64) for x in program()]
    want = run()
    with tk.accelerate(**options) as switch:
        got = run()
    limit = limit or (1e-2 if tk.target_for(None).is_gpu else 1e-4)  # tf32 keeps 10 bits
    assert len(got) == len(want) and max(map(error, got, want)) < limit, switch.report()
    return switch


def with_gradients(op, *shapes, dtype=dtypes.float32):
    def program():
        inputs = [tensor(randn(*shape), dtype) for shape in shapes]
        y = op(*inputs)
        found = [y, *y.gradient(*inputs, gradient=tensor(randn(*y.shape), y.dtype))]
        Tensor.realize(*found)
        return found
    return program


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(6, 16))])
def test_a_random_graph_gives_tinygrads_values_and_gradients(main_target, seed):
    assert taken(same_with_it_on(lambda: Program(seed).results(steps=5))) > 0


PRODUCTS = {
    "matmul": (lambda a, b: a @ b, (70, 40), (40, 48)),
    "linear": (lambda x, w, b: x.linear(w.T, b).gelu(), (2, 35, 40), (48, 40), (48,)),
    "einsum": (lambda a, b: Tensor.einsum("thd,hde->the", a, b), (20, 3, 24), (3, 24, 32)),
    "sliced rows": (lambda a, b: a[:, 1:] @ b, (2, 71, 24), (24, 32)),
    "pointwise convolution": (lambda x, w: x.conv2d(w), (2, 16, 8, 8), (24, 16, 1, 1)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradients_are_taken_however_it_is_written(main_target, name):
    switch = same_with_it_on(with_gradients(*PRODUCTS[name]))
    assert taken(switch, "products") == 3 and not left(switch)


def test_a_weights_gradient_is_computed_in_the_weights_order(cpu):
    def program():
        x, w, grad = (tensor(randn(*shape), F16) for shape in [(70, 40), (40, 48), (70, 48)])
        return [w - (x @ w).gradient(w, gradient=grad)[0]]
    assert taken(same_with_it_on(program, limit=2e-3)) == 1


def test_a_narrow_convolution_and_its_gradients_are_products(cpu):
    switch = same_with_it_on(with_gradients(lambda x, w: x.conv2d(w, padding=1), (2, 16, 70), (24, 16, 3)))
    assert taken(switch, "products") == 3


def test_a_sum_of_broadcast_columns_survives_the_cpus_vectoriser(cpu):
    def program():
        x, y = tensor(randn(8, 8)), tensor(randn(8, 8))
        return (x @ y).sum().gradient(y)
    assert taken(same_with_it_on(program), "reductions") == 1


def test_a_patch_convolution_is_a_product(cpu):
    switch = same_with_it_on(lambda: [tensor(randn(2, 3, 32, 32)).conv2d(tensor(randn(24, 3, 4, 4)), stride=4)])
    assert taken(switch, "products") == 1 and not left(switch)


def test_the_work_after_a_product_shares_its_kernel(target):
    def program():
        x, w, b, stream = (tensor(randn(*shape), BF16) for shape in [(70, 40), (48, 40), (48,), (70, 48)])
        return [(stream + x.linear(w.T, b).silu()).realize()]
    assert taken(same_with_it_on(program, limit=1e-2)) == 1


def test_a_long_sum_is_split_and_an_unaligned_operand_is_copied(monkeypatch):
    on_whole_gpu = products.best_schedule  # the simulator's three multiprocessors are as well filled by a cluster
    monkeypatch.setattr(products, "best_schedule", lambda target, *rest: on_whole_gpu(replace(target, multiprocessors=132), *rest))
    with Context(DEV="CPU"), tk.use_target("sim:sm_90"):
        switch = same_with_it_on(lambda: [tensor(randn(8192, 33), F16).T.matmul(tensor(randn(8192, 32), F16), dtype=dtypes.float32)])
    assert [taken(switch, kind) for kind in ("products", "reductions", "elementwise")] == [1, 1, 1]


REDUCTIONS = {
    "rms norm": (lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt(), (37, 72)),
    "layer norm": (Tensor.layernorm, (3, 5, 1100)),
    "softmax of long rows": (Tensor.softmax, (2, 9001)),
    "softmax down columns": (lambda x: x.softmax(0), (24, 200)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_norm_and_its_gradient_are_one_kernel(main_target, name):
    switch = same_with_it_on(with_gradients(*REDUCTIONS[name]), limit=1e-5)
    assert taken(switch) == taken(switch, "reductions") == 1 and not left(switch)


def test_rows_columns_and_scatters_are_right_on_every_target(target):
    def op(table, gain):
        return table[tensor(np.arange(203) * 7 % 11)].layernorm() * gain
    assert not left(same_with_it_on(with_gradients(op, (11, 40), (40,)), limit=1e-5))


def test_cross_entropy_leaves_nothing_of_the_logits_size(main_target):
    labels = np.where(np.arange(300) % 9, np.arange(300) % 100, 5)
    switch = same_with_it_on(with_gradients(lambda x: x.sparse_categorical_crossentropy(tensor(labels), ignore_index=5), (300, 100)), limit=1e-5)
    assert not left(switch)


def peak_bytes(program):
    """Of the buffers that its schedule uses."""
    linear = Tensor.schedule_linear(*program())
    return sum(u.nbytes() for u in linear.toposort(enter_calls=False) if u.op is Ops.BUFFER)


@pytest.mark.parametrize("kept", [lambda x: x, Tensor.contiguous_backward], ids=["temporary", "result"])
def test_a_losss_gradient_overwrites_the_logits(main_target, monkeypatch, kept):
    def program():
        x, w = tensor(randn(20, 16)), tensor(randn(16, 9000))
        loss = kept(x @ w).sparse_categorical_crossentropy(tensor(np.arange(20) * 7))
        return [loss, *loss.gradient(x)]

    with tk.accelerate():
        before = peak_bytes(program)
    monkeypatch.setattr(reuse, "_LEAST_BYTES", 0)
    with tk.accelerate():
        assert before - peak_bytes(program) > 0.7 * 20 * 9000 * 4

    def together():
        Tensor.realize(*(found := program()))
        return found

    same_with_it_on(together)


@pytest.mark.parametrize("layer, activations", [(lambda x: x.scaled_dot_product_attention(x, x), 1),
                                                (lambda x: (x @ x).layernorm().contiguous_backward(), 2)], ids=["fills", "gradients"])
def test_what_backward_writes_takes_no_memory_in_forward(cpu, layer, activations):
    def program(layers):
        y = x = tensor(randn(8, 32, 32))
        for _ in range(layers):
            y = layer(y)
        return y.square().sum().gradient(x)

    with tk.accelerate():
        for_each_layer = (peak_bytes(lambda: program(8)) - peak_bytes(lambda: program(4))) / 4
    assert for_each_layer < (activations + 0.25) * 8 * 32 * 32 * 4


def test_a_key_outside_the_table_gives_zeros_as_in_tinygrad(main_target):
    def embed(table):
        layer = nn.Embedding.__new__(nn.Embedding)
        layer.weight = table
        return layer(tensor([[1, -1, 3], [10, 1, 9]]))
    assert taken(same_with_it_on(with_gradients(embed, (10, 64)), limit=1e-6), "embeddings") == 2


def test_a_maximums_gradient_finds_its_element(main_target):
    same_with_it_on(with_gradients(lambda x, y: (x * y + x).max_pool2d(3, padding=1).max(3), (1, 2, 9, 60), (60,)), limit=1e-5)


def test_a_lazy_table_of_sines_is_computed_once(cpu):
    def program():
        table = (Tensor.arange(12)[:, None] * 0.9 ** Tensor.arange(16)).sin()
        return [tensor(randn(6, 12, 16)) * table + tensor(randn(6, 12, 16))]

    switch = same_with_it_on(program)
    assert taken(switch) == 1 and left(switch) == ["left: it is a table of constants"]


def test_a_sigmoids_gradient_stays_finite(cpu):
    def program():
        x = tensor([-200.0, -90, 0, 90, 200])
        return (x.sigmoid() + x.exp() / (1 + x.exp())).sum().gradient(x)
    assert taken(same_with_it_on(program)) == 1


FINITE = {
    "a loss over hidden classes": lambda x: x.masked_fill(Tensor.arange(32) >= 30, -np.inf).sparse_categorical_crossentropy(tensor([1, 2, 3, 4])),
    "the other loss": lambda x: x.masked_fill(Tensor.arange(32) >= 30, -np.inf).cross_entropy(tensor([1, 2, 3, 4])),
    "a squared norm of zeros": lambda x: x.square().sum(1).sqrt().square(),
    "a quotient of zeros": lambda x: x / x.detach() * x,
}


@pytest.mark.parametrize("name", FINITE)
def test_what_tinygrad_simplifies_away_stays_finite(cpu, name):
    def program():
        x = tensor(randn(4, 32) * np.arange(4)[:, None])
        y = FINITE[name](x)
        return [*([] if "quotient" in name else y.sum().gradient(x)), y]

    assert taken(same_with_it_on(program))


def test_a_gated_recurrence_is_planned_with_work_that_grows_slowly(cpu, monkeypatch):
    calls, search = [], algebra.Steps._times_logistic
    monkeypatch.setattr(algebra.Steps, "_times_logistic", lambda *arguments: calls.append(0) or search(*arguments))
    x, h = tensor(randn(24, 8)), 0
    for step in x:
        gate = (step + h).sigmoid()
        h = gate * h + (1 - gate) * step.tanh()
    with tk.accelerate():
        h.sum().gradient(x)[0].schedule_linear()
    assert 0 < len(calls) < 24 * 1000


def test_a_triangular_mask_is_causality_unless_it_has_memory(cpu):
    x = tensor(randn(1, 2, 24, 16))

    def program():
        mask = Tensor.full((24, 24), -np.inf).triu(1).contiguous()
        step = TinyJit(lambda x: x.scaled_dot_product_attention(x, x, mask).realize())
        causal = [step(x).numpy() for _ in range(3)]
        mask.assign(Tensor.zeros(24, 24)).realize()
        return [*causal, step(x), x.scaled_dot_product_attention(x, x, Tensor.full((24, 24), -np.inf).triu(1))]

    same_with_it_on(program)
    with tk.accelerate():
        ways = {"is_causal": True}, {"attn_mask": Tensor.full((24, 24), -np.inf).triu(1)}
        assert len({peak_bytes(lambda way=way: [x.scaled_dot_product_attention(x, x, **way)]) for way in ways}) == 1


def test_attention_without_heads_stays_tinygrads(cpu):
    x = Tensor.empty(2, 0, 4, 8)
    with tk.accelerate():
        assert x.scaled_dot_product_attention(x, x).numpy().shape == x.shape


WRITTEN = {
    "plainly": lambda q, k, v: (q @ k.transpose(2, 3) / 4).softmax() @ v,
    "by einsum, with a bias": lambda q, k, v: Tensor.einsum("bhts,bhsd->bhtd", (Tensor.einsum("bhtd,bhsd->bhts", q, k) * 0.25 + tensor(randn(3, 1, 40), q.dtype)).softmax(), v),
    "masked": lambda q, k, v: (q @ k.transpose(2, 3) / 4).masked_fill(tensor(randn(2, 1, 1, 40) > 1), -np.inf).float().softmax().cast(v.dtype) @ v,
    "with one query": lambda q, k, v: (q[:, :, :1] @ k.transpose(2, 3) / 4).softmax() @ v,
}


@pytest.mark.parametrize("dtype", [dtypes.float32, F16])
@pytest.mark.parametrize("name", WRITTEN)
def test_attention_that_is_written_out_is_found(cpu, name, dtype):
    def program():
        return [WRITTEN[name](*(tensor(randn(2, 3, length, 16), dtype) for length in (24, 40, 40)))]
    switch = same_with_it_on(program, limit=1e-5 if dtype == dtypes.float32 else 2e-3, check=True)
    assert taken(switch, "attention") == 1


UNLIKE_ATTENTION = {
    "along the queries": lambda s, v: s.softmax(1) @ v,
    "transposed": lambda s, v: s.softmax().transpose(1, 2) @ v,
    "with its weights kept": lambda s, v: (s.softmax() @ v).cat(s.softmax(), dim=2),
    "with a scaled mask": lambda s, v: ((s + v[:, :, :1].transpose(1, 2)) * 2).softmax() @ v,
}


@pytest.mark.parametrize("name", UNLIKE_ATTENTION)
def test_what_only_looks_like_attention_keeps_its_products(cpu, name):
    def program():
        q, k, v = (tensor(randn(2, 24, 16)) for _ in range(3))
        return [UNLIKE_ATTENTION[name](q @ k.transpose(1, 2), v)]
    assert taken(same_with_it_on(program), "products") == 2


class Model:
    def __init__(self):
        self.table, self.layers = tensor(randn(20, 16)), [tensor(randn(16, 16) / 4) for _ in range(4)]

    def loss(self, tokens):
        x = self.table[tokens]
        for weight in self.layers:
            x = x + (x.layernorm() @ weight).silu()
        return (x @ self.table.T).sparse_categorical_crossentropy(tokens)


def training(jit=lambda step: step, place=lambda x, axis: x, accumulated=1):
    def program():
        model = Model()
        weights = [weight.replace(place(weight, None)).realize() for weight in nn.state.get_parameters(model)]
        optimizer = nn.optim.AdamW(weights, lr=0.01, eps=1e-3)

        @jit
        @Context(TRAINING=1)
        def step(tokens):
            optimizer.zero_grad()
            losses = [model.loss(tokens[:, part::accumulated]).backward() for part in range(accumulated)]
            return sum(losses).realize(*optimizer.schedule_step())
        batches = np.random.default_rng(0).integers(20, size=(4, 4, 18))
        return [[step(place(tensor(tokens), 0).realize()).item() for tokens in batches], *weights]
    return program


def test_a_jitted_training_step_updates_equal_weights_in_one_launch(main_target):
    switch = same_with_it_on(training(TinyJit))
    assert "on 4 sets of tensors" in switch.report()


def test_a_new_batch_costs_no_search_of_the_gradients_graphs(cpu, monkeypatch):
    w = tensor(randn(8))
    shared = (w * 2).contiguous()
    chain = functools.reduce(lambda x, _: x.sin(), range(200), shared)
    visits, visit = [], UOp.topovisit
    monkeypatch.setattr(UOp, "topovisit", lambda u, *arguments: visits.append(u) or visit(u, *arguments))
    with tk.accelerate():
        for batch in randn(3, 8):
            reader = (x := Tensor(batch.astype(np.float32))) + chain
            x.realize()
            assert x.uop in reader.uop.src
        assert chain.uop not in visits
        shared.realize()
    assert shared.uop in chain.uop.toposort()


@pytest.mark.parametrize("make", [np.array, np.ndarray.tolist, lambda x: np.asfortranarray(x)], ids=["array", "list", "strided array"])
def test_a_new_batch_is_copied_in_without_a_schedule(main_target, monkeypatch, make):
    values, schedules, create = np.arange(12, dtype=np.int32).reshape(3, 4), [], schedule.create_linear_with_vars
    monkeypatch.setattr(schedule, "create_linear_with_vars", lambda sink: schedules.append(sink) or create(sink))
    with tk.accelerate():
        whole, other = Tensor(make(values)), Tensor([0.5])
        part, doubled = whole[1:, :3], whole * 2
        Tensor.realize(part, other, whole.T)
        assert not schedules and whole.uop.base.realized is not None and whole.uop.base in doubled.uop.toposort()
        assert (part.tolist(), doubled.tolist(), other.item()) == (values[1:, :3].tolist(), (2 * values).tolist(), 0.5)
        assert Tensor(values[:0]).realize().shape == (0, 4)


@pytest.mark.parametrize("rows, make", [(1, np.array), (1, np.ndarray.tolist), (2, np.ndarray.tolist)], ids=["array", "list", "two rows"])
def test_chunks_of_a_prompt_reach_a_jit(main_target, monkeypatch, rows, make):
    schedules, create = [], schedule.create_linear_with_vars
    monkeypatch.setattr(schedule, "create_linear_with_vars", lambda sink: schedules.append(sink) or create(sink))
    total = TinyJit(lambda tokens, _: (tokens * tokens).sum(1))
    with tk.accelerate():
        for turn, (first, count) in enumerate([(0, 8), (3, 5), (19, 1), (12, 8), (0, 2)]):
            values, before = np.arange(rows * 20, dtype=np.int32).reshape(rows, 20) + turn, len(schedules)
            start, length = Variable("start", 0, 19).bind(first), Variable("length", 1, 8).bind(count)
            prompt = Tensor(make(values))
            found = total(prompt[:, start : start + length].contiguous(), start)
            assert turn < 2 or (len(schedules) == before) == (rows == 1 and make is not np.array)
            assert found.tolist() == (values[:, first : first + count] ** 2).sum(1).tolist() and prompt.tolist() == values.tolist()


@pytest.mark.parametrize("size", [3, 2000])
def test_a_result_is_fed_back_and_read_without_a_schedule(main_target, monkeypatch, size):
    compiled, compile_linear = [], realize.compile_linear
    monkeypatch.setattr(realize, "compile_linear", lambda linear, **options: compiled.append(linear) or compile_linear(linear, **options))
    step, want = TinyJit(lambda x: (x.flip(0) * 2 + 1).contiguous()), np.arange(size, dtype=np.int32)
    with tk.accelerate():
        x = Tensor(want).realize()
        for turn in range(6):
            before, x, want = len(compiled), step(x), want[::-1] * 2 + 1
            assert x.tolist() == want.tolist() and (turn < 2 or len(compiled) == before)


def test_sizes_are_simplified_once_for_all_values_of_their_variables():
    start, length = Variable("start", 0, 99), Variable("length", 1, 50)

    def sizes(first, count):
        a, b, other = start.bind(first), length.bind(count), length.bind(7)
        unbounded, folded = Variable("any", 0, float("inf")).bind(first), start.bind(UOp.const(5) - 5)
        return [a + b - a, (a + b) * 4 // 2, a + b < 200, a + b < 100, UOp.sink(a, b * 1), unbounded + 1, a + b - other, folded * 3 + a]

    for turn, values in enumerate([(3, 20), (0, 1), (99, 50), (5, 7), (5, 50)]):
        want = [size.simplify() for size in sizes(*values)]
        with tk.accelerate(), mock.patch.object(replays, "_tinygrads_simplify", wraps=replays._tinygrads_simplify) as simplify:
            found = [size.simplify() for size in sizes(*values)]
        assert all(map(operator.is_, found, want))
        assert turn == 0 or simplify.call_count <= 2  # for the last two, which bind one Variable twice


def test_a_copy_inside_a_jit_is_replayed(main_target):
    @TinyJit
    def step(x):
        counter = Tensor([1.0, 2.0]).realize()
        return counter.assign(counter + x).realize() * 1

    with tk.accelerate():
        assert [step(Tensor([float(i)])).tolist() for i in range(4)] == [[1.0 + i, 2.0 + i] for i in range(4)]


def test_many_tensors_fit_the_cpus_limit_on_arguments(cpu):
    def program():
        weights = [tensor(randn(5, 8)) for _ in range(70)]
        optimizer = nn.optim.AdamW(weights[:12], lr=0.1)
        total = sum(weights).realize()
        for weight in weights[:12]:
            weight.grad = tensor(randn(5, 8))
        Tensor.realize(*optimizer.m, *optimizer.v)
        with Context(TRAINING=1):
            optimizer.step()
        return [total, *weights[:12]]
    assert not left(same_with_it_on(program))


WAYS = {
    "pruned": {"jit": lambda step: TinyJit(step, prune=True)},
    "accumulated": {"accumulated": 2},
    "data-parallel": {"place": lambda x, axis: x.shard(DEVICES, axis)},
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
def test_training_keeps_its_meaning(cpu, way):
    assert taken(same_with_it_on(training(**WAYS[way])), "products")


def test_a_pruned_jit_sees_the_weights_that_it_updates(cpu):
    def program():
        w = tensor(randn(8, 24))

        def step(x):
            y = (x * (w.exp() + w.sin() + w.tanh())).realize()  # the sum is worth storing, and needs no argument
            w.assign(w + y.mean(0) / 8).realize()

        step = TinyJit(step, prune=True)
        for x in randn(5, 6, 8, 24):
            step(tensor(x))
        return [w]

    same_with_it_on(program)


def test_tensor_parallel_products_are_taken(cpu):
    def program():
        x, up, down = (tensor(randn(*shape)).shard(DEVICES, axis).realize() for shape, axis in [((24, 16), None), ((16, 64), 1), ((64, 16), 0)])
        y = (x @ up).gelu() @ down
        found = [y, *y.square().sum().gradient(x, up, down)]
        Tensor.realize(*found)
        return found
    assert taken(same_with_it_on(program), "products") == 6


@pytest.mark.parametrize("precompile", [False, True])
def test_work_inside_a_function_is_taken(cpu, precompile):
    @function(precompile=precompile)
    def layer(x, w):
        y = (x @ w).layernorm()
        return y.scaled_dot_product_attention(y, x)
    switch = same_with_it_on(with_gradients(layer, (2, 24, 16), (16, 16)))
    assert taken(switch, "products") >= 3 and taken(switch, "attention") >= 2


def test_a_second_derivative_is_tinygrads(cpu):
    def penalty(x, w):
        y = (x @ w).tanh()
        return y.scaled_dot_product_attention(x, y, is_causal=True).square().sum().gradient(x)[0].square().sum()
    assert taken(same_with_it_on(with_gradients(penalty, (1, 20, 16), (16, 16))), "products")


def test_reading_the_loss_first_keeps_the_gradient(cpu):
    def program():
        x, w = tensor(randn(2, 20, 16)), tensor(randn(16, 16) / 4)
        h = x @ w
        loss = (h + h.scaled_dot_product_attention(h, h)).square().mean()
        return [loss.item(), *loss.gradient(w)]
    same_with_it_on(program)


UPDATES = {
    "flipped": lambda x, y: x.assign(x.flip(1) + 1),
    "transposed": lambda x, y: x.assign(x.T * 2),
    "by its own product": lambda x, y: x.assign(x @ y),
    "by its own norm": lambda x, y: x.assign(x.softmax(1)),
    "swapped": lambda x, y: (x.assign(y * 2), y.assign(x + 1)),
    "twice": lambda x, y: x.assign(x + 1).assign(x * y),
    "a slice": lambda x, y: x[3:9].assign(y[:6].layernorm()),
    "an unaligned slice": lambda x, y: x.flatten()[1:68].contiguous().realize().assign(y.flatten()[:67].exp()).realize(),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_in_place_keeps_its_order(main_target, name):
    def program():
        x, y = tensor(randn(24, 24)), tensor(randn(24, 24))
        before = (x * y).sum(1)
        UPDATES[name](x, y)
        return [before.realize(x, y), x, y]
    same_with_it_on(program)


def test_an_unaligned_slice_is_read_through_a_copy(main_target):
    values = randn(2053)
    with tk.accelerate() as switch:
        for start in (1, 5, 2):
            x, want = tensor(values)[start : start + 2048].contiguous().reshape(8, 256), values[start : start + 2048].reshape(8, 256)
            assert error(x.square().sum(1), (want**2).sum(1)) < 1e-6
    assert taken(switch, "reductions") == 2


def test_a_symbolic_shape_stays_tinygrads_and_the_rest_is_taken(cpu):
    def program():
        x, w = tensor(randn(32, 16)), tensor(randn(16, 24))
        step = TinyJit(lambda n: ((x @ w)[:n].softmax().sum(0) * 2).realize())
        return [step(Variable("n", 1, 32).bind(n)).numpy() for n in (5, 9, 32, 1)]
    switch = same_with_it_on(program)
    assert taken(switch, "products") and "left: a shape is symbolic" in left(switch)


def test_the_strictest_checks_pass(cpu):
    with Context(SPEC=2, CCACHE=0):
        same_with_it_on(with_gradients(lambda x, w: (x @ w).softmax().scaled_dot_product_attention(x, x), (1, 18, 16), (16, 16)))


@pytest.mark.parametrize("op", [lambda a, b: a @ b, lambda a, b: (a * 1e-30).scaled_dot_product_attention(b * 1e30, b * 1e-30) * 1e30])
def test_float32_is_rounded_as_asked(op):
    a, b = randn(48, 48), randn(48, 48)
    with Context(DEV="CPU"), tk.use_target("sim:sm_90"):
        want, errors = array(op(tensor(a), tensor(b))), {}
        for precision in ("exact", "tf32", "bfloat16"):
            with tk.accelerate(float32=precision):
                errors[precision] = error(op(tensor(a), tensor(b)), want)
    assert errors["exact"] < 1e-6 < errors["tf32"] < 2**-9 < errors["bfloat16"] < 2**-6


def test_a_kind_can_be_left_out(cpu):
    switch = same_with_it_on(lambda: [(tensor(randn(40, 24)) @ tensor(randn(24, 32))).softmax()], without=["products"])
    assert left(switch) == ["left: products were left out"] and taken(switch, "reductions") == 1


def test_the_environment_turns_it_off(cpu, monkeypatch):
    monkeypatch.setenv("TINYTK_ACCELERATE", "0")
    with tk.accelerate() as switch:
        linear = tensor(randn(40, 24)).softmax().schedule_linear()
    assert all(call.src[0].op is Ops.SINK for call in linear.src) and "TINYTK_ACCELERATE" in switch.report()


def test_switches_close_in_any_order(cpu):
    own, first, second = Tensor.scaled_dot_product_attention, tk.accelerate(), tk.accelerate()
    first.close()
    tensor(randn(4, 24)).exp().realize()
    second.close()
    tensor(randn(5, 24)).exp().realize()
    assert (taken(first), taken(second)) == (0, 1) and Tensor.scaled_dot_product_attention is own


def test_a_device_without_a_target_warns_once():
    with Context(DEV="PYTHON"), warnings.catch_warnings(record=True) as caught, tk.accelerate() as switch:
        warnings.simplefilter("always")
        assert [(Tensor([1.0, n]) * 2).sum().item() for n in (2, 3)] == [6, 8]
    assert len(caught) == 1 and "PYTHON" in str(caught[0].message) and not taken(switch)


def test_checking_passes_what_is_right(cpu):
    def attention(x):
        Tensor.manual_seed(0)
        with Context(TRAINING=1):
            return x.scaled_dot_product_attention(x, x, dropout_p=0.3)
    same_with_it_on(training(TinyJit), check=True)
    with tk.accelerate(check=True) as switch:
        with_gradients(attention, (2, 20, 16))()
    assert taken(switch, "attention") == 2


def test_checking_names_the_first_piece_that_is_wrong(cpu, monkeypatch):
    monkeypatch.setitem(elements._OPERATIONS, Ops.SIN, tk.cos)
    x = tensor(randn(23, 29))
    y = (x.softmax().T.contiguous().sin().contiguous() @ x).sin()
    with Context(CCACHE=0), tk.accelerate(check=True), pytest.raises(tk.Disagreement, match="elementwise: 29x23, float differs"):
        y.realize()
    assert np.isfinite(y.numpy()).all()


def test_a_kernel_that_does_not_compile_leaves_its_work(cpu, monkeypatch):
    def refuse(*_):
        raise tk.KernelError("no room")
    monkeypatch.setattr(assembly.program, "build", refuse)
    switch = same_with_it_on(lambda: [tensor(randn(13, 31)).sum(1)])
    assert not taken(switch) and all("no room" in reason for reason in left(switch))


def test_the_report_is_largest_first_and_says_why(cpu):
    with tk.accelerate() as switch:
        Tensor.realize(tensor(randn(4, 24)).exp(), tensor(randn(2, 4, 30, 30)).conv2d(tensor(randn(16, 4, 3, 3))), tensor(randn(40, 24)).sum(1))
    assert [row[0] for row in rows(switch)] == ["products", "reductions", "elementwise"] and "overlap" in rows(switch)[0][5]


COUNTED = {
    "a row's total is scaled once": (lambda x: x * (x.sum(2, keepdim=True) * 3), 2 * 2 * 40 * 16 + 2 * 40),
    "attention": (lambda x: x.scaled_dot_product_attention(x, x), 4 * 16 * 2 * 40 * 40),
    "causal attention": (lambda x: x.scaled_dot_product_attention(x, x, is_causal=True), 4 * 16 * 2 * 40 * 41 // 2),
    "matmul": (lambda x: tk.kernels.matmul(x, x[0].T), 2 * 2 * 40 * 16 * 40),
}


@pytest.mark.parametrize("name", COUNTED)
def test_operations_are_counted(cpu, name):
    x, (op, operations) = tensor(randn(2, 40, 16)), COUNTED[name]
    with tk.accelerate():
        GlobalCounters.reset()
        op(x).realize()
    assert GlobalCounters.global_ops == operations


def test_tinygrads_counters_get_true_figures(cpu):
    a, b = tensor(randn(40, 24)), tensor(randn(24, 32))
    with tk.accelerate():
        GlobalCounters.reset()
        (a @ b).realize()
    assert (GlobalCounters.global_ops, GlobalCounters.global_mem) == (2 * 40 * 24 * 32, 4 * (40 * 24 + 24 * 32 + 40 * 32))


@pytest.mark.parametrize("options", [{"float32": "half"}, {"without": ["norms"]}, {"without": 3}, {"check": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        tk.accelerate(**options)


def test_checking_checks_a_processes_first_graph():
    script = """
import numpy as np, tinytk as tk
from tinygrad import Tensor
from tinygrad.uop.ops import Ops
x = Tensor(np.ones(64, np.float32)).realize()
tk.rewrite.templates.elements._OPERATIONS[Ops.SQRT] = lambda x: x + 1
tk.accelerate(check=True)
x.sqrt().realize()
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"DEV": "CPU", "CCACHE": "0"}, capture_output=True, text=True)
    assert "Disagreement" in done.stderr
