"""The options of attention that are compiled in."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

import tinytk as tk

from .sweeps import LOG2_E

FARTHEST = 2**29  # positions and windows are held within this, so that their sums fit in 32 bits
SCORE, BATCH, HEAD, ROW, COL = range(5)  # the arguments of `score_mod`; `mask_mod` has all but the first


def is_bias(mask: Tensor | tk.Global | None) -> bool:
    return mask is not None and mask.dtype != dtypes.bool


def is_bool_mask(mask: Tensor | tk.Global | None) -> bool:
    return mask is not None and mask.dtype == dtypes.bool


@functools.cache
def capped_at(cap: float) -> tk.Inlined:
    return tk.inline(lambda score: tk.tanh(score * (1 / cap)) * cap, dtypes.float32, score=dtypes.float32)[0]


@dataclass(frozen=True)
class Scoring:
    """The options that are compiled in. A query at position p sees the keys from p - left to p + right."""

    scale: float
    left: int | None = None  # None is no limit
    right: int | None = None  # causality is 0
    softcap: tk.Inlined | None = None  # applied before the bias
    score_mod: tk.Inlined | None = None  # and this after it
    mask_mod: tk.Inlined | None = None
    dropout: float = 0.0
    deterministic: bool = False
    key_dtype: DType | None = None  # what queries and keys are rounded to, if not the usual
    tf32: bool = False  # every product keeps float32's range, and 10 bits of fraction
    shared_position: bool = False  # the rows are the heads of one query, not consecutive queries
    sees_last_key: bool = False  # some query is sure to, so the keys need no edge but their tensor's
    ends_on_diagonal: bool = False  # the last query's limit is the last key, so no query's lies beyond it
    values_in_keys: bool = False  # v is the first columns of k, so only k is loaded

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0

    @property
    def is_triangular(self) -> bool:
        return self.right is not None and self.left is None

    @property
    def has_hooks(self) -> bool:
        return self.score_mod is not None or self.mask_mod is not None

    def factor(self, mask: Tensor | tk.Global | None) -> float:
        """exp2(factor * logit) is a weight. Where it can, the scale waits to be fused with that multiplication."""
        return LOG2_E * self.deferred_scale(mask)

    def deferred_scale(self, mask: Tensor | tk.Global | None) -> float:
        """The part of the scale that is left out of the logits. It is positive, so that their order holds."""
        can_wait = abs(self.scale) > 1e-20 and self.softcap is None and not self.is_shifted(mask)
        return abs(self.scale) if can_wait else 1.0

    def is_shifted(self, mask: Tensor | tk.Global | None) -> bool:
        """Whether a product of 0, as of tokens that do not exist, may become any logit."""
        return self.score_mod is not None or is_bias(mask)

    def is_heavy(self, mask: Tensor | tk.Global | None) -> bool:
        """Whether a block of scores needs a second tile of registers."""
        is_curved = self.score_mod is not None and self.score_mod.derivative(SCORE).uses(SCORE)
        return mask is not None or self.softcap is not None or is_curved or self.dropout > 0
