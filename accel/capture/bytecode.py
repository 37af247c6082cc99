"""What each line of a function looks up by name."""

from __future__ import annotations

import dis
import importlib.util
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accel.guard import origins
from accel.guard.reads import ANY, Reads

_GLOBALS = (
    *("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"),
    *("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
)
_LOCALS = ("LOAD_FAST", "LOAD_DEREF")
_NAMING = frozenset(dis.opname[opcode] for opcode in dis.hasname)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "RETURN_CONST")
_SCAFFOLDING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_BY_NAME = frozenset({"getattr", "hasattr", "setattr", "delattr"})
_WHOLE_NAMESPACE = frozenset(
    {"vars", "dir", "__dict__", "attrgetter", "methodcaller", "getmembers"}
)
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^}:!]*\.")
_NUMBERS = frozenset({"int", "float", "bool", "Number", "Real", "Integral"})
_CLASS_TESTS = frozenset({"isinstance", "isscalar", "__class__"})
_IMPORTERS = frozenset({"modules", "import_module", "__import__"})


class _Instruction(NamedTuple):
    operation: str
    value: Any
    line: int | None


@dataclass
class Line:
    reads: Reads = field(default_factory=Reads)
    variables: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    names_modules: bool = False  # As `sys.modules[name]` does.
    asks_type: bool = False
    asks_class: bool = False  # In any way, such as `case int()` or `is True`.

    @property
    def names(self) -> set[str]:
        return self.reads.attributes.union(name for _, name in self.reads.globals)

    @property
    def asks_if_number(self) -> bool:
        """As `isinstance(size, int)` does, which is false of a symbol."""
        return self.asks_type or ("isinstance" in self.names and bool(self.names & _NUMBERS))


def lines_of(code: types.CodeType, scope: dict[str, object]) -> dict[int | None, Line]:
    home = str(scope.get("__name__"))
    lines: dict[int | None, Line] = defaultdict(Line)
    instructions = list(_instructions(code))
    for at, instruction in enumerate(instructions):
        operation, name, line = instruction.operation, instruction.value, lines[instruction.line]
        if operation in _GLOBALS:
            line.reads.globals.add((home, name))
        elif operation == "IMPORT_NAME":
            level, members = (each.value for each in instructions[at - 2 : at])
            line.reads.imports |= _imported("." * level + name, scope)
            line.reads.attributes.update(members or ())
        elif operation == "MATCH_CLASS":
            line.reads.attributes.update(instructions[at - 1].value)
        elif operation in _NAMING:
            line.reads.attributes.add(name)
        elif operation.startswith(_LOCALS):
            line.variables.add(name)
        elif isinstance(name, str) and operation == "LOAD_CONST":
            line.texts.add(name)
            line.reads.attributes.update(filter(str.isidentifier, [name]))
        line.asks_class |= _asks_class(instruction, instructions[at - 1])
        if name in ("globals", "eval") and operation in _GLOBALS:
            line.reads.globals.add((home, ANY))
        if operation != "LOAD_CONST" and isinstance(name, str):
            line.names_modules |= name in _IMPORTERS
            line.asks_type |= name == "type" and operation in _GLOBALS
            if _computes_names(name, instructions, at) and not origins.is_library(home):
                line.reads.attributes.add(ANY)
    return dict(lines)


def with_parents(module_name: str) -> set[str]:
    return set(itertools.accumulate(module_name.split("."), "{}.{}".format))


def _instructions(code: types.CodeType) -> Iterator[_Instruction]:
    """In one form for all versions of Python, which add special cases and fuse pairs."""
    for each in dis.get_instructions(code):
        line = each.positions.lineno if each.positions else None
        if each.opname in _CONSTANTS:
            yield _Instruction("LOAD_CONST", each.argval, line)
        elif len(pair := re.findall("(?:LOAD|STORE)_FAST", each.opname)) == 2:
            yield from map(_Instruction, pair, each.argval, (line, line))
        elif each.opname not in _SCAFFOLDING:
            yield _Instruction(each.opname, each.argval, line)


def _imported(name: str, scope: dict[str, object]) -> set[str]:
    try:
        return with_parents(importlib.util.resolve_name(name, str(scope.get("__package__") or "")))
    except ImportError:  # The line itself raises the same, if it runs.
        return set()


def _asks_class(instruction: _Instruction, previous: _Instruction) -> bool:
    if instruction.operation == "IS_OP":
        return previous.operation == "LOAD_CONST" and isinstance(previous.value, bool)
    is_named = instruction.operation in _NAMING and instruction.value in _CLASS_TESTS
    return is_named or instruction.operation == "MATCH_CLASS"


def _computes_names(name: str, instructions: list[_Instruction], at: int) -> bool:
    """Whether it looks up a computed name, as `getattr(x, name)` and `vars(x)` do."""
    if name in ("format", "format_map") and instructions[at].operation not in _GLOBALS:
        operation, template, _ = instructions[at - 1]
        return operation != "LOAD_CONST" or bool(_FIELD_WITH_ATTRIBUTE.search(str(template)))
    if name not in _BY_NAME:
        return name in _WHOLE_NAMESPACE
    rest = itertools.dropwhile(lambda each: each.operation == "LOAD_ATTR", instructions[at + 2 :])
    for arguments, (operation, value, _) in enumerate(rest, start=1):
        if operation != "LOAD_CONST":  # A call with fewer arguments is one within the first.
            return not (operation == "CALL" and value == arguments > 1)
    return True
