"""Choosing a target for a device, and checks of the simulator against things that it did not make."""
import ctypes
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tinytk as tk
from tinytk.adapter import devices
from tinytk.kernels import flash_attention
from tinytk.sim import amd, nvidia
from tinytk.sim.numbers import narrow
from tinytk.speed import report
from tinytk.targets import choose
from tinytk.targets.amd import compiler as amd_compiler
from tinytk.targets.nvidia import nvrtc

from .support import F16, randn, rounded

# isort: split
from tinygrad import Context, Tensor, dtypes
from tinygrad.runtime import ops_python
from tinygrad.runtime.support import compiler_amd


def opened(arch, renderer="CUDARenderer", is_aql=False):
    return SimpleNamespace(arch=arch, renderer=type(renderer, (), {})(), num_gpcs=7, num_tpc_per_gpc=6, num_sm_per_tpc=2, cu_cnt=38,
                           xccs=8, cu_device=0, is_aql=is_aql)


@pytest.mark.parametrize("kind, arch, forced, name, compiled_for, kilobytes", [
    ("CUDA", "sm_90", None, "sm_90", "sm_90a", 227), ("CUDA", "sm_90", "sm_80", "sm_80", "sm_90", 163),
    ("CUDA", "sm_86", "sm_80", "sm_80", "sm_86", 99),
    ("CUDA", "sm_120", None, "sm_120", "sm_120", 99), ("NV", "sm_89", None, "sm_89-nv", "sm_89", 48),
    ("NV", "sm_120", None, "sm_120-nv", "sm_120a", 98), ("NV", "sm_86", "sm_86-nv-large", "sm_86-nv-large", "sm_86", 99),
    ("NV", "sm_86", "sm_89-nv", "sm_89-nv", "sm_86", 48), ("CUDA", "sm_90", "sm_89-nv", "sm_89", "sm_90", 48),
    ("CUDA", "sm_121", "sm_120-tma", "sm_120-tma", "sm_121a", 99), ("CUDA", "sm_110", None, "sm_110", "sm_110", 227),
    ("CUDA", "sm_130", None, "sm_121", "sm_130", 99), ("NV", "sm_130", None, "sm_121-nv", "sm_130a", 98),
    ("AMD", "gfx1153", None, "gfx1153", "gfx1153", 64), ("AMD", "gfx950", None, "gfx950", "gfx950", 64),
    ("HIP", "gfx950", "gfx950-tr", "gfx950-tr", "gfx950", 160),
    ("AMD", "gfx1101", None, "gfx1101", "gfx1101", 64), ("HIP", "gfx942:sramecc+:xnack-", None, "gfx942", "gfx942", 64),
])
def test_the_target_follows_the_device(monkeypatch, kind, arch, forced, name, compiled_for, kilobytes):
    monkeypatch.setattr(devices, "_cuda_multiprocessors", lambda _: 100)
    target = choose.for_gpu(kind, opened(arch), forced)
    assert (target.name, target.arch, target.shared_bytes) == (name, compiled_for, kilobytes * 1024)


@pytest.mark.parametrize("kind, device, forced, words", [
    ("CUDA", opened("sm_75"), None, "no target for sm_75.*sm_80.*gfx1201"), ("CUDA", opened("sm_86"), "sm_90", "cannot run the target sm_90"),
    ("AMD", opened("gfx1100"), "gfx942", "cannot run"), ("CUDA", opened("sm_90"), "sim:sm_90", "cannot run"),
    ("CUDA", opened("sm_89"), "sm_120-tma", "cannot run"), ("NV", opened("sm_120"), "sm_120-tma", "cannot run"),
    ("AMD", opened("gfx942"), "gfx950-tr", "cannot run"), ("AMD", opened("gfx942"), "sm_80", "cannot run"),
    ("NV", opened("sm_89", "NAKRenderer"), None, "DEV=NV:CUDA"),
])
def test_what_a_gpu_cannot_run(kind, device, forced, words):
    with pytest.raises(tk.TargetError, match=words):
        choose.for_gpu(kind, device, forced)


def test_gfx950_has_all_its_lds_on_the_queue_that_can_ask_for_it():
    assert choose.for_gpu("AMD", opened("gfx950", is_aql=True), None).shared_bytes == 160 * 1024


