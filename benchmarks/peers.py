"""Times the peers in PyTorch, and checks their results and ours against float64."""

from __future__ import annotations

import functools
import importlib
import json
import math
import multiprocessing
import operator
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from .cases import FORCED, FP8, Case, Input, chosen
from .hooks import Framework, causal_mask
from .method import COPY_BYTES, FAILURES, FLUSHED_BYTES, HOLD_CYCLES, PRODUCT_SIZE, copies_for, measure, noting_failure

_FOLDERS = {"flash_attention": "attention", "delta_rule": "delta", "causal_conv1d": "conv"}  # if not the op's name
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, FP8: torch.float8_e4m3fn}
_TORCH = Framework(lambda x: torch.from_numpy(x).cuda(), lambda x, low, high: x.clamp(low, high))
_BLOCK_MASKS: dict[Any, Any] = {}


def _attention(backend: Any, q: Any, k: Any, v: Any, is_causal: bool, attn_mask: Any = None) -> Any:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )


@functools.cache
def _compiled_flex() -> Any:
    torch._dynamo.config.recompile_limit = 100  # past its limit, a case would run uncompiled
    return torch.compile(flex_attention.flex_attention, dynamic=False, fullgraph=True)


def _flex(q: Any, k: Any, v: Any, score_mod: Any = None, mask_mod: Any = None, is_causal: bool = False) -> Any:
    """The block mask is built by the first call, which is not timed."""
    mask_mod = causal_mask if is_causal else mask_mod
    key = mask_mod and (mask_mod.__code__, q.shape)
    if key and key not in _BLOCK_MASKS:
        _BLOCK_MASKS[key] = flex_attention.create_block_mask(mask_mod, q.shape[0], None, q.shape[2], k.shape[2])
    options = None if key else {"num_stages": 2}  # with its default, T5's table needs more shared memory than there is
    return _compiled_flex()(q, k, v, score_mod=score_mod, block_mask=_BLOCK_MASKS.get(key), kernel_options=options)


def _decode(backend: Any, q: Any, k: Any, v: Any, is_causal: bool, q_offset: int) -> Any:
    """The one query stands last, so it sees every key."""
    return _attention(backend, q, k, v, is_causal=False)


def _imported(module: str, name: str, **fixed: Any) -> Callable[..., Any]:
    """These take [batch, time, heads, dim] only."""
    return lambda *inputs, head_first=False, **named: operator.attrgetter(name)(importlib.import_module(module))(
        *inputs, **named, **fixed
    )


PEERS: dict[str, dict[str, Callable[..., Any]]] = {
    "attention": {"cuDNN": functools.partial(_attention, SDPBackend.CUDNN_ATTENTION)},
    **{target: {"FlashAttention-2": functools.partial(_attention, SDPBackend.FLASH_ATTENTION)} for target in FORCED},
    "decode": {
        "cuDNN": functools.partial(_decode, SDPBackend.CUDNN_ATTENTION),
        "FlashAttention-2": functools.partial(_decode, SDPBackend.FLASH_ATTENTION),
    },
    "hgrn": {f"FLA {kind}": _imported("fla.ops.hgrn", f"{kind}_hgrn") for kind in ("chunk", "fused_recurrent")},
    "linear": {
        f"FLA {kind}": _imported("fla.ops.linear_attn", f"{kind}_linear_attn", normalize=False)
        for kind in ("chunk", "fused_chunk")
    },
    "gated": {"FLA": _imported("fla.ops.simple_gla", "chunk_simple_gla")},
    "gla": {"FLA": _imported("fla.ops.gla", "chunk_gla")},
    "delta": {"FLA": _imported("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")},
    "kda": {"FLA": _imported("fla.ops.kda", "chunk_kda")},
    "path": {"FLA": _imported("fla.ops.path_attn", "parallel_path_attn")},
    "swiglu": {"Liger": _imported("liger_kernel.ops.swiglu", "LigerSiLUMulFunction.apply")},
    "matmul": {"cuBLAS": torch.matmul},
    "rows": {"cuBLAS": torch.matmul},
    "flex": {"FlexAttention": _flex},
    "fp8 matmul": {"_scaled_mm": functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)},
}


def peers_of(case: Case) -> dict[str, Callable[..., Any]]:
    return {who: case.hooked(op, _TORCH) for who, op in PEERS.get(case.like or case.group, {}).items()}


