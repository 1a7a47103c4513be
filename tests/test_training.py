"""examples/train.py: each mixer against plain tinygrad, sampling, checkpoints, sharding and bad input."""
import argparse
import codecs
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from unittest import mock

import numpy as np
import pytest

from .support import ROOT, array, error, tensor

# isort: split
import checkpoint
import text
import train as script
from layers import Settings
from mixers import MIXERS
from model import LanguageModel
from sampling import Predictor
from tinygrad import nn
from trainer import Trainer

SMALL = ["--layers", "1", "--width", "32", "--heads", "1", "--length", "16", "--batch", "4"]
STORED = ROOT / "tests/stored/checkpoint-1.safetensors"


@pytest.fixture
def train(monkeypatch, tmp_path, capsys):
    """Runs the script, and returns its losses and what it printed."""
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["train.py", "--generate", "0", "--losses", str(tmp_path / "losses.json"), *map(str, flags)])
        script.main()
        return np.array(json.loads((tmp_path / "losses.json").read_text())), capsys.readouterr().out
    return run


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.sweep
def test_the_loss_falls_and_tracks_the_baseline(native, train, mixer):
    """At a low rate, since larger steps magnify a GPU's bfloat16 rounding."""
    (ours, printed), (theirs, _) = (train(*SMALL, "--mixer", mixer, "--steps", 45, "--rate", 1e-3, *flags) for flags in ([], ["--baseline"]))
    assert ours[-5:].mean() < ours[0] - 1
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)
    assert "tokens/s" in printed and "held-out loss" in printed


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_cache_or_state_gives_the_logits_of_the_whole_sequence(native, mixer):
    model, random = LanguageModel(Settings(mixer, layers=1, width=32, heads=1, length=16)), np.random.default_rng(0)
    for weight in nn.state.get_parameters(model.layers[0].mixer):  # so that the mixer is a large part of the logits
        weight.replace(tensor(array(weight) * 8))
    predict = Predictor(model)
    for tokens in random.integers(256, size=(2, 1, 16)):  # the second starts on what the first left behind
        stepwise = np.stack([predict(int(token), position) for position, token in enumerate(tokens[0])])
        assert error(stepwise, array(model(tensor(tokens)))[0]) < (2e-2 if native.is_gpu else 1e-4)


@pytest.mark.parametrize("flags", [[], ["--baseline"]], ids=str)
def test_the_sample_continues_the_text_past_the_models_length(cpu, train, tmp_path, flags):
    (tmp_path / "text").write_text("abcde" * 200)
    _, printed = train(*SMALL, "--text", tmp_path / "text", "--steps", 150, "--rate", 1e-2, "--prompt", "cd", "--generate", 40, *flags)
    assert printed.splitlines()[-1] == ("cdeab" * 9)[:42]


def test_an_interrupted_run_resumes_where_it_stopped(cpu, train, tmp_path, monkeypatch):
    whole, _ = train(*SMALL, "--steps", 12, "--seed", 3)
    flags, step, taken = ("--steps", 12, "--checkpoint", tmp_path / "saved"), Trainer.step, []

    def interrupted_step(trainer, tokens):
        taken.append(tokens)
        if len(taken) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return step(trainer, tokens)

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    with pytest.raises(SystemExit, match="Run the same command"):
        train(*SMALL, "--seed", 3, *flags)
    resumed, printed = train(*flags)
    assert "after step 5" in printed and len(taken) == 12
    np.testing.assert_array_equal(resumed, whole)


def test_a_run_resumes_on_its_own_text_or_says_why_not(cpu, train, tmp_path, monkeypatch, capsys):
    (book := tmp_path / "book.txt").write_text("a rose is a rose. " * 40)
    whole, _ = train(*SMALL, "--text", book, "--steps", 4)
    flags = "--checkpoint", (saved := tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    train(*SMALL, *flags, "--text", "book.txt", "--steps", 2)
    monkeypatch.chdir(ROOT)
    np.testing.assert_array_equal(train(*flags, "--steps", 4)[0], whole)

    moved, before = book.rename(tmp_path / "moved.txt"), saved.read_bytes()
    with pytest.raises(SystemExit):
        train(*flags, "--steps", 5)
    assert "book.txt, which is gone" in capsys.readouterr().err and saved.read_bytes() == before
    assert "Resuming" in train(*flags, "--steps", 0, "--generate", 2)[1]

    def warnings(path):
        script.read_text(argparse.Namespace(text=path, checkpoint=saved), checkpoint.read_progress(saved))
        return capsys.readouterr().err

    book.write_text("something else. " * 40)
    assert not warnings(moved) and "has changed" in warnings(None) and "another text" in warnings(book.rename(tmp_path / "other"))


def test_a_save_removes_what_a_killed_one_left(cpu, tmp_path):
    arguments = tmp_path / "saved", checkpoint.Progress(Settings(), {}, [1.0]), {}
    with pytest.MonkeyPatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(shutil, "copymode", mock.Mock(side_effect=KeyboardInterrupt))
        killed.setattr(shutil, "rmtree", mock.Mock())
        checkpoint.save(*arguments)
    assert [path.is_dir() for path in tmp_path.iterdir()] == [True]
    checkpoint.save(*arguments)
    assert list(tmp_path.iterdir()) == [tmp_path / "saved"]


def test_a_sigterm_to_the_whole_group_saves_and_exits(tmp_path):
    """As a scheduler sends it. The empty cache makes tinygrad start its compiler processes."""
    command = [sys.executable, ROOT / "examples/train.py", *map(str, SMALL), "--steps", "1000000", "--every", "5", "--checkpoint", tmp_path / "saved"]
    environment = os.environ | {"DEV": "CPU", "PARALLEL": "2", "CACHEDB": str(tmp_path / "cache.db")}
    with subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True) as run:
        try:
            assert any(line.startswith("step 5:") for line in run.stdout)
            os.killpg(run.pid, signal.SIGTERM)
            assert "Run the same command" in run.communicate(timeout=60)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def test_a_run_that_diverges_leaves_a_checkpoint_that_works(cpu, train, tmp_path):
    flags = "--checkpoint", (saved := tmp_path / "saved")
    train(*SMALL, *flags, "--steps", 3)
    assert not os.access(saved, os.X_OK)
    saved.chmod(0o600)
    with pytest.raises(SystemExit, match="lower --rate"):
        train(*flags, "--steps", 300, "--every", 1, "--rate", 1e4)
    assert all(np.isfinite(x.numpy()).all() for x in nn.state.safe_load(saved).values()) and saved.stat().st_mode & 0o777 == 0o600


