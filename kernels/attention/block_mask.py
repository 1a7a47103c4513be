"""A `mask_mod` whose blocks are sorted once, for many calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes

import tinytk as tk

from . import arguments
from .scoring import BATCH, HEAD, Scoring, is_bool_mask
from .skipping import FEW_QUERIES, with_visits
from .tensors import Closed, Inputs


class SortedMask(NamedTuple):
    function: tk.Inlined
    tensors: tuple[Tensor, ...]
    sizes: tuple[int | None, int | None, int, int]  # None for an axis on which the function does not depend
    by_queries: Tensor | None
    by_keys: Tensor | None

    def with_tensors(self, closed: Closed[Tensor] | None) -> Closed[Tensor] | None:
        return (closed or Closed())._replace(mask=self.tensors) if self.tensors else closed

    def with_lists(self, inputs: Inputs[Tensor], scoring: Scoring) -> Inputs[Tensor]:
        """For plain sequences. If anything else moves or hides scores, the call must sort the blocks itself."""
        sizes = *inputs.q.shape[:3], inputs.k.shape[2]
        if inputs.q_offset is not None:
            return inputs
        if any(own is not None and own != given for own, given in zip(self.sizes, sizes, strict=True)):
            raise ValueError(f"the BlockMask is for (batch, heads, queries, keys) = {self.sizes}, not {sizes}")
        is_decode = self.sizes[2] <= FEW_QUERIES  # which may take a group's heads as its rows
        if is_bool_mask(inputs.mask) or is_decode or (scoring.left, scoring.right) != (None, None):
            return inputs
        if self.by_queries is None or self.by_queries.device != inputs.q.device:
            return inputs
        return inputs._replace(visits=self.by_queries, key_visits=self.by_keys)


class BlockMask:
    """Stands for `mask_mod` in calls of these sizes, which then skip blocks without sorting them again.

    `batch` and `heads` may be None if the function ignores them. It keeps copies of the Tensors that the function
    reads, so make another for new contents.
    """

    def __init__(
        self,
        mask_mod: Callable[..., Any],
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
        device: str | None = None,
    ):
        _, function, closed = arguments.hooks(None, mask_mod)
        if function is None:
            raise TypeError("mask_mod must be a function, got None")
        used = function.uses(BATCH - 1), function.uses(HEAD - 1)
        leading = batch if used[0] else 1, heads if used[1] else 1
        if not all(type(size) is int and size > 0 for size in (*leading, queries, keys)):
            raise ValueError(
                "queries and keys must be positive ints, and so must batch and heads if mask_mod uses them; "
                f"got {batch}, {heads}, {queries} and {keys}"
            )
        tensors = tuple(x.detach().clone() for x in closed.mask) if closed else ()
        unread = Tensor.zeros(1, 1, 1, 1, dtype=dtypes.bfloat16, device=device)
        q, k = (unread.expand(*leading, tokens, 1) for tokens in (queries, keys))
        inputs, scoring = Inputs(q, k, k, closed=closed and Closed(mask=tensors)), Scoring(1.0, mask_mod=function)
        lists = (with_visits(inputs, None, None, scoring, by_keys=by_keys).visits for by_keys in (False, True))
        sizes = batch if used[0] else None, heads if used[1] else None, queries, keys
        self._sorted = SortedMask(function, tensors, sizes, *lists)
