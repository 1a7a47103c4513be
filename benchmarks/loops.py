"""Counts the instructions in AMD's compiled main loops, ours and tinygrad's. It needs clang, and no GPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import tinytk as tk
from tinytk.bridge import program
from tinytk.bridge.main_loop import main_loop_of
from tinytk.kernels import flash_attention, matmul
from tinytk.targets import listing
from tinytk.targets.amd.compiler import with_clang

# isort: split
from tinygrad import Context, Tensor, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.device import Compiler
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import HIPRenderer
from tinygrad.runtime.support import compiler_amd
from tinygrad.uop.ops import Ops

TARGETS = "gfx1100", "gfx1201", "gfx942", "gfx950"
PRODUCTS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "a @ b": lambda a, b: (a, b),
    "a @ b.T": lambda a, b: (a, b.T),
    "a.T @ b": lambda a, b: (a.T, b),
    "a.T @ b.T": lambda a, b: (a.T, b.T),
}
_SIZE, _ATTENTION = 4096, (4, 16, 4096, 128)
# All that tinygrad's product takes from ROCm's device library.
_INDICES = "".join(
    f"#define __ockl_get_{name}_id(i) (i == 0 ? {builtin}_x() : i == 1 ? {builtin}_y() : {builtin}_z())\n"
    for name, builtin in (("local", "__builtin_amdgcn_workitem_id"), ("group", "__builtin_amdgcn_workgroup_id"))
)


def rate(loop: tk.MainLoop) -> float:
    return sum(loop.instructions.values()) / loop.products


def ours(target: str) -> dict[str, tk.MainLoop]:
    with Context(DEV="NULL"), tk.use_target(target):
        a, b = (Tensor.empty(_SIZE, _SIZE, dtype=dtypes.bfloat16) for _ in range(2))
        q, k, v = (Tensor.empty(_ATTENTION, dtype=dtypes.bfloat16) for _ in range(3))
        found = {name: _loop_of("product", matmul, *operands(a, b)) for name, operands in PRODUCTS.items()}
        return found | {
            "forward": _loop_of("attention_forward", flash_attention, q, k, v),
            "forward, causal": _loop_of("attention_forward", flash_attention, q, k, v, None, True),
            "backward": _loop_of("attention_backward", lambda: flash_attention(q, k, v).gradient(q, k, v, gradient=q)),
            "decode": _loop_of("attention_parts", flash_attention, q[:, :, :1], k, v),
        }


def tinygrads(target: str) -> float:
    """The rate of its float16 `a @ b`, without BEAM, by the same compiler."""
    a, b = (Tensor.empty(_SIZE, _SIZE, dtype=dtypes.float16, device="NULL") for _ in range(2))
    (call,) = (a @ b).schedule_linear().src
    with mock.patch.object(compiler_amd, "HIPCompiler", lambda arch: Compiler()):
        built = to_program(call.src[0], HIPRenderer(Target("AMD", arch=target)))
    (source,) = (u.arg for u in built.src if u.op is Ops.SOURCE)
    loop = listing.main_loop(with_clang(_INDICES + re.sub(r"extern .* __ockl_.*", "", source), target, "-S").decode())
    return len(loop) / sum(line.products for line in loop)


def _loop_of(name: str, op: Callable[..., object], *arguments: Any) -> tk.MainLoop:
    with mock.patch.object(
        program, "launch", side_effect=lambda _, __, buffers, *___: UOp.sink().call(*buffers)
    ) as spy:
        op(*arguments)
    return main_loop_of(next(call.args[0] for call in spy.call_args_list if call.args[0].function.__name__ == name))


def main() -> None:
    found = {target: ours(target) for target in TARGETS}
    print(f"| instructions for each 16 x 16 x 16 product | {' | '.join(TARGETS)} |\n{'| --- ' * (1 + len(TARGETS))}|")
    print(f"| tinygrad's `a @ b` | {' | '.join(f'{tinygrads(target):.1f}' for target in TARGETS)} |")
    for name in found[TARGETS[0]]:
        label = f"`{name}`" if name in PRODUCTS else f"attention, {name}"
        print(f"| {label} | {' | '.join(f'{rate(found[target][name]):.1f}' for target in TARGETS)} |")


if __name__ == "__main__":
    main()
