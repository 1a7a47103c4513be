"""What a function's bytecode says about its control flow. Source is not needed, so kernels may be typed at a prompt."""

from __future__ import annotations

import bisect
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType

_GOES_ELSEWHERE = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_CLEANS_UP = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "POP_EXCEPT"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ADDS_TO_RESULT = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
_SEES_ALL_VARIABLES = {"locals", "vars", "eval"}
_SEES_ALL_ATTRIBUTES = {"getattr", "hasattr", "vars", "eval", "__dict__", "asdict", "astuple", "attrgetter"}

ANY_ATTRIBUTE = "*"


@functools.lru_cache(maxsize=1024)
def bytecode_of(code: CodeType) -> Bytecode:
    return Bytecode(code)


class Bytecode:
    """Instructions are known by their index."""

    def __init__(self, code: CodeType):
        listing = dis.Bytecode(code)
        self._code, self._instructions = code, list(listing)
        self._offsets = [instruction.offset for instruction in self._instructions]
        self._handlers = {
            index: self.index_at(entry.target)
            for entry in listing.exception_entries  # type: ignore[attr-defined]
            for index in range(self.index_at(entry.start), self.index_at(entry.end - 1) + 1)
        }

    def index_at(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def is_plain_loop(self, index: int) -> bool:
        """Whether it takes the next item for a `for` statement or a `yield from`, rather than to collect it."""
        if self._name(index) != "FOR_ITER":
            return self._name(index) == "SEND"
        adders = (i for i in range(index, len(self._instructions)) if self._name(i) in _ADDS_TO_RESULT)
        return not any(self._next_effect(adder + 1) == index for adder in adders)

    def yields_between(self, start: int, stop: int) -> bool:
        """With `start` and `stop` the same, in that loop's body."""
        seen, pending = {stop}, [start + 1]
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                pending += self._successors(index)
        return any(self._name(index) == "YIELD_VALUE" for index in seen)

    def leaves_normally(self, entered: int, leaving: int) -> bool:
        """Whether what follows a `with` block's exit at `leaving` is what would follow if its body were skipped.

        That is where the block's handler goes after an exception that is suppressed.
        """
        after = leaving + 1 + (self._name(leaving) == "PRECALL")
        handler, seen = self._handlers.get(entered + 1 + (self._name(entered) == "PRECALL")), set()
        while handler is not None and handler not in seen:
            if self._is_with_handler(handler):
                jump = next(
                    i for i in range(handler, len(self._instructions)) if self._instructions[i].opcode in _JUMPS
                )
                if self._run_alike(after, self._target(jump)):
                    return True
            seen.add(handler)
            handler = self._handlers.get(handler)
        return False

    def live_after(self, index: int) -> frozenset[str]:
        """The variables that may be read before they are next assigned."""
        code = self._code
        if _SEES_ALL_VARIABLES.intersection(code.co_names):
            return frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
        # The enclosing function's variables outlive this call.
        enclosing = self.variables_read.intersection(code.co_freevars)
        return enclosing.union(*(self._live_before[successor] for successor in self._successors(index)))

    @functools.cached_property
    def variables_read(self) -> frozenset[str]:
        accesses = (access for index in range(len(self._instructions)) for access in self._accesses(index))
        return frozenset(name for name, is_read in accesses if is_read)

    @functools.cached_property
    def globals_read(self) -> frozenset[str]:
        """By this code, and by the functions that it defines. So too for the next two."""
        return self._loaded("LOAD_GLOBAL", "LOAD_NAME").union(*(inner.globals_read for inner in self._inner))

    @functools.cached_property
    def attributes_read(self) -> frozenset[str]:
        """Of any object. They include ANY_ATTRIBUTE if the code may read some that it does not name."""
        own = self._loaded("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
        matches = any(instruction.opname == "MATCH_CLASS" for instruction in self._instructions)
        if matches or _SEES_ALL_ATTRIBUTES.intersection(self._code.co_names):
            own |= {ANY_ATTRIBUTE}
        return own.union(*(inner.attributes_read for inner in self._inner))

    @functools.cached_property
    def appended_to(self) -> frozenset[str]:
        """The variables, globals and attributes on which it calls `append`. That is not counted as reading them."""
        loaded = (each.argval for index, each in enumerate(self._instructions[:-1]) if self._only_appends(index))
        own = frozenset(name[-1] if isinstance(name, tuple) and name else name for name in loaded)
        return own.union(*(inner.appended_to for inner in self._inner))

    def _loaded(self, *opnames: str) -> frozenset[str]:
        loads = ((index, each) for index, each in enumerate(self._instructions) if each.opname in opnames)
        return frozenset(each.argval for index, each in loads if not self._only_appends(index))

    @property
    def _inner(self) -> Iterator[Bytecode]:
        return (bytecode_of(constant) for constant in self._code.co_consts if isinstance(constant, CodeType))

    @functools.cached_property
    def _live_before(self) -> list[frozenset[str]]:
        indices = range(len(self._instructions))
        accesses = [self._accesses(index) for index in indices]
        successors = [self._successors(index) + self._catches(index) for index in indices]
        live, changed = [frozenset[str]()] * len(indices), True
        while changed:
            changed = False
            for index in reversed(indices):
                found = frozenset[str]().union(*(live[successor] for successor in successors[index]))
                for name, is_read in reversed(accesses[index]):
                    found = found | {name} if is_read else found - {name}
                changed |= found != live[index]
                live[index] = found
        return live

    def _accesses(self, index: int) -> list[tuple[str, bool]]:
        """The variables that an instruction uses, in order, and whether it reads each."""
        instruction = self._instructions[index]
        verbs = re.findall(r"(LOAD|STORE|DELETE)_(?:FAST|DEREF|CLOSURE)", instruction.opname)
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        found = [(name, verb == "LOAD") for name, verb in zip(names, verbs, strict=False)]
        return found[:-1] if found and found[-1][1] and self._only_appends(index) else found

    def _only_appends(self, index: int) -> bool:
        following = self._instructions[index + 1]
        return following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval == "append"

    def _name(self, index: int) -> str:
        return self._instructions[index].opname

    def _target(self, index: int) -> int:
        return self.index_at(self._instructions[index].argval)

    def _successors(self, index: int) -> list[int]:
        name = self._name(index)
        following = [] if name in _ENDS or name in _GOES_ELSEWHERE else [index + 1]
        return following + [self._target(index)] if self._instructions[index].opcode in _JUMPS else following

    def _catches(self, index: int) -> list[int]:
        handler = self._handlers.get(index)
        return [] if handler is None or self._is_with_handler(handler) else [handler]

    def _is_with_handler(self, index: int) -> bool:
        return self._name(index) == "PUSH_EXC_INFO" and self._name(index + 1) == "WITH_EXCEPT_START"

    def _next_effect(self, index: int) -> int:
        seen = set()
        while index not in seen and (self._name(index) in _GOES_ELSEWHERE or self._name(index) in _CLEANS_UP):
            seen.add(index)
            index = self._successors(index)[0]
        return index

    def _run_alike(self, first: int, second: int) -> bool:
        """The compiler copies short endings, so two places may differ and yet do the same."""
        seen = set()
        while (pair := (self._next_effect(first), self._next_effect(second))) not in seen and pair[0] != pair[1]:
            seen.add(pair)
            one, other = (self._instructions[index] for index in pair)
            if one.opname != other.opname:
                return False
            if one.opcode in _JUMPS:
                if self._next_effect(self._target(pair[0])) != self._next_effect(self._target(pair[1])):
                    return False
            elif one.arg != other.arg:
                return False
            if one.opname in _ENDS:
                break
            first, second = pair[0] + 1, pair[1] + 1
        return True