def _flush_and_hold() -> None:
    torch.zeros(FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(HOLD_CYCLES)


def _timed(work: Callable[[], None]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3


def captured(step: Callable[[], Any]) -> Callable[[], Any]:
    """A replay of its graph, which gives its results."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step()

    def replay(_inputs: object = step) -> Any:  # the graph does not keep them alive
        graph.replay()
        return results

    replay()
    return replay


def time_replays(*replays: Callable[[], object]) -> dict[str, float]:
    return measure(replays, _flush_and_hold, _timed)


def upload(name: str, described: Input) -> Any:
    return torch.from_numpy(described.values(name)).cuda().view(_DTYPES[described.dtype])


def results_of(op: Callable[..., Any], case: Case, gradient: Any, inputs: list[Any]) -> list[Any]:
    """The output, and the gradients if the case has a backward pass."""
    if "both" not in case.passes:
        return [case.call(op, *inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = case.call(op, *leaves)
    return [x.detach() for x in (output, *torch.autograd.grad(output, leaves, gradient))]


def exact(case: Case, gradient: Any, inputs: list[Any]) -> list[Any]:
    module = (
        "benchmarks.path_exact"
        if case.op == "path_attention"
        else f"tinytk.kernels.{_FOLDERS.get(case.op, case.op)}.reference"
    )
    reference = case.hooked(functools.partial(getattr(importlib.import_module(module), case.op), torch), _TORCH)
    parts = [x[described.checked].double() for x, described in zip(inputs, case.inputs.values(), strict=True)]
    with torch.device("cuda"):
        return results_of(reference, case, gradient[case.output.checked].double(), parts)


def worst_error(samples: list[Any], wanted: list[Any]) -> float:
    errors = [
        (torch.as_tensor(got).cuda().double() - want).norm() / want.norm()
        for got, want in zip(samples, wanted, strict=False)
    ]
    return float(torch.stack(errors).nan_to_num(nan=1e9).max())


def run_peer(case: Case, who: str, gradient: Any, inputs: list[Any]) -> dict[str, Any]:
    def cloned() -> list[Any]:  # Liger's backward overwrites its inputs
        return [x.clone() for x in inputs]

    op = peers_of(case)[who]
    row: dict[str, Any] = {"case": case.name, "who": who}
    copies = [(gradient.clone(), cloned()) for _ in range(copies_for(case.bytes[0]))]
    row["forward"] = time_replays(*(captured(functools.partial(case.call, op, *own)) for _, own in copies))
    if "both" in case.passes:
        row["both"] = time_replays(*(captured(functools.partial(results_of, op, case, *copy)) for copy in copies))

    fresh = cloned()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = results_of(op, case, gradient, fresh)
    row["peak_bytes"] = torch.cuda.max_memory_allocated() - before
    described = case.output, *case.inputs.values()
    return row | {"samples": [x[each.checked].clone() for x, each in zip(results, described, strict=False)]}


def uploaded(case: Case) -> tuple[Any, list[Any]]:
    return upload("gradient", case.output), [upload(name, described) for name, described in case.inputs.items()]


def run(case: Case, ours: list[dict[str, Any]]) -> list[dict[str, Any]]:
    gradient, inputs = uploaded(case)
    rows = list(ours)
    for who in peers_of(case):
        with noting_failure(who, case.name):
            rows.append(run_peer(case, who, gradient, inputs))
    samples = [row.pop("samples") for row in rows]
    errors = [math.inf] * len(rows)
    with noting_failure("the float64 reference", case.name):
        wanted = exact(case, gradient, inputs)
        errors = [worst_error(sample, wanted) for sample in samples]
    for row, error in zip(rows, errors, strict=True):
        row["error"] = error
    return rows


def _compile(case: Case, who: str) -> None:
    with noting_failure(who, case.name):
        op, (gradient, inputs) = peers_of(case)[who], uploaded(case)
        case.call(op, *inputs)
        results_of(op, case, gradient, inputs)
        torch.cuda.synchronize()


def compile_all(cases: list[Case]) -> None:
    """Triton's kernels take minutes, so they go into its cache from many processes first."""
    everyone = [(case, who) for case in reversed(cases) for who in PEERS.get(case.like or case.group, {})]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's workers cannot start pools
    if jobs := [(case, who) for case, who in everyone if who.startswith(("FLA", "Flex"))]:
        with multiprocessing.get_context("spawn").Pool(min(len(jobs), os.cpu_count() or 1)) as pool:
            pool.starmap(_compile, jobs, chunksize=1)


def copy_bandwidth() -> float:
    source = torch.randint(0, 255, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    # Not in a graph: there a copy goes to the copy engines, which are a third slower.
    return 2 * COPY_BYTES / (time_replays(functools.partial(torch.empty_like(source).copy_, source))["ms"] / 1e3)


def product_rate() -> float:
    a, b = (torch.randn(PRODUCT_SIZE, PRODUCT_SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    return 2 * PRODUCT_SIZE**3 / (time_replays(captured(functools.partial(torch.matmul, a, b)))["ms"] / 1e3)


def main(out: str, ours_file: str, *patterns: str) -> None:
    ours = pickle.loads(Path(ours_file).read_bytes())
    FAILURES.extend(ours["failures"])
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "copy_bytes_per_s": copy_bandwidth(),
        "flops_per_s": product_rate(),
    }
    results = {"machine": machine, "source": ours["source"], "rows": [], "failures": FAILURES}
    results |= {"curves": [], "training": {}, "first_calls": {}}
    Path(out).write_text(json.dumps(results, indent=1))
    for case in chosen(list(patterns)):
        if own := [row for row in ours["rows"] if row["case"] == case.name]:
            results["rows"] += run(case, own)
            Path(out).write_text(json.dumps(results, indent=1))  # a run that is cut short keeps what it has
            torch.cuda.empty_cache()
            print(f"timed the peers on {case.name}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    compile_all(chosen(sys.argv[2:])) if sys.argv[1] == "--compile" else main(*sys.argv[1:])
