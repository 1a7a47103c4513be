"""Compiles CUDA to machine code, and reports what the assembler said."""

from __future__ import annotations

import atexit
import ctypes
import functools
import hashlib
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...adapter import compilers, programs
from ...errors import TargetError
from ...ir.target import Target
from .. import toolchain
from ..family import Compiler
from .render import dynamic_shared_bytes

OLDEST = (12, 5)  # that the kernels have been built with


class NVRTC(Compiler):
    def compile(self, source: str, target: Target) -> bytes:
        return compilers.cached(_cache_table(target.arch), source, lambda: build(source, target.arch)[0])

    def name(self, target: Target) -> str:
        return f"NVRTC {_dotted(version())}"

    def usage(self, source: str, target: Target) -> tuple[int, int]:
        return usage(build(source, target.arch)[1])

    def assembly(self, source: str, target: Target) -> str:
        return build(source, target.arch, "PTX")[0].decode()

    def binary(self, source: str, shared_bytes: int, target: Target, device: str) -> bytes:
        if device.startswith("CUDA"):
            return Compilation(source, target.arch)
        cubin, is_dynamic = self.compile(source, target), dynamic_shared_bytes(shared_bytes, target)
        return compilers.with_shared_section(cubin, shared_bytes) if is_dynamic else cubin

    def load(self, built: programs.Binary, shared_bytes: int, target: Target, device: str) -> object | None:
        if not isinstance(compilation := built.code, Compilation):
            return None
        return programs.LoadedOnUse(built, compilation.cubin, dynamic_shared_bytes(shared_bytes, target), device)


@functools.cache
def library() -> ctypes.CDLL:
    """The one that tinygrad found, which suits the driver. Failing that the wheel's, which tinygrad does not see."""
    hint = toolchain.install_hint("cuda")
    found = compilers.tinygrads_nvrtc()
    if found is None or _version_of(found) < OLDEST:
        found = toolchain.wheel_nvrtc() or found
    if found is None:
        raise TargetError(f"NVIDIA targets need NVRTC, which was not found. {hint}, or install the CUDA toolkit")
    if _version_of(found) < OLDEST:
        raise TargetError(
            f"tinytk needs NVRTC {_dotted(OLDEST)} or later, and found {_dotted(_version_of(found))}. "
            f"{hint}, or point NVRTC_PATH at a newer library"
        )
    return found


@functools.cache
def version() -> tuple[int, int]:
    return _version_of(library())


def build(source: str, arch: str, what: str = "CUBIN") -> tuple[bytes, str]:
    """The cubin or the PTX, and ptxas's report of registers, spills and serialized products."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [f"--gpu-architecture={arch}".encode(), b"--minimal", b"--ptxas-options=-v"]
    if version() >= (12, 9):
        options.append(b"--no-cache")  # a hit in NVRTC's own cache would leave the report empty
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        report = _fetch(program, "ProgramLog").decode().rstrip("\0")
        if status:
            raise compilers.CompileError(f"NVRTC failed with status {status}\n{report}")
        return _fetch(program, what), report
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def usage(report: str) -> tuple[int, int]:
    """The registers of one thread, and the bytes that it spills."""
    return int(re.findall(r"Used (\d+) registers", report)[0]), int(re.findall(r"(\d+) bytes stack frame", report)[0])


class Compilation(bytes):
    """Stands for a cubin while a thread builds it, so that a model's kernels compile side by side.

    Its own bytes only identify it.
    """

    def __new__(cls, source: str, arch: str) -> Compilation:
        return super().__new__(cls, hashlib.sha256(f"{arch} {source}".encode()).digest())

    def __init__(self, source: str, arch: str):
        self._source, self._arch, self._table = source, arch, _cache_table(arch)
        self._started: Future[tuple[bytes, str]] | None = None
        if not compilers.is_cached(self._table, source):
            self._started = _threads(os.getpid()).submit(build, source, arch)
            atexit.register(self._keep)

    def cubin(self) -> bytes:
        return compilers.cached(self._table, self._source, self._built)

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.cubin(),)

    def _built(self) -> bytes:
        return (self._started.result() if self._started else build(self._source, self._arch))[0]

    def _keep(self) -> None:
        """Caches a kernel that never ran. The thread cannot, since tinygrad's cache belongs to the main one."""
        if self._started and self._started.done() and self._started.exception() is None:
            self.cubin()


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "tinytk-nvrtc")


def _cache_table(arch: str) -> str:
    major, minor = version()
    return f"tinytk_{arch}_nvrtc_{major}_{minor}"


def _version_of(nvrtc: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    found = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, found)
    return found.raw
