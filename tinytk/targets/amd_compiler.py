"""Compiles HIP with ROCm's comgr, as tinygrad does, or where no comgr knows the GPU, with any clang that does."""
from __future__ import annotations

import ctypes
import os
import shutil
import subprocess

from tinygrad.device import Compiler

from ..errors import TargetError
from . import toolchain


def _comgr_knows(arch: str) -> bool:
    """Other packages bring a comgr with them, which can be older than the GPU."""
    from tinygrad.runtime.support.compiler_amd import check, comgr
    if comgr.dll.nm not in comgr.dll._loaded_:
        return False
    count, isa = ctypes.pointer(ctypes.c_size_t()), ctypes.pointer(ctypes.POINTER(ctypes.c_char)())
    check(comgr.amd_comgr_get_isa_count(count))
    for index in range(count[0]):
        check(comgr.amd_comgr_get_isa_name(index, isa))
        if ctypes.string_at(isa[0]).decode().endswith(f"--{arch.split(':')[0]}"):
            return True
    return False


def _clang(arch: str) -> str:
    # The wheel's comes first: Apple's clang and older ones lack these GPUs.
    if (found := toolchain.zig_as_clang() or shutil.which(os.environ.get("CC", "clang"))) is None:
        raise TargetError(f"{arch} needs a ROCm comgr that knows it, or clang, and neither was found. "
                          f"{toolchain.install_hint('cpu')}, which brings clang")
    return found


def name(arch: str) -> str:
    return "comgr" if _comgr_knows(arch) else f"clang ({_clang(arch)})"


def with_clang(source: str, arch: str, emit: str = "-emit-obj") -> bytes:
    """An unlinked object, which tinygrad's AMD device loads. Its HIP device needs a linked one, but cannot start without comgr anyway."""
    command = [_clang(arch), "-cc1", "-triple", "amdgcn-amd-amdhsa", "-aux-triple", "x86_64-unknown-linux-gnu", "-fcuda-is-device",
               "-target-cpu", arch.split(":")[0], "-target-feature", "+cumode", "-O3", "-ffp-contract=fast", emit, "-x", "hip", "-", "-o", "-"]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode:
        raise TargetError(f"clang could not compile for {arch}:\n{done.stderr.decode()[-2000:]}")
    return done.stdout


def usage(binary: bytes) -> tuple[int, int]:
    """The vector registers of one thread and the bytes that it spills, from the object's notes, which are MessagePack."""
    def field(name: bytes) -> int:
        at = binary.index(name) + len(name)
        size = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(binary[at])
        return int.from_bytes(binary[at + 1:at + 1 + size], "big") if size else binary[at]

    return field(b".vgpr_count"), field(b".private_segment_fixed_size")


class _Objects(Compiler):
    def __init__(self, arch: str):
        super().__init__(f"tinytk_clang_{arch.split(':')[0]}")
        self.arch = arch

    def compile(self, src: str) -> bytes:
        return with_clang(src, self.arch)


def compile_cached(source: str, arch: str) -> bytes:
    from tinygrad.runtime.support.compiler_amd import HIPCompiler
    return (HIPCompiler(arch.split(":")[0]) if _comgr_knows(arch) else _Objects(arch)).compile_cached(source)
