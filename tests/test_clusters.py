"""Blocks that run each job together."""
import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, Variable, dtypes

import tinytk as tk
from tinytk.targets.nvidia import hopper_emitter, ptx

from .support import BF16, F32, array, randn, rounded, running_on, tensor


@tk.kernel(runtime=(0, 1))
def running_sum(ker, out, x, *, blocks):
    """Each block takes a part of every chunk, and needs the sums of the parts before it."""
    ker.launch(4, cluster=blocks)
    cluster = ker.cluster
    for cols in ker.work(tk.blocks(x.shape[1], 32), persistent=False):
        carry = ker.zeros(16, 32, wide=2).sum(0)
        for chunk in ker.range(tk.blocks(x.shape[0], 16 * cluster.count)):
            rows = cluster.part(chunk)
            tile = ker.load(x[rows, cols], wide=2)
            sums = cluster.exchange([tile.sum(0)] * cluster.count)
            out[rows, cols] = tile.cumsum(0) + carry + sum(tk.where(cluster.index > j, each, 0) for j, each in enumerate(sums))
            carry += sum(sums)


@pytest.mark.parametrize("blocks", [1, 3, 8])
def test_a_carry_passes_from_block_to_block(target, blocks):
    x = randn(300, 70)
    (out,) = running_sum(tk.Output(x.shape, F32), tensor(x), blocks=blocks)
    assert np.abs(array(out) - x.cumsum(0)).max() < 1e-4


def test_a_call_without_jobs_launches_a_whole_cluster(main_target):
    @tk.kernel
    def copy(ker, out, x, count):
        ker.launch(cluster=2)
        for job in ker.work(count):
            rows = ker.cluster.part(tk.Span(job * 32, 32))
            out[rows] = x[rows]

    assert not array(copy(tk.Output((64, 64), F32, zeroed=True), tensor(randn(64, 64)), 0)[0]).any()


def test_a_replay_may_change_the_number_of_clusters(main_target):
    x = np.round(randn(40, 200))
    step = TinyJit(lambda x, n: running_sum(tk.Output((40, n), F32), running_sum(tk.Output((40, n), F32), x[:, :n], blocks=4)[0], blocks=2)[0].sum().realize())
    for n in 5, 200, 33, 100:
        assert step(tensor(x), Variable("n", 1, 200).bind(n)).item() == x[:, :n].cumsum(0).cumsum(0).sum()


@pytest.mark.parametrize("dtype", [BF16, dtypes.int32], ids=str)
def test_each_block_gets_its_own_share_of_tiles_in_any_layout(main_target, dtype):
    @tk.kernel
    def swap(ker, out, x):
        ker.launch(4, cluster=4)
        me, count = ker.cluster.index, ker.cluster.count
        shares = [(ker.load(x[me, j], wide=j % 2 == 1), ker.load(x[me, j, :1, :3])) for j in range(count)]
        for j, (tile, row) in enumerate(ker.cluster.exchange(shares)):
            out[me, j] = tile + row.sum(1)

    count = min(main_target.cluster_blocks, 4)
    x = np.random.default_rng(0).integers(-9, 9, (count, count, 64, 16))
    (out,) = swap(tk.Output(x.shape, dtype), tensor(x * 1.0, dtype) if dtype == BF16 else tensor(x))
    assert np.array_equal(array(out), (x + x[:, :, :1, :3].sum(3, keepdims=True)).swapaxes(0, 1))


def test_a_sum_over_the_jobs_may_pass_through_an_exchange(main_target):
    @tk.kernel
    def column_sums(ker, out, x):
        ker.launch(4, cluster=2)
        total = ker.zeros(16, 32)
        for rows in ker.work(tk.blocks(x.shape[0], 16 * ker.cluster.count)):
            total += x[ker.cluster.part(rows)]
        of_cluster = sum(ker.cluster.exchange([total.sum(0)] * ker.cluster.count))
        out.atomic_add(of_cluster / ker.cluster.count)

    x = randn(200, 32)
    assert np.abs(array(column_sums(tk.Output((1, 32), F32, zeroed=True), tensor(x))[0]) - x.sum(0)).max() < 1e-4


def in_pairs(ker, c, a, b, *, uneven=False):
    ker.launch(4, cluster=2)
    for both in ker.work(tk.blocks(c.shape[0], 64 * ker.cluster.count)):
        rows, total = ker.cluster.part(both), ker.zeros(64, 32)
        with ker.when(rows.start < c.shape[0] if uneven else True):
            for _, (left, right) in ker.pipeline(tk.blocks(a.shape[1], 32), a[rows].cast(BF16).T, b):
                ker.mma(left.T, right, into=total)
        c[rows] = total


paired = tk.kernel(in_pairs)


def paired_arguments():
    a, b = rounded(randn(300, 160), BF16), rounded(randn(160, 32), BF16)
    return (tk.Output((300, 32), F32), tensor(a, BF16), tensor(b, BF16)), a @ b


