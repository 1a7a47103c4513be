import numpy as np
import pytest

import tinytk as tk
from tinytk.kernels import matmul
from tinytk.kernels.matmul import launches, options, order, reference, tiles
from tinytk.rewrite import products
from tinytk.sim import hopper as simulated_hopper
from tinytk.targets.choose import named

from .support import BF16, F16, F32, array, check_op, error, kernels_run, randn, running_on, tensor

# isort: split
from tinygrad import Tensor


@pytest.mark.parametrize("a, b, dtype", [((256, 64), (64, 272), BF16), ((2, 35, 50), (50, 67), F16), ((2, 1, 20, 24), (3, 24, 8), F32)], ids=str)
def test_shapes(target, a, b, dtype):
    check_op(matmul, reference.matmul, {"a": randn(*a), "b": randn(*b)}, dtype)


@pytest.mark.parametrize("a, b", [((1, 1), (1, 1)), ((384, 72), (72, 96)), ((130, 8), (8, 570))], ids=str)
def test_other_tiles(main_target, a, b):
    check_op(matmul, reference.matmul, {"a": randn(*a), "b": randn(*b)})


@pytest.mark.parametrize("a, b, copies", [((40, 3000), (3000, 24), 0), ((2, 70, 4097), (2, 4097, 30), 2)], ids=str)
def test_a_long_sum_into_a_small_result_is_made_in_parts(main_target, monkeypatch, a, b, copies):
    if main_target.overlaps_products:
        monkeypatch.setattr(launches, "schedule_for", lambda *_: tiles.Schedule(tiles.Tiles(64, 64, 128, 4, 6), 5))
    check_op(matmul, reference.matmul, {"a": randn(*a), "b": randn(*b)})
    ran = kernels_run(matmul(tensor(randn(*a), BF16), tensor(randn(*b), BF16)))
    repacks = ["tk_repack"] * copies if main_target.is_gpu else []
    assert ran == repacks + ["tk_product", "tk_product_sum"][:1 + main_target.overlaps_products]


@pytest.mark.parametrize("tile", tiles._FOR_WARPGROUPS, ids=lambda tile: "-".join(map(str, tile)))
def test_each_of_hoppers_tiles(main_target, monkeypatch, tile):
    if not main_target.overlaps_products:
        pytest.skip("it has tiles of its own")
    for module in launches, options:
        monkeypatch.setattr(module, "schedule_for", lambda *_: tiles.Schedule(tile, 1))
    a, b, bias = (tensor(randn(*shape), BF16) for shape in ((tile.rows + 9, 264), (264, tile.cols + 40), (tile.cols + 40,)))
    assert error(matmul(a, b), array(a) @ array(b)) < 1e-2
    if tile.cluster > 1:
        assert error(matmul(a, b, bias=bias), array(a) @ array(b) + array(bias)) < 1e-2


@pytest.mark.parametrize("runtime", [(), (0, 1)], ids=["fixed sizes", "run-time sizes"])
@pytest.mark.parametrize("down, heights", [(1, [1]), (7, [7]), (13, [13]), (16, [8, 8]), (17, [9, 8]), (31, [11, 11, 9])], ids=str)
def test_jobs_go_down_bands_whatever_the_rows(main_target, runtime, down, heights):
    @tk.kernel(runtime=runtime)
    def number(ker, out):
        bands = order.Bands(ker, tiles.Tiles(16, 16, 16, 1, 1), *out.shape)
        for job in ker.work(down * 3):
            out[bands._job_at(job)] = ker.zeros(16, 16) + job

    (found,) = number(tk.Output((16 * down - 3, 40), F32))
    bands = np.split(np.arange(3 * down), 3 * np.cumsum(heights[:-1], dtype=int))
    assert np.array_equal(array(found)[::16, ::16], np.concatenate([band.reshape(3, -1).T for band in bands]))


def test_a_large_product_takes_no_tile_that_waits_for_l2():
    tile, _ = tiles.schedule_for(named("sm_90"), tiles.Problem(1, 1554, 896, 4864), "rows", True)
    assert tile.rows * tile.cols > 64 * 64


def test_a_small_weights_gradient_is_split_only_over_many_tokens():
    parts = [tiles.schedule_for(named("sm_90"), tiles.Problem(1, 768, 768, tokens), "depth", True).parts for tokens in (256, 16384)]
    assert parts[0] == 1 < parts[1]


@pytest.mark.parametrize("name", ["sm_80", "sm_90", "gfx942", "gfx950", "gfx1100"])
def test_a_small_result_takes_a_small_tile_and_a_large_one_a_large(name):
    small, large = (tiles.best_schedule(named(name), tiles.Problem(1, size, size, 1024), [1]).tile for size in (256, 8192))
    assert small.rows * small.cols <= 64 * 64 and large.rows * large.cols >= 128 * 128


