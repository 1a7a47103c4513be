"""The statements that the language records. Each acts on whole tiles, and they run in the order written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, dataclass_transform

from tinygrad import UOp

from ..errors import Location
from .scalar import Int, Scalar
from .tensors import GlobalWindow
from .tiles import Cut, Operand, Queue, Registers, SharedBuffer, SharedWindow, Storage, Window, storage_of
from .variables import Function

NOWHERE = Location("", 0)
Atomic: TypeAlias = Literal["add", "max", "min"]


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False)
class Statement:
    """A subclass is a dataclass. It names the fields whose tiles it `reads` and `writes`; passes order it by them."""

    where: Location = field(default=NOWHERE, kw_only=True)  # the author's line

    def __init_subclass__(cls, reads: str = "", writes: str = "") -> None:
        dataclass(eq=False)(cls)
        _ACCESSES[cls] = reads.split(), writes.split()

    @property
    def reads(self) -> list[Storage]:
        return list(map(storage_of, self._tiles(_ACCESSES[type(self)][0])))

    @property
    def writes(self) -> list[Storage]:
        return list(map(storage_of, self._tiles(_ACCESSES[type(self)][1])))

    @property
    def operands_and_results(self) -> list[Operand | SharedBuffer]:
        """Those that it reads, and then those that it writes."""
        reads, writes = _ACCESSES[type(self)]
        return self._tiles(reads + writes)

    def _tiles(self, names: Sequence[str]) -> list[Operand | SharedBuffer]:
        found: list[Operand | SharedBuffer] = []
        for value in (getattr(self, name) for name in names):
            found += value.slots if isinstance(value, Queue) else value if isinstance(value, tuple) else [value]
        return found


_ACCESSES: dict[type, tuple[list[str], list[str]]] = {}


class Nested(Statement):
    body: list[Statement] = field(default_factory=list, kw_only=True)


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Nested):
            yield from walk(statement.body)


# ---- scalars and control flow ----


class Let(Statement):
    variable: Scalar
    value: Scalar


class Assign(Statement):
    """Gives a new value to a variable that a Let made."""

    variable: Scalar
    value: Scalar


class Loop(Nested):
    index: UOp  # a RANGE, which holds the count
    is_pipeline: bool = False  # its body then starts with a Take and ends with a Release
    going: Scalar | None = None  # a variable that ends the loop by becoming false


class Exit(Statement):
    """Skips the rest of the innermost loop's iteration and, if `for_good`, the later ones."""

    for_good: bool


def exits_of(body: Sequence[Statement]) -> list[Exit]:
    """Those that leave the loop whose body this is."""
    inside = (found for statement in body if isinstance(statement, Branch) for found in exits_of(statement.body))
    return [*(statement for statement in body if isinstance(statement, Exit)), *inside]


class Branch(Nested):
    condition: Scalar


class Work(Nested):
    """A loop over the product of `counts`, whose iterations the blocks divide among themselves."""

    indices: tuple[Scalar, ...]
    counts: tuple[Int, ...]
    costs: Literal["rising", "falling"] | None
    persistent: bool


# ---- register tiles ----


class Declare(Statement):
    """Laid out as `like` is, repeated to fit; or for memory, in runs of `wide` columns; or else for products."""

    tile: Registers
    like: Registers | None = None
    wide: int = 0


class Map(Statement, reads="operands", writes="result"):
    """Element by element, with broadcasting. `function` may also read ROW and COL."""

    result: Registers
    operands: tuple[Operand, ...]
    function: Function


class MapRows(Statement, reads="operands", writes="result"):
    """`function` takes a row of each operand, one after another, and gives the result's row."""

    result: Registers
    operands: tuple[Operand, ...]
    function: Function


class Update(Statement, reads="result column", writes="result"):
    """result = function(result, column), which a thread skips if all its entries of `column` are `neutral`."""

    result: Registers
    column: Registers
    function: Function
    neutral: float


class Transpose(Statement, reads="tile", writes="result"):
    result: Registers
    tile: Registers


class Slice(Statement, reads="tile", writes="result"):
    """result = tile[cuts], with zeros where those overhang."""

    result: Registers
    tile: Registers
    cuts: tuple[Cut, Cut]


class Insert(Statement, reads="result tile", writes="result"):
    """result[cuts] = tile"""

    result: Registers
    tile: Registers
    cuts: tuple[Cut, Cut]


class Reduce(Statement, reads="tile", writes="result"):
    result: Registers
    tile: Registers
    combine: Function
    axis: int
    partial: bool


@dataclass(frozen=True, eq=False)
class Monoid:
    """What a scan computes. `combine` takes the earlier element's parts, and then the later one's."""

    combine: Function
    identity: tuple[Scalar, ...]
    reverse: bool


class Scan(Statement, reads="tiles", writes="results totals"):
    results: tuple[Registers, ...]
    totals: tuple[Registers, ...]
    tiles: tuple[Registers, ...]
    monoid: Monoid
    axis: int
    exclusive: bool


class Product(Statement, reads="a b", writes="result"):
    result: Registers
    a: Registers | SharedWindow
    b: Registers | SharedWindow
    accumulate: bool
    fast_sums: bool = False  # whether the hardware may keep fewer bits of what it adds to


class Print(Statement, reads="tile"):
    tile: Registers
    label: str


# ---- memory ----


class Allocate(Statement):
    buffer: SharedBuffer


class Load(Statement, reads="source", writes="result"):
    result: Registers
    source: Window


class Store(Statement, reads="tile", writes="target"):
    target: Window
    tile: Registers
    atomic: Atomic | None = None


class Copy(Statement, reads="source", writes="target"):
    target: SharedWindow
    source: GlobalWindow


class Share(Statement, reads="tile", writes="target"):
    """Allocates `target` and stores `tile` there, with the barriers that needs. It sets the variable `target.copy`."""

    target: SharedWindow
    tile: Registers


class Publish(Statement, reads="tile", writes="board"):
    """Stores `tile` in plain shared memory of its own, between barriers, so that scalars can read its elements."""

    board: GlobalWindow
    tile: Registers


class Sync(Statement):
    """Waits for the group's products, and then for its other warps."""

    warps: int
    orders_global: bool = True  # whether it is for their accesses to global memory too


class Exchange(Statement, reads="tiles", writes="results"):
    """Each block of a cluster sends share j of `tiles` to block j, and gets share j of `results` from it."""

    results: tuple[Registers, ...]
    tiles: tuple[Registers, ...]


class Open(Statement, writes="queue"):
    queue: Queue


class Take(Statement, reads="queue"):
    queue: Queue
    stage: Scalar  # the variable that gets the number of the copy


class Release(Statement, writes="queue"):
    queue: Queue


class TakeTurn(Statement):
    pass


class PassTurn(Statement):
    pass
