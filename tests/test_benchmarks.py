"""The benchmark's cases, and its report on made-up runs."""
import copy
import gc
import json
import pickle
from unittest import mock

import numpy as np
import pytest
from tinygrad import Tensor

from benchmarks import cases, method, ours, report, results
from benchmarks.cases import FIRST_CALLS, Input, chosen

from .support import array, error


def row(who, forward, both):
    return {"case": "swiglu 8192,2816", "who": who, "forward": {"ms": forward}, "both": {"ms": both}, "error": 2e-3, "peak_bytes": 5e6}


LOSSES = np.linspace(5, 2, 30).tolist()
RUN = {"machine": {"gpu": "a GPU", "copy_bytes_per_s": 3 * 2 * 8192 * 2816 * 1e3, "flops_per_s": 1e15}, "failures": [], "source": "abc",
       "rows": [row("tinytk", 2, 8), row("Liger", 1, 16), row("tinygrad", 10, 12)], "first_calls": {"swiglu": [2.0, 0.5]},
       "curves": [{"mixer": "hgrn", "who": who, "rate": 1e-3, "losses": list(LOSSES)} for who in ("tinytk", "tinygrad")],
       "training": {who: {"ms": ms, "peak_bytes": 1e9, "losses": list(LOSSES)} for who, ms in (("tinytk", 40), ("torch.compile", 30))}}


def test_each_pass_is_compared_with_its_own_fastest_peer_and_the_floor():
    lines = {line.split(" | ")[0]: line for line in reversed(report.table(RUN).splitlines())}
    assert "| 2.000 / 8.000 | 1.000 / 12.000 | Liger / tinygrad | 0.50 / 1.50 | 1.000 / 2.667 | 50% / 33% |" in lines["| swiglu 8192,2816"]
    assert "| 40.0 | 30.0 | torch.compile | **0.75** |" in lines["| training step"] and "2.0 s; cached, 0.50 s" in lines["| first call, swiglu"]


def test_a_case_that_is_compared_with_our_own_ignores_that_ones_peers():
    hooked, plain = (f"{group} 4,16,16,4096,128 causal" for group in ("mask_mod", "attention"))
    rows = [row("tinytk", 4, 8) | {"case": hooked}, row("tinytk", 3, 6) | {"case": plain}, row("cuDNN", 1, 2) | {"case": plain}]
    assert [case.name for case in chosen([hooked])] == [plain, hooked]
    assert report.comparisons(RUN | {"rows": rows})[1].ratio("forward") == 0.75


def test_a_wrong_result_or_a_straying_loss_fails_the_run():
    assert report.wrong_results(RUN) == []
    run = copy.deepcopy(RUN)
    run["rows"][0]["error"], run["curves"][0]["losses"][15], run["training"]["torch.compile"]["losses"][3] = float("nan"), 5.0, float("nan")
    assert [line.split(":")[0] for line in report.wrong_results(run)] == ["tinytk on swiglu 8192,2816", "loss curve, hgrn", "training step, torch.compile"]


def test_an_ops_worst_shape_may_be_one_of_a_model():
    ragged = [row(who, ms, ms) | {"case": "models swiglu 1554,4864"} for who, ms in (("tinytk", 4), ("Liger", 3))]
    assert "| **swiglu, worst of 2 shapes** |  |  |  | **0.50 / 0.75** |" in report.table(RUN | {"rows": RUN["rows"] + ragged})


def test_runs_combine_and_no_ratio_or_floor_mixes_two_cards():
    hooked, plain = (f"{group} 4,16,16,4096,128 causal" for group in ("mask_mod", "attention"))
    first = RUN | {"rows": [*RUN["rows"], row("tinytk", 4, 8) | {"case": hooked}, row("tinytk", 3, 6) | {"case": plain}]}
    second = RUN | {"rows": [row("tinytk", 5, 9) | {"case": plain}], "training": {}, "curves": [], "first_calls": {"hgrn": [1.0, 0.1]},
                    "machine": RUN["machine"] | {"copy_bytes_per_s": 1e6}}
    again, by_hook, _ = report.comparisons(first, second)
    assert again.ours["forward"]["ms"] == 5 and by_hook.ratio("forward") == 0.75
    kept = [line for line in report.table(first).splitlines() if not line.startswith(f"| {plain}")]
    combined = report.table(first, second)
    assert set(kept) <= set(combined.splitlines()) and "first call, hgrn" in combined


