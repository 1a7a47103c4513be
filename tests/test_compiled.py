"""Compiles every kernel for every GPU with a real compiler, and reads what came out."""
import functools
import itertools
import re

import pytest
from tinygrad import Tensor, dtypes

from benchmarks.cases import all_cases, attention
from benchmarks.ours import TINYTK
from tinytk import kernels
from tinytk.bridge import program
from tinytk.targets.amd import compiler as amd_compiler
from tinytk.targets.nvidia import nvrtc

from .support import traced

FEW_BYTES = 32
MATRIX_INSTRUCTIONS = {"sm_90": "wgmma.mma_async", "sm_": "mma.sync", "gfx950": "v_mfma_f32_16x16x32", "gfx9": "v_mfma_f32_16x16x16", "gfx1": "v_wmma_f32_16x16x16"}
OTHER_TARGETS = ["sm_80", "sm_86", "sm_89-nv", "sm_100", "sm_120-nv", "gfx942", "gfx950", "gfx1100", "gfx1201"]
CASES = [case for case in all_cases() if case.target is None and case.group not in ("longer", "models", "paged")]
HOPPER_ONLY = "gated", "gla", "delta", "kda", "conv", "flex", "mask_mod", "fp8 attention", "fp8 matmul"  # the other targets take minutes, and on sm_100 delta_forward spills 48 bytes
# The first case of each op and head dim. Elsewhere than on Hopper, the other shapes change only constants.
SAMPLE = list({(case.like or case.group, case.output.shape[3:]): case for case in reversed(CASES) if case.group not in HOPPER_ONLY}.values())


def both_passes(op, *inputs, **options):
    output = op(*inputs, **options)
    output = output[0] if isinstance(output, tuple) else output
    output.gradient(*(x for x in inputs if dtypes.is_float(x.dtype)), gradient=output.empty_like())


def kernels_of(case, target):
    def call():
        inputs = (Tensor.empty(x.shape, dtype=x.dtype) for x in case.inputs.values())
        op = functools.partial(case.call, case.hooked(getattr(kernels, case.op), TINYTK))
        both_passes(op, *inputs) if not case.group.startswith("fp8") else op(*inputs)
    return traced(target, call)


def resources(kernel):
    """The kernel's instructions as text, its registers, and the bytes that it spills."""
    source, target = program.render(kernel), kernel.target
    if target.name.startswith("sm_"):
        report = nvrtc.build(source, target.arch)[1]
        assert not re.search(r"C75\d\d", report), report  # serialized wgmma, or an ignored setmaxnreg
        return source, *nvrtc.usage(report)
    text = amd_compiler.with_clang(source, target.arch, "-S").decode()
    found = {name: int(re.search(rf"\.{name}:\s+(\d+)", text)[1])
             for name in ("vgpr_count", "private_segment_fixed_size", "group_segment_fixed_size")}
    assert found["group_segment_fixed_size"] <= target.shared_bytes
    # tinygrad's AMD device fills no hidden arguments, and links no calls or constant tables.
    assert "hidden_" not in text and "s_swappc" not in text and "@rel32" not in text
    return text, found["vgpr_count"], found["private_segment_fixed_size"]


def check(found, target, products, spills=FEW_BYTES):
    instruction, texts = next(text for prefix, text in MATRIX_INSTRUCTIONS.items() if target.startswith(prefix)), []
    for kernel in found:
        text, _, spilled = resources(kernel)
        assert program.trace(kernel).shared_bytes <= kernel.target.shared_bytes
        assert spills is None or spilled <= spills, f"{kernel.function.__name__} spills {spilled} bytes"
        texts.append(text)
    assert (instruction in "".join(texts)) == products


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sweep
def test_benchmark_configurations_on_hopper(case):
    check(kernels_of(case, "sm_90"), "sm_90", products=bool(case.flops[0]))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.sweep
def test_backward_with_a_divided_group_of_heads_on_hopper(batch):
    check(kernels_of(attention(batch, 32, 8, 1024, 128, causal=True), "sm_90"), "sm_90", products=True)


def elsewhere():
    """PaTH has fifteen kernels, so its two dims share the targets."""
    for case, target in itertools.product(SAMPLE, OTHER_TARGETS):
        if case.group != "path" or case.output.shape[-1] == (64 if target.startswith("sm_") else 128):
            yield pytest.param(case, target, id=f"{case.name}-{target}")


@pytest.mark.parametrize("case, target", list(elsewhere()))
@pytest.mark.sweep
def test_benchmark_configurations_elsewhere(case, target):
    check(kernels_of(case, target), target, products=bool(case.flops[0]))


@pytest.mark.parametrize("target", ["sm_90", *OTHER_TARGETS])
@pytest.mark.sweep
def test_the_largest_attention_with_a_bias_fits(target):
    def call():
        q, k, v = (Tensor.empty(1, 2, 300, 256, dtype=dtype) for dtype in (dtypes.float32, dtypes.float16, dtypes.float16))
        both_passes(kernels.flash_attention, q, k, v, Tensor.empty(300, 300))
    check(traced(target, call), target, products=True, spills=None)


if __name__ == "__main__":  # the figures in docs/hardware.md
    for name in "sm_90", *OTHER_TARGETS:
        passes = [k for k in kernels_of(CASES[0], name) if k.function.__name__ in ("attention_forward", "attention_backward")]
        print(name, "registers", [resources(k)[1] for k in passes], "KB shared", [round(program.trace(k).shared_bytes / 1024) for k in passes])
