"""Finds compilers that came as wheels. What the user has set or installed comes first."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tinygrad.helpers import cache_dir

from ..adapter import compilers, devices
from ..errors import TargetError


def install_hint(extra: str) -> str:
    return f"Install tinytk's `{extra}` extra (in its checkout: pip install '.[{extra}]')"


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def zig_as_clang() -> str | None:
    """tinygrad runs its compiler as a single word, so `zig clang` needs a script."""
    zig = next((path for folder in _package_folders("ziglang") if (path := shutil.which("zig", path=folder))), None)
    if zig is None:
        return None
    if sys.platform == "win32":
        name, text = "clang.bat", f'@"{zig}" clang %*\n'
    else:
        name, text = "clang", f'#!/bin/sh\nexec {shlex.quote(zig)} clang "$@"\n'
    script = Path(cache_dir, "tinytk", hashlib.sha256(zig.encode()).hexdigest()[:12], name)
    if not os.access(script, os.R_OK | os.X_OK) or script.read_text(errors="replace") != text:
        try:
            script.parent.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=script.parent), script.name)
        except OSError:
            script = draft = Path(tempfile.mkdtemp(), script.name)
        draft.write_text(text)
        draft.chmod(0o755)
        if draft != script:
            draft.replace(script)  # another process never sees half a script
            draft.parent.rmdir()
    return str(script)


def wheel_nvrtc() -> ctypes.CDLL | None:
    library = _nvrtc_path()
    return None if library is None else compilers.load_nvrtc(library)


def offer_wheels() -> None:
    """To tinygrad, for its own kernels. It gets one only where it would otherwise have no compiler."""
    if "CC" not in os.environ and shutil.which("clang") is None and (clang := zig_as_clang()):
        if sys.platform == "win32":  # which does not search the path for scripts
            os.environ["CC"] = clang
        else:  # not CC, since other tools would then try to link with it
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(clang)])
    if (library := _nvrtc_path()) is not None:
        header = next(_in_nvidia_wheels("*/include/cuda_fp16.h"), None)
        compilers.offer_nvrtc(library, header.parents[1] if header else None)


def explain_failures() -> None:
    """Of tinygrad itself, where the cause is a missing compiler or a cache that cannot be used."""
    devices.when_none_is_usable(_why_no_device)
    compilers.note_cure_in_cache_errors()


def _why_no_device() -> TargetError | None:
    if _clang() is None:
        return TargetError(f"no usable devices: {_no_clang()}. An NVIDIA GPU needs the `cuda` extra")
    problem = compilers.cache_problem()
    return None if problem is None else TargetError(f"no usable devices: {problem}")


def require_clang() -> str:
    if (found := _clang()) is None:
        raise TargetError(_no_clang())
    return found


def _in_nvidia_wheels(pattern: str) -> Iterator[Path]:
    return (path for root in _package_folders("nvidia") for path in root.glob(pattern))


def _nvrtc_path() -> Path | None:
    return max(_in_nvidia_wheels("*/lib/libnvrtc.so.*"), key=lambda path: path.name, default=None)


def _clang() -> str | None:
    found = shutil.which(os.environ.get("CC", "clang"))
    return None if found is None or "gcc" in Path(found).resolve().name else found


def _no_clang() -> str:
    if "CC" in os.environ:
        problem = f"the CPU needs clang, and CC is {os.environ['CC']!r}"
        return f"{problem}. Unset it. {install_hint('cpu')} if there is no clang"
    return f"the CPU needs clang, which was not found. {install_hint('cpu')}, or install clang"
