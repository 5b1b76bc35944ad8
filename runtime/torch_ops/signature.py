"""An op's signature, as in `(x: f16|bf16[M, D], mut count: i32[1]?, eps: float = 1e-5) -> (y: x.dtype[M, D // 2])`."""

from __future__ import annotations

import ast
import functools
import itertools
import keyword
import numbers
from dataclasses import dataclass
from typing import Any

import lark

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.runtime.torch_ops.sizes import Operation, Size, names_in

_GRAMMAR = r"""
    signature: "(" inputs ")" "->" "(" outputs ")"
    inputs: (parameter ("," parameter)* ","?)?
    outputs: (parameter ("," parameter)* ","?)?
    parameter: [MUT] NAME ":" (single | several) [OPTIONAL] ["=" LITERAL]
    single: types [shape]
    several: _LIST types shape "]"
    types: NAME ("|" NAME)* | NAME "." "dtype" -> like
    shape: "[" ((LEADING | sum) ("," sum)*)? "]"
    ?sum: product | sum "+" product -> add | sum "-" product -> sub
    ?product: atom | product "*" atom -> mul | product "//" atom -> floordiv
    ?atom: NAME | NUMBER | "(" sum ")" | "cdiv" "(" sum "," sum ")" -> cdiv | LENGTH
    MUT: "mut"
    OPTIONAL: "?"
    LEADING: "..."
    LENGTH.2: /len\([A-Za-z_][A-Za-z0-9_]*\)/
    _LIST.2: "list["
    NAME: /[A-Za-z_][A-Za-z0-9_]*/
    NUMBER: /[0-9]{1,18}/
    LITERAL: /None|True|False|"[\w .-]*"|'[\w .-]*'|-?(0|[1-9][0-9]{0,17})(\.[0-9]*)?(e-?[0-9]{1,2})?/
    %ignore /\s+/
"""
_SCALARS: dict[str, type] = {"int": numbers.Integral, "float": numbers.Real, "bool": bool, "str": str}
_RESERVED = {*keyword.kwlist, "Ellipsis", "NoneType"}  # the last two by torch's schemas
_TOKENS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "LENGTH": "a name",
    "LITERAL": "a default value",
    "$END": "the end",
}
_EXAMPLE = "(x: f16|f32[..., N], n: int = 2) -> (y: x.dtype[..., cdiv(N, n)])"
_MAX_NESTING = 50
NO_DEFAULT: Any = ...
LEADING = "..."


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
    is_list: bool  # of one or more tensors, each as the other fields say

    def accepts_scalar(self, value: object) -> bool:
        if isinstance(value, bool):  # which to Python is an int too
            return self.scalar == "bool"
        return self.scalar is not None and isinstance(value, _SCALARS[self.scalar])

    @property
    def has_default(self) -> bool:
        return self.default is not NO_DEFAULT

    @property
    def named_sizes(self) -> set[str]:
        """Those that stand alone in its shape, so that a tensor gives their values, and a list's length."""
        alone = {size for size in self.shape if isinstance(size, str) and size.isidentifier()}
        return (alone - {"_"}) | {self.length} if self.is_list else alone

    def is_free(self, size: Size) -> bool:
        """Whether each member of a list may have a size of its own on that axis."""
        return self.is_list and isinstance(size, str) and size == "_"

    @property
    def length(self) -> str:
        """The size that is a list's length."""
        return f"len({self.name})"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]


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
    signature = Signature(_parameters(inputs), _parameters(outputs))
    _check(signature)
    return signature


def _unreadable(text: str, error: lark.UnexpectedInput) -> str:
    accepted = error.interactive_parser.accepts()  # type: ignore[no-untyped-call]
    *others, last = sorted(set(map(_describe_token, accepted)))
    expected = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        return f"the signature stops short: {expected}\n{text}\nA signature looks like {_EXAMPLE}"
    place = f"cannot read the signature at column {error.column}"
    return f"{place}: {expected}\n{error.get_context(text)}A signature looks like {_EXAMPLE}"


def _describe_token(name: str) -> str:
    return _TOKENS.get(name) or repr(_parser().get_terminal(name).pattern.value)


def _size(node: Any, depth: int = 0) -> Size:
    if isinstance(node, lark.Token):
        return int(node) if node.type == "NUMBER" else str(node)
    if depth == _MAX_NESTING:
        raise ValueError(f"a size in the signature has operations nested more than {_MAX_NESTING} deep")
    left, right = (_size(child, depth + 1) for child in node.children)
    return Operation(str(node.data), left, right)


