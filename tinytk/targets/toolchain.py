"""Finds compilers that came as wheels, and points tinygrad at them. What the user has set or installed comes first."""
from __future__ import annotations

import contextlib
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

from tinygrad import Device
from tinygrad.helpers import cache_dir

from ..errors import TargetError

_SYSTEM_HEADERS = ("/usr/local/cuda/include", "/usr/include", "/opt/cuda/include")  # where tinygrad looks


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
    text, suffix = (f'@"{zig}" clang %*\n', ".bat") if sys.platform == "win32" else (f'#!/bin/sh\nexec {shlex.quote(zig)} clang "$@"\n', "")
    script = Path(cache_dir, "tinytk", hashlib.sha256(zig.encode()).hexdigest()[:12], f"clang{suffix}")
    if not script.exists():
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


def _use_cuda_wheels() -> None:
    roots = _package_folders("nvidia")
    library = max((path for root in roots for path in root.glob("*/lib/libnvrtc.so.*")), key=lambda path: path.name, default=None)
    if library is not None and "NVRTC_PATH" not in os.environ:
        for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(builtins))  # NVRTC opens this by name alone
        os.environ["NVRTC_PATH"] = str(library)
        # tinygrad compiles its own kernels in child processes, which find the builtins this way.
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(library.parent)]))
    header = next((path for root in roots for path in root.glob("*/include/cuda_fp16.h")), None)
    if header is not None and not any(Path(folder, header.name).exists() for folder in _SYSTEM_HEADERS):
        os.environ.setdefault("CUDA_PATH", str(header.parents[1]))


def _clang() -> str | None:
    found = shutil.which(os.environ.get("CC", "clang"))
    return None if found is None or "gcc" in Path(found).resolve().name else found


def _no_clang() -> str:
    if "CC" in os.environ:
        return f"the CPU needs clang, and CC is {os.environ['CC']!r}. Unset it. {install_hint('cpu')} if there is no clang"
    return f"the CPU needs clang, which was not found. {install_hint('cpu')}, or install clang"


def use_wheels() -> None:
    if "CC" not in os.environ and shutil.which("clang") is None and (clang := zig_as_clang()):
        if sys.platform == "win32":  # which does not search the path for scripts
            os.environ["CC"] = clang
        else:  # not CC, since other tools would then try to link with it
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(clang)])
    _use_cuda_wheels()
    if _clang() is None:
        _explain_missing_devices()


def _explain_missing_devices() -> None:
    """Without clang, tinygrad fails at the first Tensor, before any of our code runs, and says only "no usable devices"."""
    find = Device.get_available_devices

    def explained() -> Iterator[str]:
        devices = find()
        if (first := next(devices, None)) is None:
            raise TargetError(f"no usable devices: {_no_clang()}. An NVIDIA GPU needs the `cuda` extra")
        yield first
        yield from devices

    Device.get_available_devices = explained  # type: ignore[method-assign]


def require_clang() -> str:
    if (found := _clang()) is None:
        raise TargetError(_no_clang())
    return found


def require_nvrtc() -> None:
    from tinygrad.runtime.autogen import nvrtc
    if "nvrtc" not in nvrtc.dll._loaded_:
        raise TargetError(f"NVIDIA targets need NVRTC, which was not found. {install_hint('cuda')}, or install the CUDA toolkit")
