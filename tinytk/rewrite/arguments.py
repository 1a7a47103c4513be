"""How a template sees the graph's tensors, and the call that passes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tinygrad import UOp
from tinygrad.dtype import DType

import tinytk as tk

from ..bridge.groups import take_apart
from ..bridge.numbers import Argument, Number
from ..bridge.options import frozen
from ..bridge.specialisation import Specialisation
from .indices import Axis, Index
from .views import Element, size_of


@dataclass(frozen=True, eq=False)
class View:
    """A tensor's memory, as one of a kernel's arguments."""

    tensor: UOp
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_read: bool = True
    is_written: bool = False


def strided(element: Element, axes: Sequence[Axis], is_written: bool = False) -> View:
    u, at = element
    strides = at.strides(axes)
    assert strides is not None
    return View(u, u.dtype, tuple(axis.size for axis in axes), strides, at.constant, not is_written, is_written)


def in_runs(u: UOp, lanes: int = 1, dtype: DType | None = None) -> View:
    """As [runs, lanes], of its own dtype or of another."""
    dtype = dtype or u.dtype
    return View(u, dtype, (size_of(u) * u.dtype.itemsize // dtype.itemsize // lanes, lanes), (lanes, 1))


def in_rows(start: Element, width: int) -> tuple[View, Index]:
    """A matrix whose rows, which may overlap, are all that can begin at `start`. The Index says which one does."""
    u, at = start
    stride = math.gcd(width, at.constant, *(factor for _, factor in at.terms))
    return View(u, u.dtype, ((size_of(u) - width) // stride + 1, width), (stride, 1)), divmod(at, stride)[0]


@dataclass(frozen=True, eq=False)
class Call:
    """Anywhere in the tuples of `positional`, a View becomes a window, and a symbolic UOp becomes a scalar."""

    function: Callable[..., None]
    positional: tuple[Any, ...]
    target: tk.Target
    options: Mapping[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def views(self) -> list[View]:
        return views_in(self.positional)

    @property
    def numbers(self) -> list[UOp]:
        return list(take_apart(self.positional, UOp)[1].values())

    @functools.cached_property
    def kernel(self) -> Specialisation:
        arguments, scalars, structures = [], list[tuple[str, Number]](), []
        for name, given in zip(self.function.__code__.co_varnames[1:], self.positional, strict=False):
            structure, leaves = take_apart(given, View | UOp, name)
            structures.append(structure)
            for path, x in leaves.items():
                if isinstance(x, UOp):
                    scalars.append((path, Number(len(scalars), 0, int(x.vmax))))
                else:
                    arguments.append(Argument(path, x.dtype, x.shape, x.strides, x.offset, (), x.is_written, x.is_read))
        options = frozen(self.options)
        return Specialisation(self.function, tuple(arguments), options, self.target, tuple(scalars), tuple(structures))


def views_in(group: object) -> list[View]:
    return list(take_apart(group, View)[1].values())
