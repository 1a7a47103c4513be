"""The wheel, and the examples."""
import codecs
import json
import os
import re
import shutil
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))
import text  # noqa: E402


def run(*arguments, cwd=ROOT, path=ROOT):
    search = os.pathsep.join(filter(None, [str(path), *(p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(p) != ROOT)]))
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True)


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    built = run("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"tinytk", "tinytk-0.1.0.dist-info"}
        wheel.extractall(site)
    script = "from tinytk import kernels; from tinygrad import Tensor; print(kernels.__file__, kernels.swiglu(Tensor([40.0, 2.0])).item())"
    assert run("-c", script, cwd=tmp_path, path=site).stdout.split() == [str(site / "tinytk/kernels/__init__.py"), "80.0"]


def test_training_tracks_tinygrads_own_attention(tmp_path):
    losses = []
    for flags in [], ["--baseline"]:
        done = run("examples/train.py", "--steps", 20, "--layers", 1, "--length", 32, "--losses", tmp_path / "losses.json", *flags)
        assert done.returncode == 0, done.stderr
        losses.append(json.loads((tmp_path / "losses.json").read_text()))
    assert losses[0][-1] < losses[0][0] - 1
    np.testing.assert_allclose(*losses, rtol=5e-3)


CLEAN = "Café au lait,\nnaïve – “quoted”\n"


@pytest.mark.parametrize("raw", [
    codecs.BOM_UTF8 + CLEAN.encode(), CLEAN.replace("\n", "\r\n").encode(), CLEAN.replace("\n", "\r").encode(), CLEAN.encode("utf-16"),
    codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), CLEAN.encode("cp1252"), unicodedata.normalize("NFD", CLEAN).encode()], ids=range(7))
def test_text_reads_the_same_however_it_was_saved(raw):
    assert text.decode(raw) == CLEAN


def test_bad_text_gets_a_clear_error(tmp_path):
    (tmp_path / "short.txt").write_text("hi")
    (tmp_path / "binary").write_bytes(b"\0\1" * 999)
    for name, words in ("short.txt", "must be longer than --length"), ("missing.txt", "cannot read"), ("binary", "not text"):
        done = run("examples/train.py", "--text", tmp_path / name)
        assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("page", ["README.md", "docs/language.md"])
def test_the_code_in_the_docs_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    done = run(tmp_path / "page.py")
    assert blocks and done.returncode == 0, done.stderr
