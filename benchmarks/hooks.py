"""The recipes of docs/attention.md, written so that tinytk, FlexAttention and the reference all run the same lines."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

T5_REACH = 128
_IMAGE_REACH = 6
_DOCUMENTS = 6  # in each sequence


class Framework(NamedTuple):
    constant: Callable[[NDArray[Any]], Any]
    clamp: Callable[[Any, int, int], Any]
    block_mask: Callable[..., Any] = lambda mask_mod, *_: mask_mod  # also gets the batch, heads, queries and keys


class Setting(NamedTuple):
    """What a recipe may read."""

    clamp: Callable[[Any, int, int], Any]
    constant: Callable[[NDArray[Any]], Any]
    length: int
    slopes: Any
    prefixes: Any
    ids: Any


def alibi(setting: Setting) -> dict[str, Any]:
    slopes = setting.slopes
    return {"score_mod": lambda score, batch, head, row, col: score + slopes[head] * (col - row), "is_causal": True}


def t5(setting: Setting, biases: Any) -> dict[str, Any]:
    clamp = setting.clamp

    def score_mod(score: Any, batch: Any, head: Any, row: Any, col: Any) -> Any:
        return score + biases[head, clamp(col - row, -T5_REACH, T5_REACH) + T5_REACH]

    return {"score_mod": score_mod}


def prefix(setting: Setting) -> dict[str, Any]:
    prefixes = setting.prefixes
    return {"mask_mod": lambda batch, head, row, col: (col < prefixes[batch]) | (col <= row)}


def documents(setting: Setting) -> dict[str, Any]:
    ids = setting.ids
    return {"mask_mod": lambda batch, head, row, col: (ids[batch, row] == ids[batch, col]) & (col <= row)}


def neighbourhood(setting: Setting) -> dict[str, Any]:
    width = math.isqrt(setting.length)  # of the image

    def mask_mod(batch: Any, head: Any, row: Any, col: Any) -> Any:
        return (abs(row // width - col // width) <= _IMAGE_REACH) & (abs(row % width - col % width) <= _IMAGE_REACH)

    return {"mask_mod": mask_mod}


def causal(_: Setting) -> dict[str, Any]:
    return {"mask_mod": causal_mask}


def dense_causal(setting: Setting) -> dict[str, Any]:
    return {"attn_mask": setting.constant(np.tri(setting.length, dtype=bool))}


def causal_mask(batch: Any, head: Any, row: Any, col: Any) -> Any:
    return col <= row


@functools.cache
def setting_for(framework: Framework, batch: int, heads: int, length: int) -> Setting:
    random = np.random.default_rng(0)
    slopes = 2 ** (-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)
    prefixes = random.integers(length // 8, length // 2, batch, np.int32)
    starts = random.integers(0, length, (batch, _DOCUMENTS - 1, 1))
    ids = (np.arange(length) >= starts).sum(1, dtype=np.int32)
    return Setting(framework.clamp, framework.constant, length, *map(framework.constant, (slopes, prefixes, ids)))


@functools.cache
def seen_share(recipe: Callable[[Setting], dict[str, Any]], batch: int, length: int) -> float:
    """Of all scores, from a sample of the rows."""
    keywords = recipe(setting_for(Framework(np.asarray, np.clip), batch, 1, length))
    mask_mod = keywords.get("mask_mod", causal_mask)
    return float(np.mean(mask_mod(*np.ix_(range(batch), [0], range(0, length, 31), range(length)))))
