"""Choosing a target for a device, and checks of the simulator against things that it did not make."""
import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tinytk as tk
from tinytk.adapter import devices
from tinytk.kernels import flash_attention
from tinytk.sim import amd, nvidia
from tinytk.sim.numbers import narrow
from tinytk.sim.strand import Strand
from tinytk.targets import choose
from tinytk.targets.amd import compiler as amd_compiler
from tinytk.targets.nvidia import nvrtc

from .support import BF16, F16, randn, rounded, running_on, tensor

# isort: split
from tinygrad import Context, Tensor, dtypes
from tinygrad.runtime import ops_python
from tinygrad.runtime.support import compiler_amd


def opened(arch, renderer="CUDARenderer"):
    return SimpleNamespace(arch=arch, renderer=type(renderer, (), {})(), num_gpcs=7, num_tpc_per_gpc=6, num_sm_per_tpc=2, cu_cnt=38,
                           xccs=8, cu_device=0)


@pytest.mark.parametrize("kind, arch, forced, name, compiled_for, kilobytes", [
    ("CUDA", "sm_90", None, "sm_90", "sm_90a", 227), ("CUDA", "sm_90", "sm_80", "sm_80", "sm_90", 163),
    ("CUDA", "sm_86", "sm_80", "sm_80", "sm_86", 99),
    ("CUDA", "sm_120", None, "sm_120", "sm_120", 99), ("NV", "sm_89", None, "sm_89-nv", "sm_89", 48),
    ("NV", "sm_120", None, "sm_120-nv", "sm_120a", 99),
    ("AMD", "gfx1101", None, "gfx1101", "gfx1101", 64), ("HIP", "gfx942:sramecc+:xnack-", None, "gfx942", "gfx942", 64),
])
def test_the_target_follows_the_device(monkeypatch, kind, arch, forced, name, compiled_for, kilobytes):
    monkeypatch.setattr(devices, "_cuda_multiprocessors", lambda _: 100)
    target = choose.for_gpu(kind, opened(arch), forced)
    assert (target.name, target.arch, target.shared_bytes) == (name, compiled_for, kilobytes * 1024)


@pytest.mark.parametrize("kind, device, forced, words", [
    ("CUDA", opened("sm_75"), None, "no target for sm_75.*sm_80.*gfx1201"), ("CUDA", opened("sm_86"), "sm_90", "cannot run the target sm_90"),
    ("AMD", opened("gfx1100"), "gfx942", "cannot run"), ("CUDA", opened("sm_90"), "sim:sm_90", "cannot run"),
    ("NV", opened("sm_89", "NAKRenderer"), None, "DEV=NV:CUDA"),
])
def test_what_a_gpu_cannot_run(kind, device, forced, words):
    with pytest.raises(tk.TargetError, match=words):
        choose.for_gpu(kind, device, forced)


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


@pytest.mark.parametrize("run", ["sim:gfx942", "sim:sm_80"])
def test_attention_reads_its_operands_without_bank_conflicts(monkeypatch, run):
    """32 banks of 4 bytes serve as many consecutive lanes at once as can fill them, and at most 32."""
    load, worst = Strand.load, []

    def counted(strand, pointer, width):
        if pointer.memory.tag == "shared":
            for lanes in strand.spread(pointer.offset)[0].reshape(-1, min(128 // width, 32)):
                worst.append(np.bincount(np.unique((lanes[:, None] + np.arange(width)) // 4) % 32).max())
        return load(strand, pointer, width)

    monkeypatch.setattr(Strand, "load", counted)
    with running_on(run):
        q = tensor(randn(1, 1, 64, 128), BF16)
        flash_attention(q, q, q).realize()
    assert max(worst) == 1


def python(*arguments, **environment):
    clean = {name: value for name, value in os.environ.items() if name not in ("CC", "DEV", "TINYTK_TARGET")}
    return subprocess.run([sys.executable, *arguments], env=clean | environment, capture_output=True, text=True)


def test_the_self_check():
    done = python("-m", "tinytk", DEV="CPU", TINYTK_TARGET="sim:gfx1100")
    assert done.returncode == 0 and "target    sim:gfx1100" in done.stdout and done.stdout.count("\nok ") == 8, done.stdout + done.stderr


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
