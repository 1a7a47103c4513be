import math
import sys

import numpy as np
import pytest

import tinytk as tk
from tinytk.kernels import hgrn
from tinytk.kernels.hgrn import reference
from tinytk.kernels.hgrn.tiles import Tiles, hgrn_schedule
from tinytk.targets.choose import TARGETS

from .support import BF16, F16, F32, array, check_op, error, randn, tensor

# isort: split
from tinygrad import Tensor, TinyJit


def inputs(batch, length, width, states=None, shift=3.0):
    given = {"x": randn(batch, length, width), "g": -np.logaddexp(0, -randn(batch, length, width) - shift)}
    return given | ({"initial_state": randn(states, width)} if states else {})


def check(given, dtype=F32, **options):
    return check_op(hgrn, reference.hgrn, given, dtype, dtypes_of={"initial_state": F32}, limit=1e-5 if dtype == F32 else None, **options)


def test_the_reference_is_the_recurrence():
    given = inputs(2, 11, 3, states=2)
    o, final = reference.hgrn(np, **given, output_final_state=True)
    h = given["initial_state"]
    for t in range(11):
        h = np.exp(given["g"][:, t]) * h + given["x"][:, t]
        np.testing.assert_allclose(o[:, t], h)
    np.testing.assert_allclose(final, h)


@pytest.mark.parametrize("shape, dtype", [((2, 150, 128), BF16), ((1, 700, 20), F32), ((3, 1, 7), F16)], ids=str)
def test_with_states(target, shape, dtype):
    check(inputs(*shape, states=shape[0], shift=5), dtype, output_final_state=True)


def test_a_cluster_shares_each_chunk_on_every_target(target, monkeypatch):
    monkeypatch.setattr(sys.modules["tinytk.kernels.hgrn.op"], "hgrn_schedule", lambda *_, **__: (Tiles(32, 32, warps=4, stages=2, cluster=3), 1))
    check(inputs(2, 250, 40, states=2, shift=5), output_final_state=True)


def test_one_long_sequence_is_read_once_on_hopper(native):
    assert hgrn_schedule(TARGETS["sm_90"], 1, 32768, 1024) == (Tiles(192, 64, stages=3, cluster=6), 1)
    given = inputs(1, 4100, 1000, shift=5)
    assert error(hgrn(*map(tensor, given.values()))[0], reference.hgrn(np, **given)[0]) < 1e-5


@pytest.mark.parametrize("bounds", [[0, 1, 70, 70, 590], [0, 600], [0, 0]], ids=str)
def test_packed(target, bounds):
    given = inputs(1, 600, 16, states=len(bounds) - 1, shift=5)
    (o, _), grads = check(given, output_final_state=True, cu_seqlens=bounds)
    assert not any(array(x)[:, bounds[-1]:].any() for x in (o, grads["x"], grads["g"]))


def test_wrong_packing_stays_in_bounds_and_new_packing_replays(main_target, bounds_only):
    given = inputs(1, 300, 16)
    x, g = (tensor(value) for value in given.values())
    step = TinyJit(lambda bounds: hgrn(x, g, cu_seqlens=bounds)[0])
    for bounds in [0, 10, 300], [-5, 9999, 3], [2**31 - 1, -2**31, 7], [0, 299, 300]:
        o = array(step(tensor(bounds)))
    assert error(o, reference.hgrn(np, **given, cu_seqlens=bounds)[0]) < 1e-5


def test_a_loss_on_the_final_state_alone(main_target):
    x, g, h = tensor(np.zeros((1, 2, 1))), tensor(np.full((1, 2, 1), math.log(0.5))), tensor(np.ones((1, 1)))
    dx, dg, dh = (array(grad).ravel() for grad in hgrn(x, g, h, True)[1].sum().gradient(x, g, h))
    np.testing.assert_allclose([*dx, *dh, *dg], [0.5, 1, 0.25, 0.25, 0.25], rtol=1e-6)


def test_the_state_keeps_what_bfloat16_would_lose(native):
    x, g, state = tensor(np.ones((1, 1, 1)), BF16), tensor(np.zeros((1, 1, 1)), BF16), tensor([[256.0]], BF16)
    for _ in range(64):
        state = hgrn(x, g, state, True)[1].realize()
    assert state.item() == 320


def test_gates_that_erase_history(main_target):
    given = inputs(1, 300, 8, states=1) | {"g": np.zeros((1, 300, 8))}
    given["g"][:, 9], given["g"][:, 200] = -100, -np.inf
    (o, _), _ = check(given, output_final_state=True)
    np.testing.assert_allclose(array(o)[:, [9, 200]], given["x"][:, [9, 200]], rtol=1e-6)


def test_nan_after_the_tensors_never_reaches_a_result(main_target):
    given = inputs(1, 65, 60)
    x, g = (tensor(np.pad(value, ((0, 0), (0, 63), (0, 4)), constant_values=np.nan))[:, :65, :60] for value in given.values())
    o, final = hgrn(x, g, output_final_state=True)
    assert error(o, reference.hgrn(np, **given)[0]) < 1e-5
    assert all(np.isfinite(array(y)).all() for y in (final, *final.sum().gradient(x, g)))


def test_no_steps_pass_the_state_through(main_target):
    x, h = tensor(np.zeros((2, 0, 5))), tensor(randn(2, 5))
    o, final = hgrn(x, x, h, True)
    assert o.shape == (2, 0, 5) and array((final * 3).sum().gradient(h)[0]).tolist() == [[3] * 5] * 2
    assert np.array_equal(array(final), array(h))


def test_a_batch_of_65536(native):
    check(inputs(65536, 2, 2))


def test_one_long_sequence_is_split_and_repeats_to_the_bit(native):
    hopper = tk.targets.choose.named("sm_90")
    tile, parts = hgrn_schedule(hopper, 1, 32768, 32)
    assert parts * 32 // tile.cols > 0.9 * hopper.multiprocessors
    x, g = (tensor(value) for value in inputs(1, 32768, 32, shift=8).values())
    runs = [b"".join(array(y).tobytes() for y in (*o.gradient(x, g, gradient=x), o)) for o in (hgrn(x, g)[0] for _ in range(3))]
    assert len(set(runs)) == 1


@pytest.mark.parametrize("change, problem, words", [
    ({"x": (4, 8), "g": (4, 8)}, ValueError, r"x must be \[batch, time, width\]"), ({"g": (1, 4, 9)}, ValueError, "g must have the shape of x"),
    ({"initial_state": (2, 8)}, ValueError, r"initial_state .* \(1, 8\), got \(2, 8\)"), ({"cu_seqlens": [0, 3, 2]}, ValueError, "never fall"),
    ({"cu_seqlens": [0, 5]}, ValueError, "at or before the length 4"), ({"cu_seqlens": (2,)}, TypeError, "must hold integers"),
    ({"x": (2, 4, 8), "g": (2, 4, 8), "cu_seqlens": [0, 4]}, ValueError, "batch size must be 1"),
])
def test_wrong_calls(cpu, change, problem, words):
    arguments = {"x": (1, 4, 8), "g": (1, 4, 8)} | change
    with pytest.raises(problem, match=words):
        hgrn(**{name: Tensor.empty(x) if isinstance(x, tuple) else x for name, x in arguments.items()})
