"""An op's signature, as in `(x: f16|bf16[M, D], mut count: i32[1]?, eps: float = 1e-5) -> (y: x.dtype[M, D // 2])`."""

from __future__ import annotations

import ast
import functools
import keyword
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lark

from flydsl import dtypes
from flydsl.dtypes import DType

_GRAMMAR = r"""
    signature: "(" inputs ")" "->" "(" outputs ")"
    inputs: (parameter ("," parameter)* ","?)?
    outputs: (parameter ("," parameter)* ","?)?
    parameter: [MUT] NAME ":" types [shape] [OPTIONAL] ["=" LITERAL]
    types: NAME ("|" NAME)* | NAME "." "dtype" -> like
    shape: "[" ((LEADING | sum) ("," sum)*)? "]"
    ?sum: product | sum "+" product -> add | sum "-" product -> sub
    ?product: atom | product "*" atom -> mul | product "//" atom -> floordiv
    ?atom: NAME | NUMBER | "(" sum ")" | "cdiv" "(" sum "," sum ")" -> cdiv
    MUT: "mut"
    OPTIONAL: "?"
    LEADING: "..."
    NAME: /[A-Za-z_][A-Za-z0-9_]*/
    NUMBER: /[0-9]{1,18}/
    LITERAL: /None|True|False|"[\w .-]*"|'[\w .-]*'|-?(0|[1-9][0-9]{0,17})(\.[0-9]*)?(e-?[0-9]{1,2})?/
    %ignore /\s+/
"""
_SCALARS = {"int": (int,), "float": (float, int), "bool": (bool,), "str": (str,)}
_OPERATIONS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}
_RESERVED = {*keyword.kwlist, "Ellipsis", "NoneType"}  # the last two by torch's schemas
_TOKENS = {"NAME": "a name", "NUMBER": "a number", "LITERAL": "a default value", "$END": "the end"}
_EXAMPLE = "(x: f16|f32[..., N], n: int = 2) -> (y: x.dtype[..., cdiv(N, n)])"
_MAX_NESTING = 50
NO_DEFAULT: Any = ...

Size = int | str | tuple[str, "Size", "Size"]  # a number, a name, or an operation on two sizes


@dataclass(frozen=True)
class Parameter:
    name: str
    scalar: str | None  # int, float, bool or str
    dtypes: tuple[DType, ...]  # what a tensor may have; empty for any
    like: str | None  # the tensor whose type it shares
    shape: tuple[Size, ...]
    leading: bool  # any number of axes come before `shape`, the same in each tensor that has them
    optional: bool
    mutated: bool
    default: Any

    def accepts_scalar(self, value: object) -> bool:
        return isinstance(value, _SCALARS[str(self.scalar)]) and isinstance(value, bool) == (self.scalar == "bool")


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]


def evaluate(size: Size, known: Mapping[str, Any]) -> Any:
    if not isinstance(size, tuple):
        return known[size] if isinstance(size, str) else size
    name = size[0]
    a = evaluate(size[1], known)
    b = evaluate(size[2], known)
    if name in ("cdiv", "floordiv") and b == 0:
        raise ValueError(f"the size {describe(size)} divides by zero")
    if name == "cdiv":
        return (a + b - 1 if b > 0 else a + b + 1) // b
    return getattr(operator, name)(a, b)


def describe(size: Size, nested: bool = False) -> str:
    if not isinstance(size, tuple):
        return str(size)
    if size[0] == "cdiv":
        return f"cdiv({describe(size[1])}, {describe(size[2])})"
    text = f"{describe(size[1], True)} {_OPERATIONS[size[0]]} {describe(size[2], True)}"
    return f"({text})" if nested else text


def names_in(size: Size) -> set[str]:
    return (
        names_in(size[1]) | names_in(size[2]) if isinstance(size, tuple) else {size} if isinstance(size, str) else set()
    )


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="signature", parser="lalr")


def parse_signature(text: str) -> Signature:
    if not isinstance(text, str):
        raise TypeError(f"a signature is a string such as '{_EXAMPLE}', not {text!r}")
    try:
        inputs, outputs = _parser().parse(text).children
    except lark.UnexpectedInput as error:
        raise ValueError(_unreadable(text, error)) from None
    signature = Signature(*(tuple(map(_parameter, part.children)) for part in (inputs, outputs)))  # type: ignore[union-attr]
    _check(signature)
    return signature


