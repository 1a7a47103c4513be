"""What 0.1.0 (commit 7642cf9) let its users write still works. Names, flags and defaulted parameters may be added."""
import argparse
import importlib
import inspect
import sys
from inspect import Parameter
from unittest import mock

import pytest

import tinytk
import tinytk.kernels

# isort: split
from tinygrad import dtypes

FUNCTIONS = [
    "apply(function, *operands)",
    "blocks(stop, size, start=0)",
    "exp(x)", "exp2(x)", "log(x)", "log2(x)", "sigmoid(x)", "sqrt(x)", "tanh(x)",
    "kernel(function=None, /, *, independent=0, whole=())",
    "maximum(a, b)", "minimum(a, b)",
    "placement(tensor)",
    "scan(combine, tiles, identity, axis, *, reverse=False, exclusive=False)",
    "target_for(device)",
    "uniform(seed, row, col)",
    "use_target(name)",
    "where(condition, if_true, if_false)",
]
OPS = [
    "flash_attention(q, k, v, attn_mask=None, is_causal=False, *, scale=None, q_offset=0, window=None, softcap=None, sinks=None, "
    "cu_seqlens=None, dropout_p=0.0, return_lse=False, deterministic=False, head_first=True)",
    "hgrn(x, g, initial_state=None, output_final_state=False, cu_seqlens=None)",
    "linear_attention(q, k, v, scale=None, initial_state=None, output_final_state=False, normalize=False, head_first=True, *, g=None, "
    "cu_seqlens=None)",
    "matmul(a, b)",
    "path_attention(q, k, v, w, beta, g=None, scale=None, cu_seqlens=None, use_cache=False, *, deterministic=False, head_first=True)",
    "path_attention_step(q, k, w, beta, key_cache, value_cache, position, g=None, scale=None, *, head_first=True)",
    "replace_tinygrad_attention()",
    "swiglu(x, y=None)",
    "swiglu_backward(grad, x, y=None, *, with_output=False)",
]
CONSTRUCTORS = [
    "Kernel(function, independent=0, whole=())",
    "KernelError(message, where=None)",
    "Output(shape, dtype, zeroed=False, order=())",
    "Placement(strides, offset)",
    "Resources(registers, spilled_bytes, shared_bytes, threads, blocks)",
    "SimulationError(message, where=None)",
    "Span(start, size)",
]

# A member without parameters is a property or a field. One without `self` is called on the class.
SCOPE = [
    "count", "index",
    "full(self, rows, cols, value, dtype=dtypes.float32, *, wide=False)",
    "load(self, source, *, wide=False)",
    "mma(self, a, b, *, into=None)",
    "part(self, whole)",
    "print(self, value, label='')",
    "share(self, tile)",
    "shared(self, rows, cols, dtype=dtypes.float32)",
    "sync(self)",
    "zeros(self, rows, cols, dtype=dtypes.float32, *, wide=False)",
]
TILE = ["T", "shape", "max(self, axis)", "min(self, axis)", "sum(self, axis, *, partial=False)"]
MEMBERS = {
    "Block": [
        *SCOPE, "target", "warp", "warpgroup",
        "choose(self, *candidates)",
        "fetch(self, *sources, stages=1)",
        "launch(self, warps=4, *, occupancy=1)",
        "let(self, value)",
        "pipeline(self, steps, *sources, stages=2)",
        "range(self, steps)",
        "stream(self, steps, source, *, stages=2)",
        "turn(self)",
        "when(self, condition)",
        "work(self, *axes, costs=None, persistent=True)",
    ],
    "Blocks": ["count", "size", "reversed(self)", "skip(self, count)"],
    "Global": [*TILE, "dtype", "atomic_add(self, value)", "cast(self, dtype)", "item(self)", "length(self, axis)", "store(self, value)"],
    "Kernel": [
        "__call__(self, *arguments, **options)",
        "gradient(self, function)",
        "resources(self, *arguments, **options)",
        "source(self, *arguments, **options)",
        "tune(self, candidates, /, *arguments, **options)",
    ],
    "KernelError": [],
    "Output": ["dtype", "order", "shape", "zeroed", "like(tensor, *, shape=None, dtype=None, zeroed=False)"],
    "Placement": ["offset", "strides"],
    "RegisterTile": [
        *TILE, "dtype",
        "assign(self, value)",
        "cast(self, dtype)",
        "cumsum(self, axis, *, reverse=False)",
        "like(self, value)",
        "picture(self)",
        "rescale(self, factors)",
    ],
    "Resources": ["blocks", "registers", "shared_bytes", "spilled_bytes", "threads"],
    "Scalar": ["dtype"],
    "Scope": SCOPE,
    "SharedTile": [
        *TILE, "dtype", "store(self, value)",
        "allocate(scope, shape, dtype, *, copies=1, transposed=False, reusable=False)",
        "allocate_for(scope, source, copies, reusable)",
    ],
    "SimulationError": [],
    "Span": ["indices", "size", "start", "stop"],
    "Stream": ["release(self)", "take(self)"],
    "Target": ["is_gpu", "lanes", "multiprocessors", "name", "overlaps_products", "registers", "shared_bytes", "simulated",
               "operand_dtype(self, *given)"],
    "TargetError": [],
    "Tile": TILE,
}

