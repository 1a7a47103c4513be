"""Times the peers in PyTorch, and checks every timed result, theirs and ours, against float64."""
from __future__ import annotations

import functools
import importlib
import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import Case, Input, chosen
from .method import COPY_BYTES, HOLD_CYCLES, measure

_FOLDERS = {"flash_attention": "attention"}


def _attention(backend: Any, q: Any, k: Any, v: Any, is_causal: bool) -> Any:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


PEERS: dict[str, dict[str, Callable[..., Any]]] = {
    "attention": {"cuDNN": functools.partial(_attention, SDPBackend.CUDNN_ATTENTION)},
}


def _hold() -> None:
    torch.cuda._sleep(HOLD_CYCLES)


def _timed(work: Callable[[], None]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3


def time_graph(step: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    return measure(graph.replay, _hold, _timed), results


def upload(name: str, described: Input) -> Any:
    return torch.from_numpy(described.bits(name)).cuda().view(torch.bfloat16)


def with_gradients(op: Callable[..., Any], case: Case, gradient: Any, inputs: list[Any]) -> list[Any]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = op(*leaves, **case.options)
    output = output[0] if isinstance(output, tuple) else output
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]


def exact(case: Case, gradient: Any, inputs: list[Any]) -> list[Any]:
    reference = getattr(importlib.import_module(f"tinytk.kernels.{_FOLDERS.get(case.op, case.op)}.reference"), case.op)
    parts = [x[described.checked].double() for x, described in zip(inputs, case.inputs.values(), strict=True)]
    with torch.device("cuda"):
        return with_gradients(functools.partial(reference, torch), case, gradient[case.output.checked].double(), parts)


def worst_error(samples: list[Any], wanted: list[Any]) -> float:
    errors = [(torch.as_tensor(got).cuda().double() - want).norm() / want.norm() for got, want in zip(samples, wanted, strict=True)]
    return float(torch.stack(errors).nan_to_num(nan=1e9).max())


def run(case: Case, ours: list[dict[str, Any]]) -> list[dict[str, Any]]:
    gradient, inputs = upload("gradient", case.output), [upload(name, described) for name, described in case.inputs.items()]
    rows = list(ours)
    for who, op in PEERS[case.group].items():
        forward, _ = time_graph(functools.partial(op, *inputs, **case.options))
        both, results = time_graph(functools.partial(with_gradients, op, case, gradient, inputs))
        samples = [x[described.checked] for x, described in zip(results, (case.output, *case.inputs.values()), strict=True)]
        rows.append({"case": case.name, "who": who, "forward": forward, "both": both, "samples": samples})
    wanted = exact(case, gradient, inputs)
    for row in rows:
        row["error"] = worst_error(row.pop("samples"), wanted)
    return rows


def copy_bandwidth() -> float:
    source = torch.randint(0, 255, (COPY_BYTES,), dtype=torch.uint8, device="cuda")
    # Not in a graph: there a copy goes to the copy engines, which are a third slower.
    return 2 * COPY_BYTES / (measure(functools.partial(torch.empty_like(source).copy_, source), _hold, _timed)["ms"] / 1e3)


def main(out: str, ours_file: str, *patterns: str) -> None:
    ours, rows = pickle.loads(Path(ours_file).read_bytes()), []
    for case in chosen(list(patterns)):
        rows += run(case, [row for row in ours if row["case"] == case.name])
        torch.cuda.empty_cache()
        print(f"timed the peers on {case.name}", file=sys.stderr, flush=True)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cudnn": torch.backends.cudnn.version(),
               "copy_bytes_per_s": copy_bandwidth()}
    Path(out).write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
