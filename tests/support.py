"""What the tests share: targets to run on, tensors to and from numpy, and the comparison of an op with its reference."""
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import autograd
import autograd.numpy as anp
import numpy as np

import tinytk as tk
from tinytk.bridge import program
from tinytk.sim.numbers import narrow, widen

# isort: split
from tinygrad import Context, Device, Tensor, UOp, dtypes
from tinygrad.engine.realize import compile_linear, run_linear
from tinygrad.uop.ops import Ops

ROOT = Path(__file__).parents[1]
BF16, F16, F32 = dtypes.bfloat16, dtypes.float16, dtypes.float32
LIMITS = {BF16: 1e-2, F16: 2e-3, F32: 1e-2}  # of an output's relative error, and twice that for a gradient; GPUs round float32 operands
SIMULATED = ["sim:sm_90", "sim:sm_80", "sim:sm_86-nv", "sim:gfx942", "sim:gfx950", "sim:gfx1100", "sim:gfx1201"]  # the other targets trace as one of these does


def _gpu_runs():
    """On Hopper, the path of the other NVIDIA cards runs too."""
    with contextlib.suppress(tk.TargetError):
        if (target := tk.target_for(None)).is_gpu and not target.simulated:
            return ["gpu", "gpu:sm_80"] if target.name == "sm_90" else ["gpu"]
    return []


GPU_DEVICE, GPU = Device.DEFAULT, _gpu_runs()
RUNS = ["cpu", *SIMULATED, *GPU]


@contextlib.contextmanager
def running_on(run):
    on_gpu = run.startswith("gpu")
    with Context(DEV=GPU_DEVICE if on_gpu else "CPU"), contextlib.nullcontext() if run == "gpu" else tk.use_target(run.removeprefix("gpu:")):
        yield


def run_python(*arguments, cwd=ROOT, path=ROOT):
    search = os.pathsep.join(filter(None, [str(path), *(p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(p) != ROOT)]))
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True)


def randn(*shape, seed=None):
    randn.calls = getattr(randn, "calls", 0) + 1
    return np.random.default_rng(randn.calls if seed is None else seed).standard_normal(shape)


def rounded(array, dtype):
    """The float64 values that a tensor of `dtype` would hold."""
    single = np.ascontiguousarray(array, np.float32).reshape(np.shape(array))
    with np.errstate(over="ignore"):
        return (single if dtype == F32 else widen(narrow(single, dtype), dtype)).astype(np.float64)


def tensor(array, dtype=F32):
    """Without running a kernel, since each costs a compilation. Arrays of ints and bools keep their kind."""
    array = np.asarray(array)
    if array.dtype.kind != "f":
        return Tensor(array if array.dtype == bool else array.astype(np.int32)).realize()
    result, single = Tensor.empty(array.shape, dtype=dtype), np.ascontiguousarray(array, np.float32).ravel()
    if array.size:
        buffer = result.uop.base.buffer.ensure_allocated()
        buffer.allocator._copyin(buffer._buf, (single if dtype == F32 else narrow(single, dtype).astype(np.uint16)).data.cast("B"))
    return result


def array(x):
    if x.device is None:  # tinygrad would compute a constant on the CPU, which a GPU machine may have no compiler for
        x = x.clone()
    if not dtypes.is_float(x.dtype):
        return x.numpy()
    if x.dtype != BF16 or 0 in x.shape:
        return x.float().numpy().astype(np.float64) if x.dtype == BF16 else x.numpy().astype(np.float64)
    return widen(np.frombuffer(x._buffer().as_memoryview(), np.uint16), BF16).reshape(x.shape).astype(np.float64)


def error(got, want):
    """Relative, in the 2-norm; absolute where the right answer is about zero. Infinities must match, and NaN never passes."""
    got = array(got) if isinstance(got, Tensor) else got
    assert got.shape == want.shape
    finite = np.isfinite(want)
    if np.isnan(got).any() or not np.array_equal(got[~finite], want[~finite]):
        return np.inf
    return np.linalg.norm(got[finite] - want[finite]) / max(np.linalg.norm(want[finite]), 1e-2 * np.sqrt(want.size), 1e-30)


