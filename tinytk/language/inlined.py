"""A caller's own element-wise function, as a keyword that a kernel can compile in and differentiate."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType

from ..adapter.operands import deferring_to
from ..errors import KernelError, Location
from ..ir.scalar import Scalar, integer, scalar
from . import derivatives
from .functions import apply, where
from .global_memory import Global
from .symbols import Node, Recording, Symbol, listening

_TINYGRAD = os.path.dirname(inspect.getfile(Tensor)) + os.sep


@dataclass(frozen=True)
class Inlined:
    """Made by `inline`. Two are equal if they compute the same, whatever their tensors hold."""

    nodes: tuple[Node, ...]  # the last is the result

    def __call__(self, arguments: Sequence[Any], tensors: Sequence[Global] = ()) -> Any:
        """Inside a kernel, as `apply` would. Only the arguments that it uses decide the result's shape."""
        used = [position for position in range(len(arguments)) if self.uses(position)]

        def element(*given: Scalar) -> Scalar:
            by_position = dict(zip(used, given, strict=True))
            values: list[Scalar] = []
            for node in self.nodes:
                sources = [values[source] for source in node.sources]
                if node.name == "read":
                    tensor = tensors[node.detail]
                    values.append(tensor[*map(_from_start, sources, tensor.shape)].item())
                else:
                    values.append(
                        by_position[node.detail] if node.name == "argument" else scalar(node.computed(*sources))
                    )
            return values[-1]

        return apply(element, *(arguments[position] for position in used))

    def uses(self, position: int) -> bool:
        """Whether the result depends on that argument."""
        return any(node.name == "argument" and node.detail == position for node in self.nodes)

    def uses_only_difference(self, first: int, second: int) -> bool:
        """Whether adding one number to both of these arguments would change nothing."""
        both = {n for n, node in enumerate(self.nodes) if node.name == "argument" and node.detail in (first, second)}
        users = (node for node in self.nodes if both.intersection(node.sources))
        is_difference = (node.name == "sub" and len(both.intersection(node.sources)) == 2 for node in users)
        return all(is_difference) and len(self.nodes) - 1 not in both

    def renumbered(self, positions: Mapping[int, int]) -> Inlined:
        """The same function, with each argument that it uses at a new position."""
        moved = (x._replace(detail=positions[x.detail]) if x.name == "argument" else x for x in self.nodes)
        return Inlined(tuple(moved))

    @property
    def constant(self) -> float | None:
        """The result, if it is always the same."""
        value: float | None = self.nodes[-1].computed() if self.nodes[-1].name == "constant" else None
        return value

    def derivative(self, position: int) -> Inlined:
        """With respect to a float argument. It takes the same arguments and tensors."""
        return self._derivative(lambda node: node.name == "argument" and node.detail == position)

    def reads(self, tensor: int) -> list[Read]:
        """Each place where it reads that float tensor, and where its result varies with what it finds."""
        found = []
        for node in (each for each in self.nodes if each.name == "read" and each.detail == tensor):
            indices = tuple(_ending_at(self.nodes, source) for source in node.sources)
            found.append(Read(tensor, indices, self._derivative(node.__eq__)))
        return [each for each in found if each.derivative.constant != 0]

    def _derivative(self, is_variable: Callable[[Node], bool]) -> Inlined:
        recording = Recording()
        values: list[Symbol] = []
        tangents: list[Any] = []
        for node in self.nodes:
            operands, varying = [values[n] for n in node.sources], [tangents[n] for n in node.sources]
            if node.name in ("argument", "read"):
                values.append(recording.add(node._replace(sources=tuple(x._number for x in operands))))
                tangents.append(1.0 if is_variable(node) else None)
                continue
            values.append(recording.symbol(node.computed(*operands)))
            varies = dtypes.is_float(node.dtype) and any(each is not None for each in varying)
            tangents.append(derivatives.tangent(node.name, values[-1], operands, varying) if varies else None)
        result = recording.symbol(0.0 if tangents[-1] is None else tangents[-1])
        return _ending_at(list(recording.symbols), result._number)


