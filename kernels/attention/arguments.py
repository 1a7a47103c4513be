"""Checks flash_attention's arguments, and puts each in the one form that the kernels take."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tinygrad import Tensor, UOp, dtypes

import tinytk as tk

from ..checks import FP8, LARGEST_FACTOR, as_int32, check_head_dim, check_shape, check_tensors, concrete, int_tensor
from ..packing import check_cu_seqlens
from .scoring import FARTHEST, Scoring, capped_at
from .tensors import Closed, Descales, Inputs, Numbering, key_count
from .tiles import WIDEST_USUAL_HEAD, least_shared_bytes, widest_head

_PAGE_UNIT = 16  # rows
_WIDEST_KEY, _WIDEST_VALUE = 576, 512


def heads_first(q: Tensor, k: Tensor, v: Tensor, head_first: bool, *, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    check_tensors(FP8, q=q, k=k, v=v)
    given = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if paged and not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"with block_table, q, k and v must all have 4 axes; {given}")
    if q.ndim not in (3, 4) or k.ndim != q.ndim or v.ndim != q.ndim:
        raise ValueError(f"q, k and v must all have 4 axes, or all 3 (no batch); {given}")
    q, k, v = (concrete(x if x.ndim == 4 else x.unsqueeze(0)) for x in (q, k, v))
    if not head_first:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    given += f", read as {'[batch, heads, time, dim]' if head_first else '[batch, time, heads, dim]'}"
    if not all(isinstance(x.shape[axis], int) for x in (q, k, v) for axis in (0, 1, 3)):
        raise ValueError(f"only the lengths of q, k and v may be symbolic; {given}")
    batch, heads, _, dim = q.max_shape
    key_batch, key_heads, _, key_dim = k.max_shape
    if key_batch != batch and not paged:
        raise ValueError(f"k must have q's batch size; {given}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have k's {'pages' if paged else 'batch size'}, heads and length; {given}")
    if key_dim != dim:
        raise ValueError(f"k must have q's head dim; {given}")
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"k's heads must divide q's; {given}")
    check_head_dim("q", dim, _WIDEST_KEY)
    check_head_dim("v", v.max_shape[3], _WIDEST_VALUE)
    return (q, _as_pool(k, given), _as_pool(v, given)) if paged else (q, k, v)


def _as_pool(pages: Tensor, given: str) -> Tensor:
    """[1, heads, pages, page, dim]. Sharding by batch then leaves every device all the pages."""
    page_size = pages.shape[2]
    if not isinstance(page_size, int) or page_size == 0 or page_size % _PAGE_UNIT:
        raise ValueError(
            f"with block_table, a page of k and v must be a positive multiple of {_PAGE_UNIT} rows, "
            f"not {page_size}; {given}"
        )
    if isinstance(pages.device, tuple) and pages.uop.axis not in (None, 1):
        raise ValueError(f"with block_table, k and v must be sharded by head, or be whole on every device; {given}")
    return pages.transpose(0, 1).unsqueeze(0)


def block_table(given: object, q: Tensor, k: Tensor, cu_seqlens: object) -> Tensor | None:
    """[batch, 1, pages of a sequence], so that every head has the same."""
    if given is None:
        return None
    if not isinstance(given, Tensor) or not dtypes.is_int(given.dtype):
        kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
        raise TypeError(f"block_table must be an int Tensor, got {kind}")
    if given.ndim != 2 or not isinstance(given.shape[0], int) or given.shape[0] != q.shape[0]:
        raise ValueError(
            f"block_table must have the shape [batch, pages] with q's batch size {q.shape[0]}, got {given.shape}"
        )
    if given.max_shape[1] * k.max_shape[3] > FARTHEST:
        raise ValueError(
            f"block_table must cover at most {FARTHEST} keys, got {given.max_shape[1]} pages of {k.shape[3]}"
        )
    if cu_seqlens is not None:
        raise ValueError("block_table has a row for each sequence of the batch, so cu_seqlens must be None")
    return as_int32(given).unsqueeze(1)


def check_differentiable(inputs: Inputs[Tensor], table: Tensor | None) -> None:
    if table is not None:
        raise ValueError(
            "flash_attention has no gradient with block_table. Pass k and v unpaged, or detach() the result"
        )
    if any(x.dtype in FP8 for x in (inputs.q, inputs.k, inputs.v)):
        raise ValueError("flash_attention has no gradient with fp8 inputs. Cast them, or detach() the result")
    if widest_head(inputs.k, inputs.v) > _WIDEST_VALUE:
        raise ValueError(
            f"flash_attention has a gradient only for head dims up to {_WIDEST_VALUE}, "
            f"got {inputs.q.shape[3]} for q and {inputs.v.shape[3]} for v"
        )


def values_in_keys(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether one load of latent heads serves both products. It takes the tensors as the caller gave them."""
    if widest_head(k, v) <= WIDEST_USUAL_HEAD:
        return False
    target = tk.target_for(q.device)
    rounded_alike = target.operand_dtype(q.dtype, k.dtype) == target.operand_dtype(v.dtype)
    return rounded_alike and k.dtype not in FP8 and v.uop is k[..., : v.shape[-1]].uop