def test_a_checkpoint_of_format_1_opens_whole(cpu, train, tmp_path, monkeypatch):
    """It holds the first 3 steps of this run. Their batches are spelled out, since the default text changes with Python's version."""
    batches = (b"fiers.  T", b"iers if o"), (b"ace is se", b"than the "), (b"hem in an", b"y when th")
    first, step = (np.array([list(row) for row in batch], np.int32) for batch in batches), Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer, tokens: step(trainer, next(first, tokens)))
    whole, _ = train("--layers", 1, "--width", 4, "--heads", 1, "--length", 8, "--batch", 2, "--seed", 1, "--rate", 0.02, "--steps", 8)
    resumed, printed = train("--checkpoint", shutil.copy(STORED, tmp_path), "--steps", 8)
    assert "after step 3" in printed
    np.testing.assert_allclose(resumed, whole, rtol=1e-4)


@pytest.mark.parametrize("mixer", ["attention", "hgrn"])
@pytest.mark.sweep
def test_two_devices_learn_what_one_does_and_share_its_checkpoints(cpu, train, tmp_path, mixer):
    flags = *SMALL, "--mixer", mixer
    whole, _ = train(*flags, "--steps", 9)
    for steps, devices in (3, 1), (6, 2), (9, 1):
        resumed, _ = train(*flags, "--steps", steps, "--devices", devices, "--checkpoint", tmp_path / "saved", "--generate", 2 * (devices - 1))
    np.testing.assert_allclose(resumed, whole, rtol=1e-4)


@pytest.mark.parametrize("flags, words", [
    ("--text short", "must be longer than --length"), ("--text missing", "cannot read"), ("--text binary", "not text"),
    ("--heads 3", "must divide --width"), ("--width 512 --heads 1", "at most 256"), ("--devices 3", "must divide --batch"),
    ("--rate 0", "positive"), ("--checkpoint nowhere/saved", "cannot write"), ("--checkpoint short", "not a checkpoint"),
    ("--checkpoint cut", "damaged"), ("--checkpoint later", "from a later tinytk"), ("--checkpoint saved --width 8", "with --width 4"),
    ("--checkpoint saved --losses saved", "different files"), ("--checkpoint typo --steps 0", "does not exist")])
def test_bad_input_gets_a_clear_error_and_harms_no_file(cpu, train, tmp_path, monkeypatch, capsys, flags, words):
    stored = STORED.read_bytes()
    later = stored.replace(b'\\"format\\": 1', b'\\"format\\": %d' % (checkpoint.FORMAT + 1))
    files = {"short": b"hi", "binary": b"\0\1" * 999, "saved": stored, "cut": stored[:-9], "later": later}
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        train(*flags.split())
    assert stopped.value.code == 2 and words in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


CLEAN = "Café au lait,\nnaïve – “quoted”\n"


@pytest.mark.parametrize("raw", [
    codecs.BOM_UTF8 + CLEAN.encode(), CLEAN.replace("\n", "\r\n").encode(), CLEAN.replace("\n", "\r").encode(), CLEAN.encode("utf-16"),
    codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), CLEAN.encode("cp1252"), unicodedata.normalize("NFD", CLEAN).encode()], ids=range(7))
def test_text_reads_the_same_however_it_was_saved(raw):
    assert text.decode(raw) == CLEAN


def test_a_cut_character_spoils_only_itself():
    assert text.decode("日本語 é".encode()[:-1]) == "日本語 \ufffd"


@pytest.mark.parametrize("line", ["12:00:01 \x1b[32mINFO\x1b[0m served\n", "N\bNA\bAM\bME\bE\n", "%PDF-1.4 starts a PDF\n", "GIF89a is a header\n"])
def test_ascii_that_looks_binary_is_read(line):
    assert text.decode(line.encode() * 300) == line * 300
