"""The ops that work on each element by itself. Arithmetic on floats is in f32 or f64, with casts around it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from flydsl import dtypes
from flydsl.dtypes import DType
from flydsl.ir.function import Function
from flydsl.ir.graph import Op, Type, Value, require
from flydsl.ir.instructions import Instruction
from flydsl.layouts import Shape

UnaryKind = Literal["neg", "abs", "sqrt", "floor", "ceil", "round", "trunc"]
BinaryKind = Literal[
    "add", "sub", "mul", "min", "max", "fmin", "fmax", "div", "floordiv", "mod", "and", "or", "xor", "shl", "shr"
]
CompareKind = Literal["lt", "le", "eq", "ne"]

_FLOATS = frozenset({"f32", "f64"})
_INTEGERS = frozenset(dtype.name for dtype in dtypes.ALL if dtype.is_integer and not dtype.is_storage_only)
_NUMBERS = _INTEGERS | _FLOATS
_TYPES_TAKEN = {
    **dict.fromkeys(["neg", "abs", "add", "sub", "mul", "min", "max", "lt", "le", "eq", "ne"], _NUMBERS),
    **dict.fromkeys(["sqrt", "floor", "ceil", "round", "trunc", "div", "fmin", "fmax"], _FLOATS),
    **dict.fromkeys(["floordiv", "mod", "shl", "shr"], _INTEGERS),
    **dict.fromkeys(["and", "or", "xor"], _INTEGERS | {"bool"}),
}


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """Scalars go with any shape. The other operands have one rank, and their axes of size 1 broadcast."""
    common: Shape = ()
    for shape in shapes:
        if not common:
            common = shape
        elif shape and shape != common:
            require(len(shape) == len(common), "the tiles have one rank")
            require(all(a == b or 1 in (a, b) for a, b in zip(shape, common)), "the tiles broadcast together")
            common = tuple(map(max, shape, common))
    return common


def _common_dtype(kind: str, first: Value, second: Value | None = None) -> DType:
    require(second is None or second.dtype is first.dtype, "the operands have one type")
    require(first.dtype.name in _TYPES_TAKEN.get(kind, ()), "it is defined for the operands' type")
    return first.dtype


class Elementwise(Op):
    """The result has the shape of the operands, broadcast together."""

    def result_dtype(self) -> DType:
        raise NotImplementedError

    def result_types(self) -> list[Type]:
        return [Type(self.result_dtype(), common_shape(value.shape for value in self.operands))]


class Unary(Elementwise):
    """`round` takes ties to even, and `sqrt` is rounded correctly."""

    kind: UnaryKind
    x: Value

    @property
    def name(self) -> str:
        return self.kind

    def result_dtype(self) -> DType:
        return _common_dtype(self.kind, self.x)


class Binary(Elementwise):
    """Integers wrap, and divide as Python's do. Nothing traps: dividing an integer by 0 gives 0.

    NaN wins a `min` or a `max`, and loses an `fmin` or an `fmax`.
    """

    kind: BinaryKind
    a: Value
    b: Value

    @property
    def name(self) -> str:
        return self.kind

    def result_dtype(self) -> DType:
        return _common_dtype(self.kind, self.a, self.b)


class Compare(Elementwise):
    """Of these, only `ne` holds for NaN."""

    kind: CompareKind
    a: Value
    b: Value

    @property
    def name(self) -> str:
        return self.kind

    def result_dtype(self) -> DType:
        _common_dtype(self.kind, self.a, self.b)
        return dtypes.bool


class Fma(Elementwise):
    """`a * b + c`, rounded once."""

    a: Value
    b: Value
    c: Value

    def result_dtype(self) -> DType:
        require(self.a.dtype is self.b.dtype is self.c.dtype and self.a.dtype.is_wide_float, "all are f32, or f64")
        return self.a.dtype


class Select(Elementwise):
    """`then if condition else otherwise`."""

    condition: Value
    then: Value
    otherwise: Value

    def result_dtype(self) -> DType:
        require(self.condition.dtype is dtypes.bool, "the condition is a bool")
        require(self.then.dtype is self.otherwise.dtype, "the alternatives have one type")
        return self.then.dtype


class Cast(Elementwise):
    """Converts the value. A float that is narrower than f32 converts only to f32, and from f32 or an integer."""

    x: Value
    dtype: DType

    def result_dtype(self) -> DType:
        is_direct = self.x.dtype.is_integer or dtypes.f32 in (self.x.dtype, self.dtype)
        is_direct |= self.x.dtype is dtypes.bool or (self.x.dtype is dtypes.f64 and self.dtype.is_integer)
        require(is_direct, "it goes by way of f32")
        require(self.dtype is not dtypes.bool, "a bool is made by a comparison")
        return self.dtype


class Bitcast(Elementwise):
    """The same bits, as another type."""

    x: Value
    dtype: DType

    def result_dtype(self) -> DType:
        require(self.x.dtype.bits == self.dtype.bits, "the types have one width")
        return self.dtype


class Broadcast(Elementwise):
    """Repeats a scalar, or a tile along its axes of size 1."""

    x: Value
    shape: Shape

    def result_types(self) -> list[Type]:
        require(common_shape([self.x.shape, self.shape]) == self.shape, "the operand broadcasts to the shape")
        return [Type(self.x.dtype, self.shape)]


class Execute(Elementwise):
    """Runs one of the instructions that the builtins declare."""

    instruction: Instruction
    arguments: list[Value]

    def result_dtype(self) -> DType:
        given = tuple(value.dtype for value in self.arguments)
        require(given == self.instruction.operands, "the arguments have the types that the instruction declares")
        return self.instruction.result


class Assembly(Elementwise):
    """One result of a function, for which some targets have assembly."""

    arguments: list[Value]
    captured: list[Value]
    meaning: Function
    texts: tuple[tuple[str, str], ...]  # each after the name of its target or vendor
    index: int

    def text_for(self, target: str, vendor: str) -> str | None:
        texts = dict(self.texts)
        return texts.get(target, texts.get(vendor))

    def result_dtype(self) -> DType:
        given = [value.dtype for value in self.operands]
        require(given == self.meaning.argument_dtypes, "the operands have the types that the function takes")
        return self.meaning.result_dtypes[self.index]


class PairedBinary(Elementwise):
    """The sum, difference or product of 16-bit floats, which hardware makes two at a time."""

    kind: BinaryKind
    a: Value
    b: Value

    def result_dtype(self) -> DType:
        require(self.a.dtype is self.b.dtype and self.a.dtype in (dtypes.f16, dtypes.bf16), "both are f16, or bf16")
        return self.a.dtype


class PairedWidening(Elementwise):
    """f8e4m3fn as f16, which hardware converts two at a time."""

    x: Value

    def result_dtype(self) -> DType:
        require(self.x.dtype is dtypes.f8e4m3fn, "the operand is f8e4m3fn")
        return dtypes.f16