def check_heads_fit(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> None:
    if widest_head(k, v) <= WIDEST_USUAL_HEAD:
        return
    target = tk.target_for(q.device)
    needed = least_shared_bytes(q, k) if scoring.values_in_keys else least_shared_bytes(q, k, v)
    if target.is_gpu and needed > target.shared_bytes:
        raise ValueError(
            f"head dims of {k.shape[-1]} for k and {v.shape[-1]} for v need {needed} bytes of shared memory, and "
            f"{target.name} has {target.shared_bytes}. They fit if v is k[..., :n], with q and k of one dtype"
        )


def mask(given: Tensor | None, q: Tensor, k: Tensor, table: Tensor | None = None) -> Tensor | None:
    if given is None:
        return None
    check_tensors((dtypes.bool,), attn_mask=given)
    shape = (1,) * (4 - given.ndim) + given.shape
    scores = (*q.shape[:3], key_count(k, table))
    if given.ndim > 4 or any(size not in (1, full) for size, full in zip(shape, scores, strict=True)):
        raise ValueError(f"attn_mask must broadcast to [batch, heads, queries, keys] = {scores}, got {given.shape}")
    return concrete(given).reshape(shape)


def packing(cu_seqlens: object, cu_seqlens_k: object, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    batch = q.max_shape[0]
    if cu_seqlens_k is None:
        return check_cu_seqlens(cu_seqlens, batch, k.max_shape[2], q), None
    of_queries = check_cu_seqlens(cu_seqlens, batch, q.max_shape[2], q)
    of_keys = check_cu_seqlens(cu_seqlens_k, batch, k.max_shape[2], q, name="cu_seqlens_k")
    if of_queries is None or of_keys is None or of_queries.shape != of_keys.shape:
        entries = "none" if of_queries is None else of_queries.shape[0]
        raise ValueError(f"cu_seqlens_k needs a cu_seqlens with as many entries, for the queries; it has {entries}")
    return of_queries, of_keys


def hooks(
    score_mod: Callable[..., Any] | None, mask_mod: Callable[..., Any] | None
) -> tuple[tk.Inlined | None, tk.Inlined | None, Closed[Tensor] | None]:
    places = dict.fromkeys(("batch", "head", "row", "col"), dtypes.int32)
    for name, hook in ("score_mod", score_mod), ("mask_mod", mask_mod):
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function or None, got {type(hook).__name__}")
    none: tuple[None, tuple[Tensor, ...]] = None, ()
    score, by_score = (
        none if score_mod is None else tk.inline(score_mod, dtypes.float32, score=dtypes.float32, **places)
    )
    mask, by_mask = none if mask_mod is None else tk.inline(mask_mod, dtypes.bool, **places)
    return score, mask, Closed(by_score, by_mask) if by_score or by_mask else None


def numbering(*tensors: Tensor) -> Numbering[Tensor] | None:
    if (device := next((x.device for x in tensors if isinstance(x.device, tuple)), None)) is None:
        return None
    batches, heads = (list(range(size)) for size in tensors[0].max_shape[:2])
    return Numbering(*(Tensor(x, dtype=dtypes.int32).to(device) for x in ([[n] for n in batches], [heads])))


def descales(inputs: Inputs[Tensor], given: Descales[Tensor]) -> Descales[Tensor] | None:
    full = inputs.q.shape[0], inputs.k.shape[1]
    found: list[Tensor | None] = []
    for name, x, descale in zip(given._fields, (inputs.q, inputs.k, inputs.v), given, strict=True):
        if descale is not None:
            check_tensors(**{f"{name}_descale": descale})
            if x.dtype not in FP8:
                raise ValueError(f"{name}_descale is for an fp8 {name}")
            shape = (1,) * (2 - descale.ndim) + descale.shape
            if descale.ndim > 2 or any(size not in (1, whole) for size, whole in zip(shape, full, strict=True)):
                raise ValueError(f"{name}_descale must broadcast to [batch, key heads] = {full}, got {descale.shape}")
        found.append(None if descale is None else concrete(descale).reshape(shape))
    return Descales(*found) if any(x is not None for x in found) else None


def q_offset(given: object, q: Tensor, key_bounds: Tensor | None = None) -> Tensor | None:
    """[sequences or 1, 1]. Any offset but 0 is a run-time value, so that a growing cache never recompiles."""
    if isinstance(given, numbers.Integral) and not isinstance(given, bool):
        if abs(int(given)) > FARTHEST:
            raise ValueError(f"q_offset must be within {FARTHEST} of 0, got {given}")
        return int_tensor([[int(given)]], q) if given else None
    if not isinstance(given, UOp | Tensor) or not dtypes.is_int(given.dtype):
        kind = getattr(given, "dtype", type(given).__name__)
        raise TypeError(f"q_offset must be an int, a bound Variable or an int Tensor, got {kind}")
    count = q.shape[0] if key_bounds is None else key_bounds.shape[0] - 1
    if given.shape not in ((), (1,), (count,)):
        owners = f"the batch's {count}" if key_bounds is None else f"the {count} sequences"
        raise ValueError(f"q_offset must have one entry, or one for each of {owners}; got shape {given.shape}")
    offsets = Tensor(given) if isinstance(given, UOp) else given
    return as_int32(offsets).reshape(given.numel(), 1)


def window(given: tuple[int | None, int | None] | None) -> tuple[int | None, int | None]:
    if given is None:
        return None, None
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if not is_pair or not all(side is None or isinstance(side, numbers.Integral) for side in given):
        raise TypeError(f"window must be (left, right), each an int or None, got {given!r}")
    if any(side is not None and side < 0 for side in given):
        raise ValueError(f"window's sides must be at least 0, and None for no limit; got {given!r}")
    left, right = (None if side is None or side > FARTHEST else int(side) for side in given)
    return left, right


def with_known_ends(scoring: Scoring, q: Tensor, k: Tensor) -> Scoring:
    """For one sequence whose first query stands at position 0."""
    if scoring.right is None:
        return replace(scoring, sees_last_key=True)
    excess = scoring.right + (0 if q.shape[2] is k.shape[2] else q.shape[2] - k.shape[2])
    if not isinstance(excess, int):
        return scoring
    return replace(scoring, sees_last_key=excess >= 0, ends_on_diagonal=excess == 0)


def _number(name: str, given: object) -> float:
    if not isinstance(given, numbers.Real) or isinstance(given, bool):
        raise TypeError(f"{name} must be a Python number, got {type(given).__name__}")
    return float(given)


def softcap(given: float | None) -> tk.Inlined | None:
    if given is not None and not 1 / LARGEST_FACTOR <= _number("softcap", given) <= LARGEST_FACTOR:
        raise ValueError(f"softcap must be positive and finite in float32, or None for no cap; got {given}")
    return None if given is None else capped_at(float(given))


def dropout(given: float) -> float:
    if not 0 <= _number("dropout_p", given) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {given}")
    return float(given)


def seeds(q: Tensor) -> Tensor:
    """[batch, heads], from tinygrad's own generator, so that manual_seed and TinyJit treat them as any other."""
    if isinstance(q.device, tuple):
        return Tensor.rand(*q.shape[:2], device=q.device[0], dtype=dtypes.float32).to(q.device)
    return Tensor.rand(*q.shape[:2], device=q.device, dtype=dtypes.float32)


def sinks(given: Tensor | None, heads: int) -> Tensor | None:
    if given is None:
        return None
    check_tensors(sinks=given)
    check_shape("sinks", given, (heads,), "[heads]")
    return concrete(given).reshape(1, heads)