@pytest.mark.parametrize("device, name, wanted", [("NV", "sm_89-nv", ["sm_89-nv-large"]), ("CUDA", "sm_121", ["sm_120-tma"]),
                                                  ("AMD", "gfx950", ["gfx950-tr"]), ("CUDA", "sm_89", []), ("NV", "sm_120-nv", [])])
def test_what_is_left_to_try_on_a_card(device, name, wanted):
    assert choose.untried(choose.named(name), device) == wanted


def test_devices_and_names_without_a_target(monkeypatch):
    x = Tensor.empty(1, 1, 4, 4, device="PYTHON")
    with pytest.raises(tk.TargetError, match="no target for the device PYTHON. The targets are cpu, sm_90"):
        flash_attention(x, x, x)
    for name, words in ("hopper", "no target named 'hopper'"), ("sm_90", "sim:sm_90 can"):
        monkeypatch.setenv("TINYTK_TARGET", name)
        with pytest.raises(tk.TargetError, match=words):
            tk.target_for("CPU")


def words(registers):
    """tinygrad's registers, one float each, as ours, two float16 each."""
    bits = narrow(np.array(registers, np.float32), F16)
    return list(bits[0::2] | bits[1::2] << 16)


def nvidia_product(a, b):
    right = np.concatenate([nvidia._eight_by_eight(word, F16) for word in b], axis=-1).swapaxes(-1, -2)
    return nvidia.to_accumulators(nvidia.left_operand(a, F16) @ right)


@pytest.mark.parametrize("arch, depth, ours", [
    ("sm_80", 16, nvidia_product), *((arch, 16, lambda a, b, name=name: amd.product(a + b, (F16, F16), *amd.LAYOUTS[name]))
                                     for arch, name in (("gfx1100", "wmma_rdna3"), ("gfx1201", "wmma_rdna4"), ("gfx950", "mfma")))])
def test_matrix_instructions_agree_with_tinygrads_models(monkeypatch, arch, depth, ours):
    """tinygrad's emulator runs a product of its own. Each matrix instruction's registers are then put through our model too."""
    seen, theirs = [], ops_python.generic_wmma_helper

    def recorded(sources, *layout):
        seen.append((sources, result := theirs(sources, *layout)))
        return result

    monkeypatch.setattr(ops_python, "generic_wmma_helper", recorded)
    with Context(DEV=f"PYTHON::{arch}"):
        device = f"PYTHON:{len(arch) + int(arch[-4:].strip('m_x'))}"  # one that no other test has opened with another arch
        a, b = (Tensor(rounded(randn(*shape), F16).astype(np.float16), device=device) for shape in ((16, depth), (depth, 16)))
        a.realize(b).matmul(b, dtype=dtypes.float32).realize()
    assert seen
    for (left, right, sums), result in seen:
        np.testing.assert_allclose(ours(words(left), words(right)) + np.array(sums), np.array(result), atol=1e-4)


def python(*arguments, **environment):
    clean = {name: value for name, value in os.environ.items() if name not in ("CC", "DEV", "TINYTK_TARGET")}
    return subprocess.run([sys.executable, *arguments], env=clean | environment, capture_output=True, text=True)


def test_the_self_check():
    done = python("-m", "tinytk", DEV="CPU", TINYTK_TARGET="sim:gfx1100")
    assert done.returncode == 0 and "target    sim:gfx1100" in done.stdout and done.stdout.count("\nok ") == 8, done.stdout + done.stderr


@pytest.mark.sweep
def test_the_speed_report_checks_and_times_an_untried_target():
    done = python("-m", "tinytk", "--speed", DEV="CPU", TINYTK_TARGET="sim:gfx950")
    assert done.returncode == 0 and done.stdout.count("\n| ") == 10 and "sim:gfx950-tr is correct" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("outcome, words", [
    ({"both": 0.5, "error": 1e-3}, "2.00 times as fast.*\nTo keep it, set TINYTK_TARGET=gfx950-tr"), ({"both": 1.0, "error": 0}, "Leave it off"),
    ({"both": 0.5, "error": float("nan")}, "WRONG on this card, in matmul"), (subprocess.TimeoutExpired("", 1), "hung"),
    (subprocess.CalledProcessError(1, ""), "failed")])