def test_a_row_major_weight_avoids_tiles_that_need_narrow_boxes():
    problem = tiles.Problem(1, 640, 4096, 12288)
    by_layout = [tiles.best_schedule(named("sm_90"), problem._replace(is_row_major=flag), [1]).tile for flag in (False, True)]
    assert [tile.cols for tile in by_layout] == [160, 192]


@pytest.mark.parametrize("rows", [128, 137, 200, 263])
@pytest.mark.parametrize("how", ["plain", "with a bias", "in a cluster", "accelerated, in place"])
def test_a_ragged_last_tile_loads_no_whole_fragment_past_the_end(monkeypatch, rows, how):
    schedule = tiles.Schedule(tiles._FOR_WARPGROUPS[1] if how == "in a cluster" else tiles.Tiles(128, 128, 64, 8, 6), 1)
    for module, name in (launches, "schedule_for"), (options, "schedule_for"), (products, "best_schedule"):
        monkeypatch.setattr(module, name, lambda *_: schedule)
    missing, box = [], simulated_hopper._box

    def watched(*arguments):
        source, inside, cells = box(*arguments)
        if inside.size == 128 * 64:  # a tile of a
            missing.append((~inside).sum() // 64)
        return source, inside, cells

    monkeypatch.setattr(simulated_hopper, "_box", watched)
    with running_on("sim:sm_90"):
        a, b, c = (tensor(randn(*shape), BF16) for shape in ((rows, 64), (64, 128), (rows, 128)))
        want = array(a) @ array(b)
        if how == "accelerated, in place":
            want += array(c)
            with tk.accelerate():
                found = c.assign(c + a @ b).realize()
        elif how == "with a bias":
            want += array(c)[0]
            found = matmul(a, b, bias=c[0])
        else:
            found = matmul(a, b)
        assert error(found, want) < 1e-2 and max(missing) == -rows % 16


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradients_of_one_token(main_target, is_transposed):
    x, w, grad = randn(1, 300), randn(300, 40), randn(1, 40)
    a, b = tensor(x), tensor(w.T).T if is_transposed else tensor(w)
    da, db = matmul(a, b).gradient(a, b, gradient=tensor(grad))
    assert error(da, grad @ w.T) < 1e-2 and error(db, x.T @ grad) < 1e-2


def test_tiny_float32_gradients_survive_a_float16_weight(main_target):
    a, b, grad = tensor(randn(20, 30)), tensor(randn(30, 10), F16), randn(20, 10)
    assert error(array(matmul(a, b).gradient(a, gradient=tensor(grad * 2**-30))[0]) * 2**30, grad @ array(b).T) < 1e-2


def test_a_linear_layer_costs_three_products_and_no_copy(main_target):
    x, weight, grad = (tensor(randn(*shape), BF16) for shape in ((2, 24, 32), (40, 32), (2, 24, 40)))
    y = matmul(x, weight.T)
    dx, dweight = y.gradient(x, weight, gradient=grad)
    assert kernels_run(y, dx, dweight) == ["tk_product"] * 3 and tk.Output.like(dweight).order == (0, 1)
    assert error(dweight, np.einsum("btn,btk->nk", array(grad), array(x))) < 1e-2 and error(dx, array(grad) @ array(weight)) < 1e-2


def test_a_second_derivative(main_target):
    a, b = tensor(randn(20, 30)), tensor(randn(10, 30))
    (da,) = matmul(a, b.T).square().sum().gradient(a)  # 2 a b^T b
    gram = array(b).T @ array(b)
    assert error(da.square().sum().gradient(a)[0], 8 * array(a) @ gram @ gram) < 2e-2


@pytest.mark.parametrize("a, b", [((0, 4), (4, 3)), ((3, 0), (0, 5))], ids=str)
def test_empty(main_target, a, b):
    left, right = tensor(np.ones(a)), tensor(np.ones(b))
    assert np.array_equal(array(matmul(left, right)), np.zeros((a[0], b[1])))
    assert np.array_equal(array(matmul(left, right).sum().gradient(right)[0]), np.zeros(b))


def test_a_batch_of_65536(native):
    a, b = randn(65536, 1, 2), randn(65536, 2, 1)
    assert error(matmul(tensor(a), tensor(b)), a @ b) < 1e-2


@pytest.mark.parametrize("a, b, words", [((3, 4), (5, 6), r"got a \(3, 4\) and b \(5, 6\)"), ((4,), (4, 4), r"a must be \[..., M, K\]"),
                                         ((2, 3, 4), (3, 4, 5), "must broadcast")])
def test_wrong_calls(cpu, a, b, words):
    with pytest.raises(ValueError, match=words):
        matmul(Tensor.empty(a), Tensor.empty(b))
