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

from tinygrad.device import Compiler
from tinygrad.helpers import diskcache_get, to_char_p_p

from ..errors import TargetError
from . import toolchain

OLDEST = (12, 5)  # earlier versions want a tensor map's strides divided by 16


@functools.cache
def version() -> tuple[int, int]:
    toolchain.require_nvrtc()
    from tinygrad.runtime.autogen import nvrtc
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(major, minor)
    if (found := (major.value, minor.value)) < OLDEST:
        raise TargetError(f"tinytk needs NVRTC {OLDEST[0]}.{OLDEST[1]} or later, and found {found[0]}.{found[1]}. "
                          f"{toolchain.install_hint('cuda')}, or point NVRTC_PATH at a newer library")
    return found


def build(source: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and ptxas's report of registers, spills and serialized products."""
    version()
    from tinygrad.runtime.autogen import nvrtc
    from tinygrad.runtime.support.compiler_cuda import _get_bytes, nvrtc_check
    options = [f"--gpu-architecture={arch}", "--minimal", "--ptxas-options=-v"]
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache would leave the report empty
    program = nvrtc.nvrtcProgram()
    nvrtc_check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        nvrtc_check(nvrtc.nvrtcCompileProgram(program, len(options), to_char_p_p([option.encode() for option in options])), program)
        report = _get_bytes(program, nvrtc.nvrtcGetProgramLog, nvrtc.nvrtcGetProgramLogSize, nvrtc_check)
        return _get_bytes(program, nvrtc.nvrtcGetCUBIN, nvrtc.nvrtcGetCUBINSize, nvrtc_check), report.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def usage(report: str) -> tuple[int, int]:
    """The registers of one thread, and the bytes that it spills."""
    registers, spilled = (int(re.findall(pattern, report)[0]) for pattern in (r"Used (\d+) registers", r"(\d+) bytes stack frame"))
    return registers, spilled


class _Cubins(Compiler):
    def __init__(self, arch: str):
        super().__init__(f"tinytk_{arch}_nvrtc_{version()[0]}_{version()[1]}")
        self.arch = arch
        self.started: Future[tuple[bytes, str]] | None = None

    def compile(self, src: str) -> bytes:
        return (self.started.result() if self.started else build(src, self.arch))[0]


def compile_cached(source: str, arch: str) -> bytes:
    return _Cubins(arch).compile_cached(source)


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "tinytk-nvrtc")


class Compilation(bytes):
    """Stands for a cubin while a thread builds it, so that a model's kernels compile side by side. Its own bytes only identify it."""

    def __new__(cls, source: str, arch: str) -> Compilation:
        return super().__new__(cls, hashlib.sha256(f"{arch} {source}".encode()).digest())

    def __init__(self, source: str, arch: str):
        self._source, self._compiler = source, _Cubins(arch)
        if self._compiler.cachekey is None or diskcache_get(self._compiler.cachekey, source) is None:
            self._compiler.started = _threads(os.getpid()).submit(build, source, arch)
            atexit.register(self._keep)

    def cubin(self) -> bytes:
        return self._compiler.compile_cached(self._source)

    def _keep(self) -> None:
        """Caches a kernel that never ran. The thread cannot, since tinygrad's cache belongs to the main one."""
        if (started := self._compiler.started) and started.done() and started.exception() is None:
            self.cubin()

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.cubin(),)