def _parameters(node: Any) -> tuple[Parameter, ...]:
    return tuple(map(_parameter, node.children))


def _parameter(node: Any) -> Parameter:
    mutated, name, kind, optional, literal = node.children
    types, shape = kind.children
    listed = [str(token) for token in types.children]
    is_like = types.data == "like"
    scalar = None
    like = None
    allowed: tuple[DType, ...] = ()
    if shape is None:
        scalar = listed[0]
        is_known = not is_like and len(listed) == 1 and scalar in _SCALARS
    elif is_like:
        like = listed[0]
        is_known = True  # until `_check` looks for that tensor
    else:
        is_known = set(listed) <= {*dtypes.BY_NAME, "any"}
        if is_known and "any" not in listed:
            allowed = tuple(dtypes.BY_NAME[each] for each in listed)
    if not is_known:
        raise ValueError(
            f"{name} has the type {'|'.join(listed)}: expected {', '.join(_SCALARS)}, or a tensor such as f32[M, N] "
            f"of {', '.join(dtypes.BY_NAME)} or any"
        )
    axes = [] if shape is None else shape.children
    parameter = Parameter(
        str(name),
        scalar=scalar,
        dtypes=allowed,
        like=like,
        shape=tuple(_size(axis) for axis in axes if axis != LEADING),
        leading=LEADING in axes,
        optional=bool(optional) or literal == "None",
        mutated=bool(mutated),
        default=NO_DEFAULT if literal is None else ast.literal_eval(literal),
        is_list=kind.data == "several",
    )
    if parameter.default not in (NO_DEFAULT, None) and not parameter.accepts_scalar(parameter.default):
        raise ValueError(f"{literal} cannot be the default of {name}")
    if parameter.is_list and parameter.optional and mutated:
        raise ValueError(f"{name} is a list, which torch does not allow to be both `mut` and optional")
    if parameter.scalar and mutated:
        raise ValueError(f"{name} is not a tensor, so it cannot be `mut`")
    return parameter


def _check(signature: Signature) -> None:
    required = [parameter for parameter in signature.inputs if not parameter.optional]
    if all(parameter.scalar for parameter in required):
        raise ValueError("an op needs a tensor input that is not optional, to say which device it runs on")
    _check_names([parameter.name for parameter in (*signature.inputs, *signature.outputs)])
    for parameter in signature.inputs:
        _check_references(parameter, required, own_sizes=parameter.named_sizes)
    for before, parameter in itertools.pairwise(signature.inputs):
        if before.has_default and not parameter.has_default:
            raise ValueError(f"{parameter.name} has no default, but follows {before.name}, which has")
    for parameter in signature.outputs:
        _check_references(parameter, required, own_sizes=set())
        if parameter.is_list:
            raise ValueError(f"the output {parameter.name} cannot be a list: make it a `mut` input")
        has_one_type = parameter.like or len(parameter.dtypes) == 1
        if parameter.optional or parameter.mutated or not has_one_type:
            raise ValueError(f"the output {parameter.name} must be a tensor of one type, neither optional nor `mut`")


def _check_names(names: list[str]) -> None:
    for name in names:
        if name in _RESERVED:
            raise ValueError(f"the name {name} is reserved")
        if names.count(name) > 1:
            raise ValueError(f"the name {name} is used twice")


def _check_references(parameter: Parameter, required: list[Parameter], own_sizes: set[str]) -> None:
    """Whatever it takes from the other inputs must be there in every call."""
    name = parameter.name
    tensors = {each.name for each in required if not each.scalar}
    if parameter.like and parameter.like not in tensors:
        raise ValueError(f"{name} takes its type from {parameter.like}, which is not a required tensor input")
    integers = {each.name for each in required if each.scalar == "int"}
    given = own_sizes.union(integers, *(each.named_sizes for each in required))
    sizes = [size for size in parameter.shape if not parameter.is_free(size)]
    unknown = [used for size in sizes for used in names_in(size) if used not in given]
    if unknown:
        raise ValueError(f"{name} uses the size {min(unknown)}, which no required input gives on its own")
    if parameter.leading and not any(each.leading for each in required):
        raise ValueError(f"{name} has the leading axes `...`, which no required input gives")
