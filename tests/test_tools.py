"""What a kernel's author reaches for: resources, pictures, printing and tuning. And the caches behind a first call."""
import codecs
import json
import pickle
import shutil

import numpy as np
import pytest

import tinytk as tk
from tinytk.adapter import compilers
from tinytk.bridge import printed, tuning
from tinytk.kernels import swiglu
from tinytk.targets.nvidia import nvrtc

from .support import BF16, F32, ROOT, array, randn, running_on, tensor, traced

# isort: split
from tinygrad import Tensor


@tk.kernel
def halve(ker, out, x, *, rounds=1, shared_rows=16):
    """More rounds take longer and change nothing."""
    ker.launch(2)
    staged = ker.shared(shared_rows, 64)[:16]
    staged.store(ker.zeros(16, 64))
    ker.sync()
    tile = ker.load(x) + staged
    for _ in ker.range(rounds):
        tile.assign(tk.log2(tk.exp2(tile)))
    out.store(tile / 2)


def arguments():
    return tk.Output((16, 64), F32), tensor(randn(16, 64))


def test_resources(target):
    found = halve.resources(*arguments(), shared_rows=32)
    assert (found.threads, found.blocks) == (2 * target.lanes if target.is_gpu else 1, 1) and 8192 <= found.shared_bytes < 12000
    assert (8 < found.registers < 128 and found.spilled_bytes == 0) if target.is_gpu else found.registers is None


def test_a_picture_is_the_layout_in_nvidias_manual():
    pictures = []
    with running_on("sim:sm_80"):
        tk.kernel(lambda ker, out: pictures.append(ker.zeros(64, 16).picture())).source(tk.Output((1,), F32))
    title, *rows = pictures[0].splitlines()
    row, col = np.indices((64, 16))
    assert title == "64 x 16: 128 threads in warps of 32 hold 8 each"
    assert np.array_equal([list(map(int, line.split())) for line in rows], row // 16 * 32 + row % 8 * 4 + col % 8 // 2)


def test_a_picture_gives_each_thread_an_equal_share(target):
    def pictures(ker, out):
        for shape, wide in ((64, 64), False), ((48, 64), True), ((64, 1), False):
            owners = np.array([line.split() for line in ker.zeros(*shape, wide=wide).picture().splitlines()[1:]], int)
            assert owners.shape == shape and len(set(np.unique(owners, return_counts=True)[1])) == 1

    tk.kernel(pictures).source(tk.Output((1,), F32))


def test_only_the_simulator_prints(target, capsys):
    def talk(ker, out, x):
        ker.launch(8)
        for step in ker.range(2):
            ker.print(step * 7, "step")
        ker.print(x, "x")
        out.store(x)

    x = np.arange(512).reshape(32, 16)
    assert np.array_equal(array(tk.kernel(talk)(tk.Output(x.shape, F32), tensor(x))[0]), x)
    assert capsys.readouterr().out == (f"step (block 0): 0\nstep (block 0): 7\nx (block 0):\n{x}\n" if target.simulated else "")


CANDIDATES = [{"rounds": 20000}, {"shared_rows": 2**14}, {"rounds": 2}, {"rounds": 5000}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYTK_TUNING", str(tmp_path))
    return tmp_path


def forbid_measuring(monkeypatch):
    monkeypatch.setattr(tuning, "measure", lambda *_: pytest.fail("it measured again"))


def test_tuning_finds_the_fastest_and_remembers_it(native, folder, monkeypatch):
    assert halve.tune(CANDIDATES, *arguments()) == {"rounds": 2}
    (path,) = folder.iterdir()
    assert json.loads(path.read_text())["seconds"][1] is None
    path.write_text("{")
    assert halve.tune(CANDIDATES, *arguments()) == {"rounds": 2}
    halve.tune(CANDIDATES, tk.Output((16, 64), BF16), arguments()[1])
    assert len(list(folder.iterdir())) == 2
    forbid_measuring(monkeypatch)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert halve.tune(CANDIDATES, *arguments()) == {"rounds": 2}


def test_a_tuning_result_of_format_1_is_found(cpu, folder, monkeypatch):
    """Its name depends on the source of `halve`."""
    shutil.copytree(ROOT / "tests/stored/tuning-1", folder, dirs_exist_ok=True)
    forbid_measuring(monkeypatch)
    assert halve.tune(CANDIDATES, *arguments()) == {"rounds": 2}


def test_the_simulator_takes_the_first_that_fits_and_stores_nothing(simulated, folder):
    assert halve.tune(CANDIDATES[1:], *arguments()) == {"rounds": 2} and not list(folder.iterdir())


def test_a_keyword_that_is_a_function_is_known_by_its_name(cpu, folder):
    mapped = tk.kernel(lambda ker, out, x, *, function: out.store(function(ker.load(x))))
    for function in [lambda x: x * 2 for _ in range(2)]:
        mapped.tune([{}], *arguments(), function=function)
    assert len(list(folder.iterdir())) == 1


def test_tuning_that_cannot_work_says_why(cpu, folder, monkeypatch):
    with pytest.raises(TypeError, match="list of dicts"):
        halve.tune(*arguments())
    with pytest.raises(tk.KernelError, match="shared memory"):
        halve.tune(CANDIDATES[1:2], *arguments())
    (folder / "file").touch()
    monkeypatch.setenv("TINYTK_TUNING", str(folder / "file"))
    with pytest.warns(UserWarning, match="was not saved"):
        assert halve.tune(CANDIDATES, *arguments()) == {"rounds": 2}


def test_only_a_shipped_kernel_is_spared_tracing_again(monkeypatch):
    stored, made = {}, []
    monkeypatch.setattr(compilers, "diskcache_get", lambda _, key: stored.get(key))
    monkeypatch.setattr(compilers, "diskcache_put", lambda _, key, value: stored.setdefault(key, value))

    def times_made(target, call):
        (kernel,), before = traced(target, call), len(made)
        for _ in range(2):
            printed.remembered(kernel, lambda: made.append(kernel) or printed.Printed("name", "source", 1, 1, (), (), 0, 0, False))
        return len(made) - before

    assert times_made("sm_90", lambda: halve(tk.Output((16, 64), F32), Tensor.empty(16, 64))) == 2
    calls = ("sm_90", 64), ("sm_90", 64), ("sm_90", 66), ("sm_80", 64)
    assert [times_made(target, lambda: swiglu(Tensor.empty(4, width))) for target, width in calls] == [1, 0, 1, 1]
    monkeypatch.setattr(printed, "fingerprint", lambda: "another release")
    assert times_made("sm_90", lambda: swiglu(Tensor.empty(4, 64))) == 1


def test_a_background_compilation_pickles_as_its_cubin():
    source = f'extern "C" __global__ void store(long long* x) {{ *x = {np.random.default_rng().integers(2**62)}; }}'  # in no cache
    compilation = nvrtc.Compilation(source, "sm_80")
    assert pickle.loads(pickle.dumps(compilation)) == compilation.cubin() and compilation.cubin().startswith(b"\x7fELF")