def _unreadable(text: str, error: lark.UnexpectedInput) -> str:
    accepted = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
    *others, last = sorted(_TOKENS.get(name) or repr(_parser().get_terminal(name).pattern.value) for name in accepted)
    expected = f"expected {', '.join(others)}{' or ' * bool(others)}{last}"
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        return f"the signature stops short: {expected}\n{text}\nA signature looks like {_EXAMPLE}"
    place = f"cannot read the signature at column {error.column}"
    return f"{place}: {expected}\n{error.get_context(text)}A signature looks like {_EXAMPLE}"


def _size(node: Any, depth: int = 0) -> Size:
    if isinstance(node, lark.Token):
        return int(node) if node.type == "NUMBER" else str(node)
    if depth == _MAX_NESTING:
        raise ValueError(f"a size in the signature has operations nested more than {_MAX_NESTING} deep")
    return str(node.data), _size(node.children[0], depth + 1), _size(node.children[1], depth + 1)


def _parameter(node: Any) -> Parameter:
    mutated, name, types, shape, optional, literal = node.children
    listed = [str(token) for token in types.children]
    like = types.data == "like"
    known = _SCALARS if shape is None else [*dtypes.BY_NAME, "any"]
    if (like and shape is None) or (not like and not set(listed) <= set(known)) or (shape is None and len(listed) > 1):
        raise ValueError(
            f"{name} has the type {'|'.join(listed)}: expected {', '.join(_SCALARS)}, or a tensor such as f32[M, N] "
            f"of {', '.join(dtypes.BY_NAME)} or any"
        )
    sizes = [] if shape is None else shape.children
    leading = sizes[:1] == ["..."]
    parameter = Parameter(
        str(name),
        scalar=listed[0] if shape is None else None,
        dtypes=() if like or shape is None or "any" in listed else tuple(dtypes.BY_NAME[each] for each in listed),
        like=listed[0] if like else None,
        shape=tuple(map(_size, sizes[leading:])),
        leading=leading,
        optional=bool(optional) or literal == "None",
        mutated=bool(mutated),
        default=NO_DEFAULT if literal is None else ast.literal_eval(literal),
    )
    if parameter.default not in (NO_DEFAULT, None) and not (
        parameter.scalar and parameter.accepts_scalar(parameter.default)
    ):
        raise ValueError(f"{literal} cannot be the default of {name}")
    if parameter.scalar and mutated:
        raise ValueError(f"{name} is not a tensor, so it cannot be `mut`")
    return parameter


def _check(signature: Signature) -> None:
    everything = (*signature.inputs, *signature.outputs)
    names = [parameter.name for parameter in everything]
    present = [p for p in signature.inputs if not p.optional]
    tensors = {p.name for p in present if not p.scalar}
    sizes = {p.name for p in present if p.scalar == "int"} | {s for p in present for s in p.shape if isinstance(s, str)}
    if not tensors:
        raise ValueError("an op needs a tensor input that is not optional, to say which device it runs on")
    for before, parameter in zip((None, *everything), everything):
        name = parameter.name
        is_output = parameter in signature.outputs
        own = {size for size in parameter.shape if isinstance(size, str) and not is_output}
        if name in _RESERVED:
            raise ValueError(f"the name {name} is reserved")
        if names.count(name) > 1:
            raise ValueError(f"the name {name} is used twice")
        if parameter.like and parameter.like not in tensors:
            raise ValueError(f"{name} takes its type from {parameter.like}, which is not a required tensor input")
        if unknown := set().union(*map(names_in, parameter.shape)) - sizes - own:
            raise ValueError(f"{name} uses the size {min(unknown)}, which no required input gives on its own")
        if parameter.leading and not any(p.leading for p in present):
            raise ValueError(f"{name} has the leading axes `...`, which no required input gives")
        if is_output and (
            parameter.optional or parameter.mutated or not (parameter.like or len(parameter.dtypes) == 1)
        ):
            raise ValueError(f"the output {name} must be a tensor of one type, neither optional nor `mut`")
        if not is_output and before and before.default is not NO_DEFAULT and parameter.default is NO_DEFAULT:
            raise ValueError(f"{name} has no default, but follows {before.name}, which has")