def check_op(op, reference, inputs, dtype=BF16, *, dtypes_of=None, limit=None, gradient_size=1.0, **options):
    """Compares the outputs of `op(**inputs, **options)`, and every float input's gradient, with `reference` in float64.

    `inputs` are numpy arrays. Both may return a tuple, in which None is skipped. Returns the op's outputs and its gradients by name.
    """
    kinds = {name: (dtypes_of or {}).get(name, dtype) for name, x in inputs.items() if x.dtype.kind == "f"}
    exact = inputs | {name: rounded(inputs[name], kind) for name, kind in kinds.items()}
    tensors = {name: tensor(x, kinds.get(name)) for name, x in exact.items()}
    limit = limit or max(LIMITS[kind] for kind in (dtype, *(kind for kind in kinds.values() if kind != F32)))

    def present(result):
        return [x for x in (result if isinstance(result, tuple) else (result,)) if x is not None]

    def wanted(floats):
        return present(reference(anp, **(exact | dict(floats.items())), **options))

    got, floats = present(op(**tensors, **options)), {name: exact[name] for name in kinds}
    assert got[0].dtype == next(iter(kinds.values()))
    weights = [rounded(randn(*y.shape, seed=i) * gradient_size, y.dtype) for i, y in enumerate(got)]
    if len(got) == 1:
        grads = got[0].gradient(*(tensors[name] for name in kinds), gradient=tensor(weights[0], got[0].dtype))
    else:
        grads = sum((y.float() * tensor(w)).sum() for y, w in zip(got, weights, strict=True)).gradient(*(tensors[name] for name in kinds))
    Tensor.realize(*got, *grads)
    with np.errstate(all="ignore"):
        want = wanted(floats)
        want_grads = autograd.grad(lambda floats: sum(anp.sum(y * w) for y, w in zip(wanted(floats), weights, strict=True)))(floats)
    errors = {f"output {i}": error(y, w) / limit for i, (y, w) in enumerate(zip(got, want, strict=True))}
    for (name, kind), g in zip(kinds.items(), grads, strict=True):
        assert g.dtype == kind
        errors[f"d{name}"] = error(array(g) / gradient_size, want_grads[name] / gradient_size) / (2 * limit)
    assert max(errors.values()) <= 1, f"errors, as shares of their limits: {errors}"
    return got, dict(zip(kinds, grads, strict=True))


def launched(target_name, call):
    """The kernel, buffers and numbers of each launch that `call()` would make on a target. Nothing is compiled or run."""
    found = []

    def record(kernel, device, buffers, numbers, *_):
        found.append((kernel, buffers, numbers))
        return UOp.sink().call(*buffers)

    with Context(DEV="NULL"), tk.use_target(target_name), mock.patch.object(program, "launch", record):
        call()
    return found


def traced(target_name, call):
    return list(dict.fromkeys(kernel for kernel, _, _ in launched(target_name, call)))


def exactly(values):
    """A tensor of the array's own dtype."""
    return Tensor(np.ascontiguousarray(values)).realize()


def computed(function, outputs, *inputs, compiles=False, **options):
    """Runs a kernel on arrays, tensors and numbers. An output is `(shape, dtype)`, or an array to update in place.

    With `compiles`, a simulated kernel must also pass its real target's compiler.
    """
    kernel = function if isinstance(function, tk.Kernel) else tk.kernel(function)
    written = [tk.InPlace(exactly(x)) if isinstance(x, np.ndarray) else tk.Output(*x) for x in (outputs if isinstance(outputs, list) else [outputs])]
    given = [x if not isinstance(x, np.ndarray) else tensor(x) if x.dtype == np.float64 else exactly(x) for x in inputs]
    if (compiles or os.environ.get("COMPILE_ALL")) and tk.target_for(None).simulated:
        assert kernel.resources(*written, *given, **options).registers is not None
    results = [array(x) for x in kernel(*written, *given, **options)]
    return results if isinstance(outputs, list) else results[0]


def kernels_run(*tensors):
    """Realizes the tensors, and returns the names of the kernels and copies that it took."""
    linear, variables = Tensor.linear_with_vars(*tensors)
    linear = compile_linear(linear)
    run_linear(linear, variables)
    return [call.src[0].arg.function_name if call.src[0].op is Ops.PROGRAM else "copy" for call in linear.src]