def test_the_verdict_on_an_untried_target(outcome, words):
    answer = outcome if isinstance(outcome, Exception) else [{"rows": [outcome | {"op": "matmul"}]}]
    with mock.patch.object(report, "_measured", side_effect=answer):
        assert re.search(words, report._verdict("gfx950-tr", [{"both": 1.0}], patience=1))


def test_the_demo_moves_to_the_cpu_from_a_gpu_without_a_target():
    script = ("import sys, runpy, tinygrad.device; tinygrad.device.ALL_DEVICES[:] = ['PYTHON']; sys.path.insert(0, 'examples'); "
              "sys.argv = 'train --steps 0 --generate 0'.split(); runpy.run_path('examples/train.py', run_name='__main__')")
    lines = python("-c", script).stdout.splitlines()
    assert lines[0] == "tinytk has no target for the device PYTHON, so this runs on the CPU." and "on CPU." in lines[1]


def test_with_no_compiler_the_error_says_what_to_install(tmp_path):
    script = "import tinytk, tinygrad.device; tinygrad.device.ALL_DEVICES[:] = ['CPU']; tinygrad.Tensor([1.0])"
    assert "pip install '.[cpu]'" in python("-c", f"import sys; sys.modules['ziglang'] = None; {script}", PATH=str(tmp_path), CCACHE="0").stderr
    assert "CC is 'gcc'. Unset it" in python("-c", script, CC="gcc", CCACHE="0").stderr


def test_clang_compiles_for_a_gpu_that_is_newer_than_comgr(monkeypatch):
    known = [ctypes.create_string_buffer(b"amdgcn-amd-amdhsa--" + arch) for arch in (b"gfx942", b"gfx1100")]

    def answer(pointer, value):
        pointer[0] = value
        return 0

    monkeypatch.setattr(compiler_amd, "comgr", SimpleNamespace(
        dll=SimpleNamespace(nm="comgr", _loaded_={"comgr"}), amd_comgr_get_isa_count=lambda count: answer(count, len(known)),
        amd_comgr_get_isa_name=lambda index, name: answer(name, known[index])))
    assert [amd_compiler.name(arch).split()[0] for arch in ("gfx942:xnack-", "gfx1100", "gfx1201")] == ["comgr", "comgr", "clang"]
    assert amd_compiler.compile_cached('extern "C" __attribute__((global)) void idle() {}', "gfx1201").startswith(b"\x7fELF")


NVRTC_OF_TINYGRAD = """
import os; {imports}
from tinygrad.runtime.autogen import nvrtc
from tinygrad.runtime.support import compiler_cuda
print(nvrtc.dll._name if 'nvrtc' in nvrtc.dll._loaded_ else None, compiler_cuda.CUDA_PATH, *map(os.getenv, ('NVRTC_PATH', 'LD_LIBRARY_PATH')))
"""


def test_tinygrad_keeps_the_systems_nvrtc(tmp_path):
    """The system's is played by a link to the wheel's."""
    (tmp_path / "libnvrtc.so").symlink_to(nvrtc.library()._name)
    for system in {"LD_LIBRARY_PATH": str(tmp_path)}, {}:
        before, after = (python("-c", NVRTC_OF_TINYGRAD.format(imports=imports), **system).stdout
                         for imports in ("", "import tinytk; tinytk.targets.nvidia.nvrtc.version()"))
        assert before == after and before.startswith(str(tmp_path)) == bool(system)


def test_tinygrad_gets_the_wheels_nvrtc_if_it_has_no_compiler():
    script = "import tinytk, tinygrad; (tinygrad.Tensor.empty(8).half() + 1).realize(); print(type(tinygrad.Device.default.renderer).__name__)"
    done = python("-c", script, DEV="NULL:CUDA:sm_90", CCACHE="0")
    assert done.stdout.split() == ["CUDARenderer"], done.stderr


def test_another_tinygrad_is_refused():
    script = "from importlib import metadata; metadata.version = lambda name: '0.15.0'; import tinytk"
    assert "0.15.0 is installed. Run: pip install 'tinygrad==0.14.*'" in python("-c", script).stderr
