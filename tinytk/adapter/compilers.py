"""tinygrad's compilers, and its cache of binaries."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tinygrad.device import Compiled, CompileError, Compiler
from tinygrad.helpers import CACHEDB, CCACHE, diskcache_get, diskcache_put, getenv
from tinygrad.renderer.cstyle import ClangRenderer, HIPRenderer, NVCCRenderer

__all__ = ["CompileError"]

Value = TypeVar("Value")

CPU_SIGNATURE: str = ClangRenderer.kernel_typedef
HIP_SIGNATURE: str = HIPRenderer.kernel_typedef  # with {launch_bounds} to fill in
HIP_BARRIER: str = HIPRenderer.barrier


def is_cached(table: str, source: str) -> bool:
    with _cure_noted():
        return bool(CCACHE) and diskcache_get(table, source) is not None


def cached(table: str, key: str, build: Callable[[], Value]) -> Value:
    if not CCACHE:
        return build()
    with _cure_noted():
        value: Value = diskcache_get(table, key) or diskcache_put(table, key, build())
    return value


def note_cure_in_cache_errors() -> None:
    """For tinygrad's own kernels. SQLite's errors do not say which file they are about."""
    Compiler.compile_cached = _cure_noted()(Compiler.compile_cached)  # type: ignore[method-assign]


@contextlib.contextmanager
def _cure_noted() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as problem:
        advice = cache_advice(problem) if isinstance(problem, sqlite3.Error) else cache_problem()
        if advice is not None and advice not in getattr(problem, "__notes__", ()):
            problem.add_note(advice)
        raise


def cache_problem() -> str | None:
    """Why tinygrad's cache cannot be used, and the cure."""
    try:
        diskcache_put("tinytk_probe", "probe", os.getpid())
    except (OSError, sqlite3.Error) as problem:
        return cache_advice(problem)
    return None


def cache_advice(problem: Exception) -> str:
    is_damaged = getattr(problem, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT"))
    cure = "Delete it, and it will be made again" if is_damaged else "Make it and its folder writable"
    return f"tinygrad's cache, {CACHEDB}, cannot be used: {problem}. {cure}; or set CACHEDB to another file"


def for_this_cpu(source: str) -> bytes:
    from tinygrad.runtime.support.compiler_cpu import ClangCompiler

    machine = platform.machine().lower()
    compiler = ClangCompiler([{"amd64": "x86_64", "aarch64": "arm64"}.get(machine, machine), "native"], "tinytk_clang")
    # LLVM 21 and 22 vectorise a loop that reads x[2 * (i & 3) + j] as if the index never wrapped.
    compiler.args += ["-mllvm", "-enable-interleaved-mem-accesses=false"]
    return compiler.compile_cached(source)


# ---- AMD ----


def comgr_knows(chip: str) -> bool:
    """Other packages bring a comgr with them, which can be older than the GPU."""
    from tinygrad.runtime.support.compiler_amd import check, comgr

    if not _is_loaded(comgr.dll):
        return False
    count, isa = ctypes.pointer(ctypes.c_size_t()), ctypes.pointer(ctypes.POINTER(ctypes.c_char)())
    check(comgr.amd_comgr_get_isa_count(count))
    for index in range(count[0]):
        check(comgr.amd_comgr_get_isa_name(index, isa))
        if ctypes.string_at(isa[0]).decode().endswith(f"--{chip}"):
            return True
    return False


def with_comgr(source: str, chip: str) -> bytes:
    from tinygrad.runtime.support.compiler_amd import HIPCompiler

    return HIPCompiler(chip).compile_cached(source)


# ---- NVIDIA ----


def tinygrads_nvrtc() -> ctypes.CDLL | None:
    """A handle of our own, since tinygrad sets argument types on its functions."""
    from tinygrad.runtime.autogen import nvrtc

    return ctypes.CDLL(nvrtc.dll._name) if _is_loaded(nvrtc.dll) else None


def with_shared_section(cubin: bytes, size: int) -> bytes:
    """The NV device reads a kernel's shared memory off this section's size. The section has no bytes in the file."""
    from tinygrad.runtime.support.elf import elf_loader

    (section,) = (each for each in elf_loader(cubin)[1] if each.name.startswith(".nv.shared."))
    before = bytes(section.header)
    section.header.sh_size = size
    return cubin.replace(before, bytes(section.header))


def offer_nvrtc(library: Path, toolkit: Path | None) -> None:
    """tinygrad takes this NVRTC for its own kernels only if it then has no other way to build them."""
    select = Compiled._select_renderer

    def select_or_take_offer(device: Compiled) -> Any:
        is_nvidia = device.device.split(":")[0] in ("CUDA", "NV", "NULL")
        try:
            renderer = select(device)
        except Exception:
            if not is_nvidia or not _take_nvrtc(library, toolkit):
                raise
            return select(device)
        lacks_nvcc = isinstance(renderer, NVCCRenderer) and shutil.which("nvcc") is None  # which tinygrad finds later
        return select(device) if lacks_nvcc and _take_nvrtc(library, toolkit) else renderer

    Compiled._select_renderer = select_or_take_offer  # type: ignore[method-assign, assignment]


def load_nvrtc(library: Path) -> ctypes.CDLL:
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens this by name alone
    return ctypes.CDLL(str(library))


def _take_nvrtc(library: Path, toolkit: Path | None) -> bool:
    from tinygrad.runtime.autogen import nvrtc
    from tinygrad.runtime.support import compiler_cuda

    if _is_loaded(nvrtc.dll) or "NVRTC_PATH" in os.environ:
        return False
    load_nvrtc(library)
    # tinygrad compiles in child processes too, which find all this through the environment.
    os.environ["NVRTC_PATH"] = str(library)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.getenv("LD_LIBRARY_PATH"), str(library.parent)]))
    if toolkit is not None:
        compiler_cuda.CUDA_PATH = os.environ.setdefault("CUDA_PATH", str(toolkit))
    getenv.cache_clear()  # type: ignore[attr-defined]
    type(nvrtc.dll).__init__(nvrtc.dll, "nvrtc", str(library))
    return True


def _is_loaded(dll: Any) -> bool:
    return bool(dll.nm in dll._loaded_)
