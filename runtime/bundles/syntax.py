"""A function's code as text that comments, formatting, its place in the file and Python's version do not change."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}  # fields of Python's syntax tree
_LOOKING_UP = {"getattr", "hasattr"}
_REFLECTING = {"vars", "dir", "globals", "eval", "exec", "__dict__", "__getattribute__", "attrgetter", "methodcaller"}
_DESCRIBING = {"shape", "dtype", "ndim", "size", "dim", "numel", "stride", "element_size"}
# How the names begin that pytest adds as it rewrites `assert`, which it does to any package that has a plugin.
_PYTESTS = "@py"


class Syntax(NamedTuple):
    text: str
    globals: list[str]
    attributes: set[str]  # the names that it may look up on anything
    described: set[str]  # those of them that it only asks for a shape, a type or whether it is None
    imports: list[str]
    reflects: bool  # it may look up names that it does not spell


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> tuple[list[Any], set[types.CodeType]]:
    """A file's function definitions, and the code that they compile to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # its import has already warned
            tree = ast.parse(text)
            compiled = set(_nested(compile(tree, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return [], set()
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)], compiled


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _spell(node: Any, attributes: set[str]) -> str:
    """Empty fields are left out, since each version of Python adds some. `attributes` gains the names that it meets."""
    if isinstance(node, list):
        items = (_spell(item, attributes) for item in node if not _is_docstring(item))
        return f"[{','.join(items)}]"
    if isinstance(node, ast.JoinedStr):  # versions differ in the empty pieces that they keep
        pieces = [piece for piece in node.values if getattr(piece, "value", None) != ""]
        return f"Format{_spell(pieces, attributes)}"
    if isinstance(node, ast.Attribute):
        attributes.add(node.attr)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):  # for getattr
        attributes.add(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted((name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED)
    listed = (f"{name}={_spell(value, attributes)}" for name, value in fields if value is not None and value != [])
    return f"{type(node).__name__}({','.join(listed)})"


def _bytecode(code: types.CodeType, attributes: set[str]) -> str:
    """For a function with no text. This does depend on Python's version."""
    parts: list[Any] = [sys.version_info[:2]]
    for each in _nested(code):
        constants = [constant for constant in each.co_consts if not isinstance(constant, types.CodeType)]
        attributes.update(each.co_names)
        attributes.update(constant for constant in constants if isinstance(constant, str))
        spelled = [_in_order(constant) for constant in constants]
        parts += [each.co_code.hex(), each.co_names, each.co_varnames, each.co_freevars, spelled]
    return ascii(parts)


def _in_order(constant: Any) -> Any:
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


@functools.lru_cache(maxsize=1024)
def syntax_of(code: types.CodeType) -> Syntax:
    instructions = (instruction for each in _nested(code) for instruction in dis.get_instructions(each))
    loaded = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    read = sorted(name for name in loaded if not name.startswith(_PYTESTS))
    imports = sorted({name for each in _nested(code) for name in _imports(each)})
    definitions = _definitions_of(code)
    nodes = [node for definition in definitions for node in ast.walk(definition)]
    attributes: set[str] = set()
    if definitions:
        text = _spell([[node.args, node.body] for node in definitions], attributes)
        reflects = _reflects(nodes)
    else:
        text = _bytecode(code, attributes)
        reflects = not (_REFLECTING | _LOOKING_UP).isdisjoint([*read, *attributes])
    return Syntax(text, read, attributes, _described(nodes), imports, reflects)


def _definitions_of(code: types.CodeType) -> list[Any]:
    """There are several where lambdas share a line."""
    linecache.checkcache(code.co_filename)
    definitions, compiled = _parse("".join(linecache.getlines(code.co_filename)))
    is_rewritten = any(name.startswith(_PYTESTS) for each in _nested(code) for name in each.co_names)
    if code not in compiled and not is_rewritten:  # a file that was edited after its import no longer says what it does
        return []
    named = [node for node in definitions if getattr(node, "name", "<lambda>") == code.co_name]
    return [node for node in named if _first_line(node) == code.co_firstlineno]


def _first_line(definition: Any) -> int:
    decorators = getattr(definition, "decorator_list", [])
    return int(min(node.lineno for node in [definition, *decorators]))


def _imports(code: types.CodeType) -> Iterator[str]:
    """With a dot for each level of a relative import."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, names, instruction in zip(instructions, instructions[1:], instructions[2:]):
        if instruction.opname == "IMPORT_NAME":
            module = "." * level.argval + instruction.argval
            yield module
            yield from (f"{module.removesuffix('.')}.{name}" for name in names.argval or ())


def _reflects(nodes: list[ast.AST]) -> bool:
    spelled = [
        node.func
        for node in nodes
        if isinstance(node, ast.Call) and len(node.args) > 1 and isinstance(node.args[1], ast.Constant)
    ]
    for node in nodes:
        name = _name_in(node)
        if name in _REFLECTING or (name in _LOOKING_UP and node not in spelled):
            return True
        if isinstance(node, ast.MatchClass):  # a pattern's attributes are no `ast.Attribute`s
            return True
    return False


def _name_in(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _described(nodes: list[ast.AST]) -> set[str]:
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    asked = [node.value for node in attributes if node.attr in _DESCRIBING]
    asked += [node.left for node in nodes if isinstance(node, ast.Compare) and type(node.ops[0]) in (ast.Is, ast.IsNot)]
    used_otherwise = {node.attr for node in attributes if node not in asked}
    return {node.attr for node in attributes} - used_otherwise
