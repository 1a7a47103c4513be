"""The wheel, the tutorial, the gallery and the code in the docs."""
import pathlib
import re
import runpy
import shutil
import subprocess
import zipfile

import pytest

from tinytk.targets import toolchain

from .support import ROOT, run_python

# isort: split
from tinygrad import Tensor


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    built = run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"tinytk", "tinytk-0.1.0.dist-info"}
        wheel.extractall(site)
    script = "from tinytk import kernels; from tinygrad import Tensor; print(kernels.__file__, kernels.swiglu(Tensor([40.0, 2.0])).item())"
    assert run_python("-c", script, cwd=tmp_path, path=site).stdout.split() == [str(site / "tinytk/kernels/__init__.py"), "80.0"]


@pytest.mark.parametrize("step", sorted((ROOT / "examples/tutorial").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.sweep
def test_the_tutorial(step, tmp_path, monkeypatch):
    """Each file checks its own result. Those that leave the target open run in the simulator too."""
    source = step.read_text()
    assert "assert " in source and not re.search(r"\._[a-z]|from tinytk\.(?!kernels import)", source)
    assert step.name in (ROOT / "docs/tutorial.md").read_text()
    monkeypatch.setenv("TINYTK_TUNING", str(tmp_path))
    assert (done := run_python(step)).returncode == 0, done.stderr
    if "use_target" not in source:
        monkeypatch.setenv("DEV", "CPU")
        monkeypatch.setenv("TINYTK_TARGET", "sim:sm_90")
        assert (done := run_python(step)).returncode == 0, done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/accelerate.md", "docs/language.md"])
def test_the_code_in_the_docs_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    done = run_python(tmp_path / "page.py")
    assert blocks and done.returncode == 0, done.stderr


@pytest.mark.parametrize("kernel", sorted((ROOT / "examples/gallery").glob("*.py")), ids=lambda path: path.stem)
def test_the_gallery(target, kernel):
    """Each file checks its own result."""
    source = kernel.read_text()
    assert "assert " in source and not re.search(r"\._[a-z]|from tinytk\.", source)
    assert kernel.name in (ROOT / "docs/tutorial.md").read_text()
    Tensor.manual_seed(0)
    runpy.run_path(str(kernel))


PLAIN = "-c", "import tinytk, tinygrad; tinygrad.Tensor([1.0]).exp().item()"
OURS = "-c", "import tinytk.kernels, tinygrad; tinytk.kernels.swiglu(tinygrad.Tensor.empty(2)).realize()"


@pytest.mark.parametrize("name, cure", [("cache.db", "Delete it"), ("cache.db/within", "writable")])
@pytest.mark.parametrize("program, device", [(("-m", "tinytk"), ""), (PLAIN, ""), (PLAIN, "CPU"), (OURS, "CPU")], ids=["check", "any", "named", "op"])
def test_a_cache_that_cannot_be_used_is_named_with_its_cure(tmp_path, monkeypatch, name, cure, program, device):
    """A GPU, or a device that is named, opens without compiling anything, and so fails later."""
    (tmp_path / "cache.db").write_bytes(b"not a database" * 99)
    monkeypatch.setenv("CACHEDB", str(tmp_path / name))
    monkeypatch.setenv("DEV", device)
    done = run_python(*program)
    assert done.returncode == 1 and str(tmp_path / name) in done.stderr.splitlines()[-1] and cure in done.stderr


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\xff"), lambda path: path.chmod(0o644)])
def test_a_damaged_clang_script_is_written_again(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(toolchain, "cache_dir", tmp_path)
    damage(pathlib.Path(toolchain.zig_as_clang()))
    assert "clang version" in subprocess.check_output([toolchain.zig_as_clang(), "--version"], text=True)