@pytest.mark.parametrize("uneven", [False, True])
def test_a_common_window_is_loaded_once_only_if_every_block_takes_it(main_target, uneven):
    arguments, wanted = paired_arguments()
    assert np.abs(array(paired(*arguments, uneven=uneven)[0]) - wanted).max() < 1e-3
    assert paired.source(*arguments, uneven=uneven).count("multicast::cluster") == (main_target.cluster_blocks > 1 and not uneven)


def under_a_branch(ker, out, x):
    with ker.when(ker.let(ker.cluster.index + 1) == 1):
        ker.cluster.exchange([ker.load(x)] * 2)


def after_an_exit(ker, out, x):
    count = ker.variable(0)
    for _ in ker.range(4):
        ker.cluster.exchange([ker.load(x)] * 2)
        ker.break_(count > 0)
        count += ker.cluster.index


def in_a_loop_that_a_tile_ends(ker, out, x):
    tile = ker.load(x[ker.cluster.part(tk.Span(0, 16))])
    for _ in ker.while_(lambda: tile.max(1).max(0).item() > 1):
        tile *= ker.cluster.exchange([tile] * 2)[0]


def in_one_warp(ker, out, x):
    tile = ker.load(x)
    with ker.when(ker.warp.index == 0):
        ker.cluster.exchange([tile] * 2)


def in_turn(ker, out, x):
    with ker.turn():
        ker.cluster.exchange([ker.load(x)] * 2)


def starting_a_sum_outside_the_jobs(ker, out, x):
    with ker.when(ker.cluster.index == 0):
        out.store(1.0)
    for _ in ker.work(1):
        out.atomic_add(x)


def with_jobs_of_its_own(ker, out, x):
    for _ in ker.work(ker.cluster.index + 1):
        ker.cluster.exchange([ker.load(x)] * 2)


@pytest.mark.parametrize(("body", "message"), [
    (under_a_branch, "every warp of a cluster must reach"), (after_an_exit, "every warp of a cluster must reach"),
    (in_a_loop_that_a_tile_ends, "every warp of a cluster must reach"), (with_jobs_of_its_own, "share their jobs"),
    (in_one_warp, "every warp of a cluster must reach"), (in_turn, "inside turn"), (starting_a_sum_outside_the_jobs, "nothing orders"),
    (lambda ker, out, x: ker.cluster.exchange([ker.load(x)]), "a share for each block"),
    (lambda ker, out, x: ker.cluster.exchange([x, x]), "sends register tiles"),
    (lambda ker, out, x: ker.cluster.exchange([ker.load(x), ker.load(x[:8])]), "same shapes"),
    (lambda ker, out, x: ker.cluster.exchange([ker.load(x) > 0] * 2), "32-bit numbers"),
])
def test_what_could_hang_or_cannot_be_sent_is_refused(body, message):
    @tk.kernel
    def wrong(ker, out, x):
        ker.launch(cluster=2)
        body(ker, out, x)

    with running_on("sim:sm_90"), pytest.raises(tk.KernelError, match=message):
        wrong(tk.Output((16, 16), F32), Tensor.empty(16, 16))


def test_a_cluster_of_five_is_refused_on_every_target(main_target):
    with pytest.raises(tk.KernelError, match="6 or 8"):
        running_sum(tk.Output((4, 4), F32), Tensor.empty(4, 4), blocks=5)


def test_the_simulator_finds_blocks_that_store_to_one_place():
    @tk.kernel
    def all_store(ker, out, x):
        ker.launch(cluster=2)
        out.store(x)

    with running_on("sim:sm_90"), pytest.raises(tk.SimulationError, match="two blocks"):
        array(all_store(tk.Output((16, 16), F32), tensor(randn(16, 16)))[0])


@pytest.mark.parametrize(("broken", "message"), [("start", "before it is initialised"), ("end", "which has ended"), ("release", "race|missing wait")])
def test_the_simulator_finds_a_missing_wait_between_blocks(monkeypatch, broken, message):
    barrier = ptx.cluster_barrier

    def arrive_here_only(code, mbarrier):
        code.reaches_other_blocks = True
        code.add(ptx.MBARRIER_ARRIVE_IF(mbarrier, hopper_emitter.uop(code.lane < 2)))

    if broken == "release":
        monkeypatch.setattr(hopper_emitter.HopperEmitter, "arrive_in_every_block", arrive_here_only)
    else:
        monkeypatch.setattr(ptx, "cluster_barrier", lambda threads: ptx.SYNC_WARP if (threads == 256) == (broken == "start") else barrier(threads))
    with running_on("sim:sm_90"), pytest.raises(tk.SimulationError, match=message):
        array(tk.kernel(lambda ker, c, a, b: in_pairs(ker, c, a, b))(*paired_arguments()[0])[0])