# Each script's arguments, with their defaults as text.
FLAGS = {
    "train": {"--text": None, "--mixer": None, "--baseline": "False", "--steps": "200", "--layers": None, "--width": None, "--heads": None,
              "--length": None, "--batch": None, "--seed": None, "--rate": None, "--devices": "1", "--checkpoint": None, "--every": "100",
              "--prompt": "The ", "--generate": "200", "--losses": None},
    "generate": {"prompt": "Why is the sky blue?", "--model": None, "--tokens": "60", "--temperature": "0.0", "--seed": "0"},
    "compare_logits": {"--model": None},
    "benchmarks.__main__": {"cases": "[]", "--out": "benchmark-results"},
}

VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def name_of(entry):
    return entry.partition("(")[0]


def signature_of(entry):
    return inspect.signature(eval(f"lambda {entry.partition('(')[2][:-1]}: None", {"dtypes": dtypes}))


def broken_calls(released, now):
    """What a call that `released` accepted could meet with `now`."""
    problems, current, matched = [], list(now.parameters.values()), set()
    for position, old in enumerate(released.parameters.values()):
        if old.kind is Parameter.KEYWORD_ONLY:
            new = now.parameters.get(old.name)
        elif old.kind is Parameter.VAR_KEYWORD:
            new = current[-1] if current else None
        else:
            new = current[position] if position < len(current) else None
        kinds = (old.kind,) if old.kind in VARIADIC else (old.kind, Parameter.POSITIONAL_OR_KEYWORD)
        is_named = old.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if new is None or new.kind not in kinds or (is_named and new.name != old.name):
            problems.append(f"{old.name} is gone or has moved")
            continue
        matched.add(new.name)
        if old.default is not Parameter.empty and (type(new.default), new.default) != (type(old.default), old.default):
            problems.append(f"{old.name} has another default")
    added = [new for new in current if new.name not in matched and new.kind not in VARIADIC]
    return problems + [f"{new.name} is new and has no default" for new in added if new.default is Parameter.empty]


@pytest.mark.parametrize("module, entries", [(tinytk, FUNCTIONS + CONSTRUCTORS), (tinytk.kernels, OPS)], ids=["language", "ops"])
def test_functions_and_constructors(module, entries):
    assert not {name_of(entry) for entry in entries} - set(module.__all__)
    for entry in entries:
        assert not broken_calls(signature_of(entry), inspect.signature(getattr(module, name_of(entry)))), entry


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    assert name in tinytk.__all__
    kind = getattr(tinytk, name)
    fields = {field for base in kind.__mro__ for field in inspect.get_annotations(base)}
    for entry in MEMBERS[name]:
        if "(" in entry:
            assert not broken_calls(signature_of(entry), inspect.signature(getattr(kind, name_of(entry)))), entry
        else:
            assert entry in fields or not callable(getattr(kind, entry)), entry


def test_errors_are_caught_as_they_were():
    assert issubclass(tinytk.SimulationError, tinytk.KernelError) and issubclass(tinytk.KernelError, Exception)
    assert issubclass(tinytk.TargetError, RuntimeError) and str(tinytk.TargetError("why")) == "why"
    assert tinytk.KernelError("why").where.file == __file__


@pytest.mark.parametrize("script", FLAGS)
def test_flags(script, monkeypatch):
    class Parsed(Exception):
        pass

    def parse_args(parser):
        raise Parsed(parser.parse_known_args([])[0], parser.format_usage())

    for only_for_comparing in "torch", "transformers":
        monkeypatch.setitem(sys.modules, only_for_comparing, mock.Mock())
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_args)
    with pytest.raises(Parsed) as stopped:
        importlib.import_module(script).main()
    defaults, usage = stopped.value.args
    for flag, default in FLAGS[script].items():
        found = getattr(defaults, flag.removeprefix("--"))
        assert flag in usage.replace("[", " ").replace("]", " ").split()
        assert (None if found is None else str(found)) == default, flag


@pytest.mark.parametrize("now, fits", [
    ("f(a, b=1, *, c=2)", True), ("f(a=0, b=1, d=3, *, e=4, c=2)", True), ("f(a, b=1, c=2)", True),
    ("f(x, b=1, *, c=2)", False), ("f(a, /, b=1, *, c=2)", False), ("f(a, d=3, b=1, *, c=2)", False), ("f(a, *, b=1, c=2)", False),
    ("f(a, b=True, *, c=2)", False), ("f(a, b, *, c=2)", False), ("f(a, b=1)", False), ("f(a, b=1, *, c=2, d)", False)])
def test_the_comparison_itself(now, fits):
    assert (not broken_calls(signature_of("f(a, b=1, *, c=2)"), signature_of(now))) == fits
