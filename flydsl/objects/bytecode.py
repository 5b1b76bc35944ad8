"""What a function's code may read, found from its bytecode, so that it needs no source text.

Most reads are *chains*, such as `config.layers[3].scale`: a variable, and steps that are known beforehand. An
instruction that is not understood ends a chain, and then all that the chain leads to counts as read.
"""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# Methods that only put something into a list, a set or a buffer.
APPENDING = frozenset({"append", "appendleft", "extend", "add", "write"})

# With any of these, code can read an attribute that it does not spell.
_REFLECTING = frozenset(
    {"getattr", "hasattr", "vars", "dir", "globals", "eval", "exec", "__dict__", "__getattribute__"}
    | {"attrgetter", "methodcaller", "getmembers", "getattr_static"}
)
_IGNORED = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "LOAD_CLOSURE", "MAKE_CELL"}


class Step(NamedTuple):
    """One instruction, or one part of a chain. A `variable` is a local or an enclosing function's."""

    kind: Literal["global", "variable", "constant", "attribute", "item", "call", "assign", "import", "other"]
    value: Any = None  # a name, or a constant; for an item of a chain, the step that gives its key


Chain = tuple[Step, ...]


@dataclass
class Reads:
    chains: dict[Chain, None] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # of the attributes that it may read, on any object
    appended: set[str] = field(default_factory=set)  # attributes that it only appends to
    assigned: set[str] = field(default_factory=set)  # variables
    imports: set[str] = field(default_factory=set)
    reflects: bool = False


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Of a function, with the functions that are defined inside it."""
    reads = Reads()
    for each in nested_code(code):
        if each is not code:  # its parameters may hide the outer function's
            reads.assigned.update(each.co_varnames[: each.co_argcount + each.co_kwonlyargcount + 2])
            reads.assigned.update(each.co_cellvars)
        steps = [step for instruction in dis.get_instructions(each) for step in _steps(instruction, each)]
        _collect(_with_plain_getattr(steps), reads)
    return reads


def _steps(instruction: dis.Instruction, code: types.CodeType) -> list[Step]:
    """The instructions differ between versions of Python, and some do the work of two."""
    name = instruction.opname
    argument = instruction.argval
    if name in _IGNORED:
        return []
    if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
        return [Step("global", argument)]
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [Step("constant", argument)]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return [Step("attribute", argument)]
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return [Step("item")]
    if name == "CALL":
        return [Step("call", argument)]
    if name == "MATCH_CLASS":  # the class may say which attributes a pattern reads
        return [Step("other"), Step("attribute", "__getattribute__")]
    if name == "IMPORT_NAME":
        return [Step("import", argument)]
    if instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
        variables = argument if isinstance(argument, tuple) else (argument,)
        verbs = re.findall("LOAD|STORE|DELETE", name)
        is_cell = "FAST" in name  # a cell itself is loaded so, to make a closure
        cells = (*code.co_cellvars, *code.co_freevars) if is_cell else ()
        return [
            Step("other") if variable in cells else Step("variable" if verb == "LOAD" else "assign", variable)
            for verb, variable in zip(verbs, variables)
        ]
    if instruction.opcode in dis.hasname and not name.startswith(("STORE", "DELETE")):
        return [Step("other"), Step("attribute", argument)]
    return [Step("other")]


def _with_plain_getattr(steps: list[Step]) -> list[Step]:
    """Has `getattr(config, "scale", 1)` read as `config.scale`, so that it does not count as reflection."""
    steps = [*steps, *[Step("other")] * 3]
    for start in reversed(range(len(steps))):
        if steps[start].kind != "global" or steps[start].value not in ("getattr", "hasattr"):
            continue
        end = start + 2
        while steps[end].kind == "attribute":
            end += 1
        name, following, after = [*steps[end : end + 3], Step("other"), Step("other")][:3]
        has_default = following.kind in ("constant", "variable", "global") and after == Step("call", 3)
        is_literal = name.kind == "constant" and isinstance(name.value, str)
        is_chain = steps[start + 1].kind in ("global", "variable")
        if is_chain and is_literal and (has_default or following == Step("call", 2)):
            steps[start] = Step("other")
            steps[end] = Step("attribute", name.value)
    return steps


def _collect(steps: Sequence[Step], reads: Reads) -> None:
    for position, (kind, value) in enumerate(steps):
        if kind in ("global", "variable"):
            reads.chains[_chain(steps, position)] = None
        if kind in ("global", "attribute"):
            reads.reflects |= value in _REFLECTING
        if kind == "attribute":
            following = steps[position + 1]
            is_appended = following.kind == "attribute" and following.value in APPENDING
            (reads.appended if is_appended else reads.names).add(value)
        elif kind == "assign":
            reads.assigned.add(value)
        elif kind == "import":
            reads.imports.add(value)
        elif kind == "constant" and isinstance(value, str):
            reads.names.update(names_in(value))


def names_in(text: str) -> list[str]:
    """What a string may name: a module, an attribute, or the fields of a format."""
    fields = re.findall(r"\{([^{}]*)\}", text) if " " in text else [text]
    return [name for each in fields for name in (each, *re.findall(r"[^\W\d]\w*", each))]


def _chain(steps: Sequence[Step], start: int) -> Chain:
    chain = [steps[start]]
    position = start + 1
    while True:
        step = steps[position]
        is_key = step.kind == "variable" or (step.kind == "constant" and type(step.value) in (int, str))
        if step.kind == "attribute":
            chain.append(step)
            position += 1
        elif is_key and steps[position + 1].kind == "item":
            chain.append(Step("item", step))
            position += 2
        else:
            return tuple(chain)
