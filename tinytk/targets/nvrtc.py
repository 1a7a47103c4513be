"""Compiles CUDA to machine code, and reports what the assembler said."""
from __future__ import annotations

import ctypes
import functools

from tinygrad.device import Compiler
from tinygrad.helpers import to_char_p_p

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


class _Cubins(Compiler):
    def __init__(self, arch: str):
        super().__init__(f"tinytk_{arch}_nvrtc_{version()[0]}_{version()[1]}")
        self.arch = arch

    def compile(self, src: str) -> bytes:
        return build(src, self.arch)[0]


def compile_cached(source: str, arch: str) -> bytes:
    return _Cubins(arch).compile_cached(source)
