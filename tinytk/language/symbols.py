"""Records a function of numbers as a list of nodes, outside any kernel. inlined.py makes use of the list."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
from tinygrad import Tensor, UOp, dtypes
from tinygrad.dtype import DType, strong_dtype

from ..errors import KernelError, author_line
from ..ir.floats import held_as
from ..ir.operators import Operators, power
from ..ir.scalar import Scalar, check_dtype, dtype_of, scalar
from ..ir.variables import element_variable

Function = TypeVar("Function", bound=Callable[..., Any])

_FUNCTIONS: dict[str, Callable[..., Any]] = {}
_listening: ContextVar[Recording | None] = ContextVar("tinytk_recording", default=None)


class Node(NamedTuple):
    """`name` is an operator's or a function's, or else it has a `detail`:

    argument   its position
    constant   its repr, which tells 0.0 from -0.0 and makes NaN equal itself
    read       the tensor's number. The sources are the indices
    cast       the dtype
    """

    name: str
    dtype: DType
    sources: tuple[int, ...] = ()
    detail: Any = None

    def computed(self, *operands: Any) -> Any:
        """Of Scalars or of Symbols. It is neither an argument nor a read."""
        if self.name == "constant":
            return self.detail == "True" if self.dtype == dtypes.bool else _number_type(self.dtype)(self.detail)
        if self.name == "cast":
            return operands[0].cast(self.detail)
        return (_FUNCTIONS.get(self.name) or getattr(operator, self.name))(*operands)


class Recording:
    """Each node is also computed on stand-ins, so that a mistake is raised at the line that makes it."""

    def __init__(self) -> None:
        self.symbols: dict[Node, Symbol] = {}
        self.tensors: list[Tensor] = []

    def add(self, node: Node, stand_in: Scalar | None = None) -> Symbol:
        if node not in self.symbols:
            stand_in = element_variable("x", node.dtype) if stand_in is None else stand_in
            self.symbols[node] = Symbol(self, len(self.symbols), stand_in)
        return self.symbols[node]

    def call(self, name: str, *operands: object, detail: object = None) -> Symbol:
        symbols = [self.symbol(x) for x in operands]
        node = Node(name, dtypes.void, tuple(x._number for x in symbols), detail)
        with listening(None):
            stand_in = node.computed(*(x._value for x in symbols))
        return self.add(node._replace(dtype=dtype_of(stand_in)), stand_in)

    def symbol(self, x: object) -> Symbol:
        if isinstance(x, Symbol):
            if x._origin is not self:
                raise KernelError("this value was kept from an earlier call of the function, and holds only there")
            return x
        if isinstance(x, UOp):  # a bound Variable
            x = Tensor(x)
        if isinstance(x, Tensor) and x.numel() == 1:
            return self.symbol(self.indexed(x, (0,) * x.ndim))
        if isinstance(x, Tensor | _Indexed):
            raise KernelError(f"expected one number, but this has the shape {x.shape}. Give each axis an index")
        if not isinstance(x, numbers.Real | np.bool_):
            raise KernelError(f"expected a number or an element of a Tensor, got {type(x).__name__}")
        stand_in = scalar(x)
        return self.add(Node("constant", stand_in.dtype, detail=repr(_number_type(stand_in.dtype)(x))), stand_in)

    def indexed(self, tensor: Tensor, key: object) -> Symbol | _Indexed:
        keys = key if isinstance(key, tuple) else (key,)
        if any(each is None or each is ... or isinstance(each, slice) for each in keys):
            raise KernelError("this reads one element at a time, so each index is an integer. Slice the Tensor first")
        indices = tuple(map(self.symbol, keys))
        if wrong := [x.dtype for x in indices if not dtypes.is_int(x.dtype)]:
            raise KernelError(f"an index is an integer, not {wrong[0].name}")
        if len(indices) > tensor.ndim:
            raise KernelError(f"too many indices for a Tensor of shape {tensor.shape}")
        if len(indices) < tensor.ndim:
            return _Indexed(self, tensor, indices)
        if not any(tensor.uop is each.uop for each in self.tensors):
            self.tensors.append(tensor)
        slot = [each.uop for each in self.tensors].index(tensor.uop)
        dtype = held_as(check_dtype(strong_dtype(tensor.dtype)))
        return self.add(Node("read", dtype, tuple(x._number for x in indices), slot))


class Symbol(Operators["Symbol"]):
    """What a recorded function is given in place of a number."""

    def __init__(self, recording: Recording, number: int, stand_in: Scalar):
        self._origin, self._number, self._value = recording, number, stand_in
        self.line = author_line()

    @property
    def dtype(self) -> DType:
        return dtype_of(self._value)

    def cast(self, dtype: DType) -> Symbol:
        return self._origin.call("cast", self, detail=dtype)

    def __pow__(self, exponent: Any) -> Any:
        return power(self, int(exponent)) if isinstance(exponent, numbers.Integral) else super().__pow__(exponent)

    def __index__(self) -> NoReturn:
        raise KernelError(
            "this value is known only when the kernel runs, but a Python number is needed. "
            "Use tinytk's functions in place of math's and numpy's, and a Tensor in place of a list"
        )

    __float__ = __index__

    def __hash__(self) -> NoReturn:
        raise KernelError("this value is known only when the kernel runs, so no set or dict has it. Index a Tensor")

    def __bool__(self) -> NoReturn:
        raise KernelError(
            "this value is known only when the kernel runs, so if, while, in, and, or, not, min and max cannot use it. "
            "Use tinytk.where(), & | ~, or tinytk.minimum() and maximum()"
        )

    def __getitem__(self, key: object) -> NoReturn:
        raise KernelError("this stands for one element, so it cannot be indexed")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise KernelError(
            f"this stands for one element, and has no {name}. It has the operators and cast(), and tinytk has "
            "functions such as where, abs, exp and minimum"
        )

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Symbol:
        return self._origin.call(op.__name__, *operands)


class _Indexed(Operators[Symbol]):
    """A Tensor that has indices for its first axes only."""

    def __init__(self, recording: Recording, tensor: Tensor, indices: tuple[Symbol, ...]):
        self._origin, self._tensor, self._indices = recording, tensor, indices
        self.shape = tensor.shape[len(indices) :]

    def __getitem__(self, key: object) -> Symbol | _Indexed:
        return self._origin.indexed(self._tensor, (*self._indices, *(key if isinstance(key, tuple) else (key,))))

    def _apply(self, op: Callable[..., Any], *operands: Any) -> Symbol:
        return self._origin.symbol(self)  # which refuses it


@contextlib.contextmanager
def listening(recording: Recording | None) -> Iterator[None]:
    """It also records the element-wise functions whose operands are all numbers or Tensors."""
    token = _listening.set(recording)
    try:
        yield
    finally:
        _listening.reset(token)


def recorded(function: Function) -> Function:
    """For an element-wise function of the language. inlined.py must know its derivative."""

    @functools.wraps(function)
    def record_or_compute(*operands: Any, **named: Any) -> Any:
        recording = next((x._origin for x in operands if isinstance(x, Symbol | _Indexed)), _listening.get())
        if recording is None:
            return function(*operands, **named)
        return recording.call(function.__name__, *operands)

    _FUNCTIONS[function.__name__] = record_or_compute
    return cast(Function, record_or_compute)


def _number_type(dtype: DType) -> Callable[[Any], Any]:
    return bool if dtype == dtypes.bool else float if dtypes.is_float(dtype) else int
