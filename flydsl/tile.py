"""`Tile`: what an author holds while a kernel is traced. Its methods hand over to `flydsl.builtins`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from flydsl import hints
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Op, Value, builder
from flydsl.ir.ops import BinaryKind, CompareKind, UnaryKind
from flydsl.layouts import Shape

Operand: TypeAlias = "Tile | bool | int | float"


@dataclass(frozen=True)
class Methods:
    """The builtins behind a tile's methods. They are built on `Tile`, so `flydsl.builtins.methods` supplies them."""

    unary: Callable[[UnaryKind, Tile], Tile]
    binary: Callable[[BinaryKind, Operand, Operand], Tile]
    compare: Callable[[CompareKind, Operand, Operand], Tile]
    invert: Callable[[Tile], Tile]
    round: Callable[[Tile], Tile]
    power: Callable[[Operand, Operand], Tile]
    dot: Callable[[Tile, Tile], Tile]
    convert: Callable[[Tile, DType], Tile]
    reinterpret: Callable[[Tile, DType], Tile]
    reshape: Callable[[Tile, Sequence[int]], Tile]
    permute: Callable[[Tile, Sequence[int]], Tile]
    subscript: Callable[[Tile, Any], Tile]


def spread(arguments: Sequence[Any]) -> Sequence[Any]:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def _operator(kind: BinaryKind) -> Callable[[Tile, Operand], Tile]:
    return lambda self, other: self._methods.binary(kind, self, other)


def _reflected(kind: BinaryKind) -> Callable[[Tile, Operand], Tile]:
    return lambda self, other: self._methods.binary(kind, other, self)


class Tile:
    """A run-time array of static shape that the threads of a block hold between them. A scalar has shape ()."""

    __slots__ = ("_value",)
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us
    _methods: ClassVar[Methods]

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tile:
        return self.permute(*reversed(range(self.ndim)))

    def to(self, dtype: DType) -> Tile:
        """Converts the values."""
        return self._methods.convert(self, dtype)

    def view(self, dtype: DType) -> Tile:
        """Reinterprets the bits. The last axis grows or shrinks if the widths differ."""
        return self._methods.reinterpret(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tile:
        return self._methods.reshape(self, spread(shape))

    def permute(self, *order: int | Sequence[int]) -> Tile:
        return self._methods.permute(self, spread(order))

    def __getitem__(self, subscript: Any) -> Tile:
        return self._methods.subscript(self, subscript)

    def __setitem__(self, subscript: Any, value: Any) -> NoReturn:
        raise CompileError("tiles cannot be changed in place: use fly.where(condition, new, old), or fly.shared")

    if not TYPE_CHECKING:  # or a type checker would take any name

        def __getattr__(self, name: str) -> NoReturn:
            raise hints.no_attribute("a tile", name, hints.TILE)

    def __len__(self) -> int:
        if not self.shape:
            raise CompileError("a scalar has no elements to count or unpack")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Tile({self.dtype}{list(self.shape)})"

    __add__ = _operator("add")
    __radd__ = _reflected("add")
    __sub__ = _operator("sub")
    __rsub__ = _reflected("sub")
    __mul__ = _operator("mul")
    __rmul__ = _reflected("mul")
    __truediv__ = _operator("div")
    __rtruediv__ = _reflected("div")
    __floordiv__ = _operator("floordiv")
    __rfloordiv__ = _reflected("floordiv")
    __mod__ = _operator("mod")
    __rmod__ = _reflected("mod")
    __and__ = _operator("and")
    __rand__ = _reflected("and")
    __or__ = _operator("or")
    __ror__ = _reflected("or")
    __xor__ = _operator("xor")
    __rxor__ = _reflected("xor")
    __lshift__ = _operator("shl")
    __rlshift__ = _reflected("shl")
    __rshift__ = _operator("shr")
    __rrshift__ = _reflected("shr")

    def __divmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __round__(self, digits: None = None) -> Tile:
        if digits is not None:
            raise CompileError("round() of a run-time value takes no digits: scale it, round it, and scale it back")
        return self._methods.round(self)

    def __lt__(self, other: Operand) -> Tile:
        return self._methods.compare("lt", self, other)

    def __le__(self, other: Operand) -> Tile:
        return self._methods.compare("le", self, other)

    def __gt__(self, other: Operand) -> Tile:
        return self._methods.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Tile:
        return self._methods.compare("le", other, self)

    def __hash__(self) -> NoReturn:
        raise CompileError("a run-time value cannot be a key or in a set: use ==, `in` with a tuple, or fly.where")

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return self._methods.compare("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return self._methods.compare("ne", self, other)

    def __neg__(self) -> Tile:
        return self._methods.unary("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return self._methods.unary("abs", self)

    def __invert__(self) -> Tile:
        return self._methods.invert(self)

    def __pow__(self, exponent: Operand) -> Tile:
        return self._methods.power(self, exponent)

    def __rpow__(self, base: Operand) -> Tile:
        return self._methods.power(base, self)

    def __matmul__(self, other: Tile) -> Tile:
        return self._methods.dot(self, other)

    def __bool__(self) -> bool:
        if self.shape:
            raise CompileError(
                f"a tile of shape {self.shape} is not one truth value: use fly.where, or & | ~, or reduce it first"
            )
        raise CompileError(
            "Python cannot branch on a run-time value here. In place of built-ins such as any, all and sorted, use "
            f"`or`, `and` and fly.where. For `if` and `while`, {_NEEDS_REWRITING}"
        )

    def __index__(self) -> int:
        raise CompileError(
            "a run-time value is used where a compile-time integer is needed. Shapes and list indices take "
            "fly.Constexpr values or fly.static_range variables, and .to(...) converts a run-time value. "
            f"A run-time `range` must stand directly after `for … in`; {_NEEDS_REWRITING}"
        )

    def __float__(self) -> float:
        raise CompileError("a run-time value is not a Python float: use .to(fly.f32), and fly's maths functions")


_NEEDS_REWRITING = (
    "a helper must be decorated with @fly.func, and the function's source text must be available "
    "(define it in a file or a notebook, not by exec or on standard input)"
)


def emit(op: Op) -> Tile:
    """Appends an op with one result to the trace."""
    (result,) = builder.current().append(op)
    return Tile(result)