@pytest.mark.parametrize("other, message", [
    (RUN | {"source": "xyz"}, "with source xyz"), (RUN | {"machine": {"gpu": "another"}}, "another with source"), ([], "not a results.json")])
def test_runs_of_other_code_or_another_gpu_do_not_combine(tmp_path, monkeypatch, other, message):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, run in zip(files, (RUN, other), strict=True):
        file.write_text(json.dumps(run))
    monkeypatch.setattr("sys.argv", ["results", *map(str, files), "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match=message):
        results.main()
    assert not (tmp_path / "out").exists()


def test_a_case_that_fails_costs_no_other(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(method, "FAILURES", failures := [])
    monkeypatch.setattr(ours, "FAILURES", failures)
    monkeypatch.setattr(ours, "run", mock.Mock(side_effect=[ValueError("no"), row("tinytk", 1, 2)]))
    ours.main(tmp_path / "ours", "delta")
    saved = pickle.loads((tmp_path / "ours").read_bytes())
    assert saved["rows"] == [row("tinytk", 1, 2)] and saved["failures"] == ["tinytk failed on delta 8,4096,16,128: ValueError('no')"]


DECODE = cases.decode(2, 4, 2, 512, 16)


@pytest.mark.parametrize("case, plain", [
    (next(cases.paged(DECODE)), DECODE), (cases.dense_mask(1, 2, 40, 16), cases.attention(1, 2, 2, 40, 16, causal=True))], ids=["paged", "mask"])
def test_a_case_in_another_form_has_the_same_result(cpu, case, plain):
    got, want = (array(ours.steps(x, ours.tinytk.kernels.flash_attention)["forward"](*ours.uploaded(x))[0]) for x in (case, plain))
    assert error(got, want) < 1e-2


def test_peak_memory_ignores_what_an_earlier_case_left_to_be_freed(cpu):
    left = [Tensor.ones(4096).contiguous().realize()]
    left.append(left)  # only the collector frees a cycle
    del left
    with ours.peak_memory() as peaks:
        gc.collect()
        Tensor.ones(256).contiguous().realize()
    assert max(peaks) - peaks[0] == 1024


def test_small_cases_take_turns_on_copies():
    calls = []
    copies = [lambda i=i: calls.append(i) for i in range(method.copies_for(50 * 2**20))]
    method.measure(copies, lambda: None, lambda work: work() or 1.0)
    assert calls[:4] == [0, 1, 2, 0] and method.copies_for(2**30) == 1


@pytest.mark.parametrize("seconds, rounds", [(0.01, 7), (2.0, 3), (8.0, 1)])
def test_a_slow_case_gets_fewer_rounds(seconds, rounds):
    holds = []
    found = method.measure([lambda: None], lambda: holds.append(1), lambda work: work() or seconds)
    assert len(holds) == rounds and found["ms"] == pytest.approx(seconds * 100)


def test_each_first_call_names_a_case():
    assert all(chosen([name])[0].name == name for name in FIRST_CALLS.values())


def test_inputs_that_peers_order_differently_go_by_name():
    def peer(q, k, v, g, beta, head_first):
        return [q, k, v, beta, g, head_first], None

    assert chosen(["kda"])[0].call(peer, "q", "k", "v", "beta", "g") == ["q", "k", "v", "beta", "g", False]


def test_unit_rows_in_bfloat16_are_no_longer_than_one():
    bits = Input((50, 128), kind="unit rows").values("k")
    lengths = np.linalg.norm((bits.astype(np.int32) << 16).view(np.float32), axis=-1)
    assert bits.dtype == np.int16 and lengths.min() > 0.99 and lengths.max() <= 1


@pytest.mark.parametrize("packed, block_bytes", [(False, 512), (True, 144)])
def test_serving_counts_only_a_tokens_own_experts(cpu, packed, block_bytes):
    from benchmarks import serving

    config = serving._config(1, 256, 256, (2, 2, 128), 10, num_experts=4, num_experts_per_tok=1)
    sizes = serving.randomise(model := serving.Transformer(config), packed)
    blocks = 4 * 256 + 4 + 3 * 256 + 10  # of attention, the router, one expert and the classes
    assert serving.bytes_of_a_token(config, sizes) == blocks * block_bytes + 3 * 512
    assert abs((weights := model.output.weight.numpy()).mean()) < 0.2 * weights.std() < 0.01
