"""What the user asked of `accelerate`."""

from __future__ import annotations

import typing
from dataclasses import dataclass
from typing import Literal, TypeAlias

Precision: TypeAlias = Literal["tf32", "exact", "bfloat16"]
Kind: TypeAlias = Literal["products", "attention", "reductions", "embeddings", "elementwise"]

PRECISIONS: tuple[Precision, ...] = typing.get_args(Precision)
KINDS: tuple[Kind, ...] = typing.get_args(Kind)


@dataclass(frozen=True)
class Settings:
    float32: Precision
    without: frozenset[Kind]
    check: bool
