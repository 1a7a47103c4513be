"""Argument checks that the ops share. Each error names the argument, what it got and what it needs."""

from __future__ import annotations

import numbers
import reprlib
import warnings

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType
from tinygrad.helpers import all_int

import tinytk as tk

from .sizes import Size

LARGEST_FACTOR = 1e38  # which float32 still holds after a change of base
FLOATS = (dtypes.bfloat16, dtypes.float16, dtypes.float32)
FP8 = (dtypes.fp8e4m3, dtypes.fp8e5m2)
_LAYOUTS = {True: "[batch, heads, time, dim]", False: "[batch, time, heads, dim]"}  # by head_first


def check_tensors(also: tuple[DType, ...] = (), /, **tensors: object) -> None:
    """Each is a float of 16 or 32 bits, or has one of the dtypes in `also`."""
    allowed = [*also, *FLOATS, dtypes.weakfloat]
    in_words = "".join(f"{str(dtype).removeprefix('dtypes.')}, " for dtype in also) + "bfloat16, float16 or float32"
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tinygrad Tensor, got {type(tensor).__name__}")
        if tensor.dtype not in allowed:
            raise TypeError(f"{name} must be {in_words}, got {tensor.dtype}")


def check_only_time_varies(name: str, tensor: Tensor, time_axis: int) -> None:
    if not all_int(tensor.shape[:time_axis] + tensor.shape[time_axis + 1 :]):
        raise ValueError(f"only the length of {name} may be symbolic, got shape {tensor.shape}")


def concrete(tensor: Tensor) -> Tensor:
    """A tensor made only of Python floats has no width yet."""
    return tensor.cast(dtypes.float32) if tensor.dtype == dtypes.weakfloat else tensor


def int_tensor(values: list[int] | list[list[int]], like: Tensor) -> Tensor:
    """contiguous() keeps @function from taking it for a buffer that the user forgot to pass."""
    return Tensor(values, dtype=dtypes.int32, device=like.device).contiguous()


def as_int32(tensor: Tensor) -> Tensor:
    """Wider integers stop at the limits rather than wrap."""
    if tensor.dtype in (dtypes.int64, dtypes.uint32, dtypes.uint64):
        lowest = max(tensor.dtype.min, dtypes.int32.min)
        tensor = tensor.clip(lowest, dtypes.int32.max)
    return tensor.cast(dtypes.int32)


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")


def check_head_dim(name: str, size: int, largest: int = 256) -> None:
    if not 1 <= size <= largest:
        raise ValueError(f"{name} must have a head dim from 1 to {largest}, got {size}")


def scale_or_default(scale: object, key_dim: int) -> float:
    if scale is None:
        return float(key_dim**-0.5)
    if not isinstance(scale, numbers.Real) or isinstance(scale, bool):
        raise TypeError(f"scale must be a Python number or None, got {type(scale).__name__}")
    if not -LARGEST_FACTOR <= scale <= LARGEST_FACTOR:  # type: ignore[operator]
        raise ValueError(f"scale must be finite, and within {LARGEST_FACTOR:.0e} of 0, got {reprlib.repr(scale)}")
    return float(scale)


def warn_if_swapped(heads: int, length: int, head_first: bool) -> None:
    """For a query and keys of one length. Few models have this many heads and run on sequences so much shorter."""
    very_many_heads = heads > 128 and heads > 2 * length
    very_few_tokens = heads >= 64 and length > 1 and heads >= 16 * length
    if very_many_heads or very_few_tokens:
        given = _LAYOUTS[head_first]
        other = _LAYOUTS[not head_first]
        warnings.warn(
            f"read as {given}, the inputs have {heads} heads and {length} tokens. "
            f"If they are {other}, pass head_first={not head_first}",
            stacklevel=3,
        )


def check_shape(name: str, tensor: Tensor, wanted: tuple[Size, ...], meaning: str) -> None:
    if tensor.shape != wanted:
        raise ValueError(f"{name} must have the shape {meaning} = {wanted}, got {tensor.shape}")


def gradient_dtype(target: tk.Target, *given: DType) -> DType:
    """Of backward's operands. A float32 gradient may be of any size, so it must not be rounded to float16."""
    rounded = [dtypes.bfloat16 if dtype == dtypes.float32 else dtype for dtype in given]
    return target.operand_dtype(*rounded)
