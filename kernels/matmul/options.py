"""matmul with fp8 operands, a bias or an epilogue: the op that has their gradients, and the checks of the scales."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from ..checks import FP8, check_tensors, concrete
from ..closed import gradient_outputs
from ..sizes import Size, ceildiv, largest
from .fp8 import BLOCK, Scaled, Scaling, Sharing, along_depth, quantized, sharing_for
from .fused import Extras, Form, Results, epilogue_backward, finished_product
from .launches import is_row_major
from .products import loadable_operands, multiply, product_gradients, transposed
from .tiles import Problem, fallbacks, fp8_tiles, schedule_for


class Options(NamedTuple):
    dtype: DType  # of the result
    sharings: tuple[Sharing, Sharing] = (Sharing(), Sharing())  # of the scales that were given
    fp8: Scaling | None = None  # how operands of more bits are to be scaled
    epilogue: tk.Inlined | None = None
    fast_sums: bool = False


class _Saved(NamedTuple):
    a: Tensor
    b: Tensor
    extras: Extras[Tensor]
    before_epilogue: Tensor | None


def checked_scales(name: str, scales: Tensor | None, shape: tuple[Size, ...]) -> tuple[Tensor | None, Sharing]:
    """As a matrix, for an operand of this `shape` with the summed axis last. Leading axes count as rows."""
    if scales is None:
        return None, Sharing()
    check_tensors(**{name: scales})
    if scales.numel() == 1:
        return concrete(scales).reshape(1, 1), Sharing()
    *batches, rows, depth = shape
    along = {ceildiv(depth, BLOCK): BLOCK, 1: None}
    down = {(*batches, ceildiv(rows, BLOCK)): BLOCK} if not batches or rows % BLOCK == 0 else {}
    down[*batches, rows] = 1
    given = scales.shape if name == "scale_a" else scales.shape[::-1]
    if given[:-1] not in down or given[-1] not in along:
        raise ValueError(
            f"{name} must have one element, or else the axes of its operand, with one entry for each row or each "
            f"{BLOCK} rows, and along the sum one entry or one for each {BLOCK}; got {scales.shape}"
        )
    matrix = concrete(scales if name == "scale_a" else scales.T)
    return matrix.reshape(math.prod(given[:-1]), given[-1]), Sharing(down[given[:-1]], along[given[-1]])


def inlined_epilogue(epilogue: Callable[..., Any], rank: int) -> tuple[tk.Inlined, tuple[Tensor, ...]]:
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function or None, got {type(epilogue).__name__}")
    indices = [*(f"batch{axis}" for axis in range(rank - 2)), "row", "col"]
    return tk.inline(epilogue, dtypes.float32, x=dtypes.float32, **dict.fromkeys(indices, dtypes.int32))


@tk.op
def finished_matmul(a: Tensor, b: Tensor, extras: Extras[Tensor], *, options: Options) -> tuple[Tensor, _Saved]:
    """The operands have the same batches, or b has none. With fp8, neither has."""
    shape, epilogue = (*a.shape[:-1], b.shape[-1]), options.epilogue
    keeps_input = epilogue is not None and _gradients_need_input(epilogue, len(extras.closed))
    kept_dtype = dtypes.float32 if options.dtype == dtypes.float16 else options.dtype  # a sum may be out of range
    outputs = Results(tk.Output(shape, options.dtype), tk.Output(shape, kept_dtype) if keeps_input else None)
    if options.fp8 is not None:
        found = _quantized_product(outputs, a, b, extras, options)
    elif a.dtype in FP8:
        found = _fp8_product(outputs, Scaled(a, extras.scale_a), Scaled(b.T, extras.scale_b), extras, options)
    else:
        target = tk.target_for(a.device or b.device)
        dtype = target.operand_dtype(a.dtype, b.dtype)
        tiles = fallbacks(target, schedule_for(target, _problem(a, b), "rows", False).tile)
        form = Form((dtype, dtype), options.sharings, epilogue)
        (found,) = finished_product(outputs, *loadable_operands(a, b, dtype), extras, form=form, tiles=tuple(tiles))
    return found.c, _Saved(a, b, extras, found.before_epilogue)


@finished_matmul.gradient
def _gradients(dc: Tensor, saved: _Saved, *, options: Options) -> dict[str, Any]:
    a, b, extras, before = saved
    if a.dtype in FP8:
        raise ValueError(
            "matmul has no gradient with fp8 operands. Pass them unquantized, with fp8='row' or the like, "
            "or detach() the result"
        )
    dc = dc.cast(options.dtype)
    closed: tuple[Any, ...] = ()
    if (epilogue := options.epilogue) is not None:

        def through_epilogue(output: tk.Output, tensor: int | None) -> Tensor:
            found: Tensor = epilogue_backward(output, dc, before, extras.closed, epilogue=epilogue, tensor=tensor)[0]
            return found

        outputs = enumerate(gradient_outputs(epilogue, extras.closed))
        closed = tuple(output and through_epilogue(output, slot)[0, 0] for slot, output in outputs)
        dc = dc if epilogue.derivative(0).constant == 1 else through_epilogue(tk.Output(dc.shape, dc.dtype), None)
    grads = Extras(bias=None if extras.bias is None else _column_sums(dc), closed=closed)
    if options.fp8 is None:
        return {**product_gradients(dc, a, b, "rows"), "extras": grads}
    da, db = (
        _quantized_product(
            Results(tk.Output(like.shape, like.dtype)), *operands, Extras(), Options(like.dtype, fp8=options.fp8)
        ).c
        for like, operands in ((a, (dc, b.T)), (b, (a.T, dc)))
    )
    return {"a": da, "b": db, "extras": grads}


def _gradients_need_input(epilogue: tk.Inlined, tensors: int) -> bool:
    reads = [read for slot in range(tensors) for read in epilogue.reads(slot)]
    used = [epilogue.derivative(0), *(each for read in reads for each in (read.derivative, *read.indices))]
    return any(each.uses(0) for each in used)


def _column_sums(dc: Tensor) -> Tensor:
    """As a product, so that its order is fixed."""
    ones = Tensor.ones(*dc.shape[:-2], 1, dc.shape[-2], dtype=dc.dtype, buffer=False)
    dtype = tk.target_for(dc.device).operand_dtype(dc.dtype)
    rank = dc.ndim if isinstance(dc.device, tuple) else 2
    sums = multiply(ones, dc, operand_dtype=dtype, dtype=dtypes.float32, rank=rank, tokens="depth", is_gradient=True)
    return sums.sum(tuple(range(rank - 1)))


def _quantized_product(
    outputs: Results[tk.Output], a: Tensor, b: Tensor, extras: Extras[Tensor], options: Options
) -> Results[Tensor]:
    assert options.fp8 is not None
    sharings = sharing_for(options.fp8, is_weight=False), sharing_for(options.fp8, is_weight=True)
    left, right = quantized(a, sharings[0]), quantized(transposed(b), sharings[1])
    return _fp8_product(outputs, left, right, extras, options._replace(sharings=sharings))


def _fp8_product(
    outputs: Results[tk.Output], left: Scaled[Tensor], right: Scaled[Tensor], extras: Extras[Tensor], options: Options
) -> Results[Tensor]:
    """left @ right.T. A GPU without fp8 products multiplies in float16, which loses nothing."""
    a, b = left.values, right.values.T
    target = tk.target_for(a.device or b.device)
    if is_native := a.dtype in target.native_operands:
        a, b = along_depth(a), along_depth(b.T).T
    else:
        a, b = loadable_operands(a, b, target.operand_dtype(dtypes.float16))
    kinds = (a.dtype, b.dtype) if is_native else (target.operand_dtype(dtypes.float16),) * 2
    form = Form(kinds, options.sharings, options.epilogue, options.fast_sums)
    tiles = tuple(fp8_tiles(target, _problem(a, b), in_blocks=form.is_in_blocks, fast_sums=form.fast_sums))
    scaled = extras._replace(scale_a=left.scales, scale_b=right.scales)
    found: Results[Tensor] = finished_product(outputs, a, b, scaled, form=form, tiles=tiles)[0]
    return found


def _problem(a: Tensor, b: Tensor) -> Problem:
    *batches, rows, depth = a.max_shape
    return Problem(math.prod(batches), rows, largest(b.shape[-1]), depth, is_row_major=is_row_major(b))
