"""A `mask_mod` whose blocks are sorted once, for many calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes

from . import arguments
from .scoring import Scoring, is_bias
from .skipping import FEW_QUERIES, with_visits
from .tensors import Inputs


class SortedBlocks(NamedTuple):
    sizes: tuple[int, int, int, int]
    by_queries: Tensor | None
    by_keys: Tensor | None

    def given_to(self, inputs: Inputs[Tensor], scoring: Scoring) -> Inputs[Tensor]:
        """For plain sequences. If anything else moves or hides scores, the call must sort the blocks itself."""
        has_bool_mask = inputs.mask is not None and not is_bias(inputs.mask)
        if has_bool_mask or inputs.q_offset is not None or (scoring.left, scoring.right) != (None, None):
            return inputs
        if (sizes := (*inputs.q.shape[:3], inputs.k.shape[2])) != self.sizes:
            raise ValueError(f"the BlockMask is for (batch, heads, queries, keys) = {self.sizes}, not {sizes}")
        is_decode = self.sizes[2] <= FEW_QUERIES  # which may take a group's heads as its rows
        if is_decode or self.by_queries is None or self.by_queries.device != inputs.q.device:
            return inputs
        return inputs._replace(visits=self.by_queries, key_visits=self.by_keys)


class BlockMask:
    """Stands for `mask_mod` in calls of these sizes, which then skip blocks without sorting them again.

    It describes the Tensors that `mask_mod` reads as they are now. Make another when their contents change.
    """

    def __init__(
        self, mask_mod: Callable[..., Any], batch: int, heads: int, queries: int, keys: int, device: str | None = None
    ):
        sizes = batch, heads, queries, keys
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"batch, heads, queries and keys must be positive ints, got {sizes}")
        if not callable(mask_mod):
            raise TypeError(f"mask_mod must be a function, got {type(mask_mod).__name__}")
        _, inlined, closed = arguments.hooks(None, mask_mod)
        unread = Tensor.empty(1, 1, 1, 1, dtype=dtypes.bfloat16, device=device)
        q, k = (unread.expand(batch, heads, tokens, 1) for tokens in (queries, keys))
        inputs, scoring = Inputs(q, k, k, closed=closed), Scoring(1.0, mask_mod=inlined)
        lists = (with_visits(inputs, None, None, scoring, by_keys=by_keys).visits for by_keys in (False, True))
        self._mask_mod, self._blocks = mask_mod, SortedBlocks(sizes, *lists)

    def __call__(self, *places: Any) -> Any:
        return self._mask_mod(*places)