class Read(NamedTuple):
    tensor: int
    indices: tuple[Inlined, ...]
    derivative: Inlined  # of the function's result, with respect to the element

    def key(self, arguments: Sequence[Any], tensors: Sequence[Global]) -> list[Any]:
        """Inside a kernel, a scalar or a tile of indices for each of the tensor's axes."""
        sizes = tensors[self.tensor].shape
        return [
            apply(_from_start, each(arguments, tensors), size) for each, size in zip(self.indices, sizes, strict=True)
        ]


def inline(function: Callable[..., Any], result: DType, /, **arguments: DType) -> tuple[Inlined, tuple[Tensor, ...]]:
    """Calls `function` once, outside any kernel, and returns what it computes and the Tensors that it reads.

    `arguments` name its parameters, in order, for messages. It may use the operators, the element-wise functions and
    `cast`, and index any Tensor by integers: a negative one counts from the end, and beyond the ends lie zeros.
    """
    _check_parameters(function, list(arguments))
    recording = Recording()
    given = [recording.add(Node("argument", dtype, detail=i)) for i, dtype in enumerate(arguments.values())]
    with deferring_to(Symbol, recording.indexed), listening(recording):
        returned = _called(function, given)
    try:
        symbol = recording.symbol(returned)
    except KernelError as problem:
        raise KernelError(
            f"the function's result is wrong: {problem.args[0].splitlines()[0]}", _start_of(function)
        ) from None
    if _kind(symbol.dtype) != _kind(result):
        is_computed = returned is symbol and not any(symbol is each for each in given)
        problem_text = f"the function must return {result.name}, but this is {symbol.dtype.name}"
        raise KernelError(problem_text, symbol.line if is_computed else _start_of(function))
    return _ending_at(list(recording.symbols), symbol._number), tuple(recording.tensors)


def _called(function: Callable[..., Any], given: Sequence[Symbol]) -> Any:
    """numpy and tinygrad refuse a Symbol in their own words, and at their own lines."""
    try:
        return function(*given)
    except (KernelError, TypeError, RuntimeError, IndexError) as problem:
        start = _start_of(function)
        lines = [x.lineno for x in traceback.extract_tb(problem.__traceback__) if start and x.filename == start.file]
        is_placed = isinstance(problem, KernelError) and not problem.where.file.startswith(_TINYGRAD)
        if start is None or not lines or is_placed:
            raise
        raise KernelError(
            f"{str(problem).splitlines()[0].rstrip('.')}. The arguments stand for single elements: they take the "
            "operators and tinytk's functions, and they index Tensors",
            Location(start.file, lines[-1] or start.line),
        ) from problem


def _kind(dtype: DType) -> tuple[bool, bool]:
    return dtype == dtypes.bool, dtypes.is_float(dtype)


def _check_parameters(function: Callable[..., Any], names: list[str]) -> None:
    if not callable(function):
        raise TypeError(f"expected a function of ({', '.join(names)}), got {type(function).__name__}")
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        raise KernelError(f"the function must take ({', '.join(names)})", _start_of(function)) from None


def _start_of(function: Callable[..., Any]) -> Location | None:
    code = getattr(getattr(function, "func", function), "__code__", None)  # through a functools.partial
    return None if code is None else Location(code.co_filename, code.co_firstlineno)


def _from_start(index: Scalar, size: Any) -> Scalar:
    index = integer(index)
    found: Scalar = where(index < 0, index + size, index)
    return found


def _ending_at(nodes: Sequence[Node], result: int) -> Inlined:
    """With only the nodes that the result needs."""
    needed = {result}
    for number in range(result, -1, -1):
        if number in needed:
            needed.update(nodes[number].sources)
    places = {number: place for place, number in enumerate(sorted(needed))}
    return Inlined(tuple(nodes[n]._replace(sources=tuple(places[x] for x in nodes[n].sources)) for n in places))
