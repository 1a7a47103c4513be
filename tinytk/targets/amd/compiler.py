"""Compiles HIP with ROCm's comgr, as tinygrad does, or where no comgr knows the GPU, with any clang that does."""

from __future__ import annotations

import os
import shutil
import subprocess

from ...adapter import compilers
from ...errors import TargetError
from ...ir.target import Target
from .. import toolchain
from ..family import Compiler

_CLANG_FLAGS = (
    "-cc1 -triple amdgcn-amd-amdhsa -aux-triple x86_64-unknown-linux-gnu -fcuda-is-device "
    "-target-feature +cumode -O3 -ffp-contract=fast -x hip - -o -"
)


class HIP(Compiler):
    def compile(self, source: str, target: Target) -> bytes:
        return compile_cached(source, target.arch)

    def name(self, target: Target) -> str:
        return name(target.arch)

    def assembly(self, source: str, target: Target) -> str:
        return with_clang(source, target.arch, "-S").decode()

    def usage(self, source: str, target: Target) -> tuple[int, int]:
        return usage(compile_cached(source, target.arch))


def name(arch: str) -> str:
    return "comgr" if compilers.comgr_knows(_chip(arch)) else f"clang ({_clang(arch)})"


def compile_cached(source: str, arch: str) -> bytes:
    if compilers.comgr_knows(chip := _chip(arch)):
        return compilers.with_comgr(source, chip)
    return compilers.cached(f"tinytk_clang_{chip}", source, lambda: with_clang(source, chip))


def with_clang(source: str, arch: str, emit: str = "-emit-obj") -> bytes:
    """An unlinked object, which tinygrad's AMD device loads. Its HIP device would not, but it needs comgr anyway."""
    command = [_clang(arch), *_CLANG_FLAGS.split(), "-target-cpu", _chip(arch), emit]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode:
        raise TargetError(f"clang could not compile for {arch}:\n{done.stderr.decode()[-2000:]}")
    return done.stdout


def usage(binary: bytes) -> tuple[int, int]:
    """The vector registers of one thread and the bytes that it spills, from the object's notes, in MessagePack."""

    def field(name: bytes) -> int:
        at = binary.index(name) + len(name)
        size = {0xCC: 1, 0xCD: 2, 0xCE: 4}.get(binary[at])
        return int.from_bytes(binary[at + 1 : at + 1 + size], "big") if size else binary[at]

    return field(b".vgpr_count"), field(b".private_segment_fixed_size")


def _chip(arch: str) -> str:
    return arch.split(":")[0]


def _clang(arch: str) -> str:
    # The wheel's comes first: Apple's clang and older ones lack these GPUs.
    if (found := toolchain.zig_as_clang() or shutil.which(os.environ.get("CC", "clang"))) is None:
        raise TargetError(
            f"{arch} needs a ROCm comgr that knows it, or clang, and neither was found. "
            f"{toolchain.install_hint('cpu')}, which brings clang"
        )
    return found
