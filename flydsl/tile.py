"""`Tile`: what an author holds while a kernel is traced. Its methods hand over to `flydsl.builtins`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from flydsl import hints
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Value
from flydsl.layouts import Shape
from flydsl.tracing import builder

Operand: TypeAlias = "Tile | bool | int | float"


def _operator(name: str) -> Callable[[Tile, Operand], Tile]:
    return lambda self, other: arithmetic.binary(name, self, other)


def _reflected(name: str) -> Callable[[Tile, Operand], Tile]:
    return lambda self, other: arithmetic.binary(name, other, self)


class Tile:
    """A run-time array of static shape that the threads of a block hold between them. A scalar has shape ()."""

    __slots__ = ("_value",)
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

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
        return casts.convert(self, dtype)

    def view(self, dtype: DType) -> Tile:
        """Reinterprets the bits. The last axis grows or shrinks if the widths differ."""
        return casts.reinterpret(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tile:
        return shapes.reshape(self, shapes.spread(shape))

    def permute(self, *order: int | Sequence[int]) -> Tile:
        return shapes.permute(self, shapes.spread(order))

    def __getitem__(self, subscript: Any) -> Tile:
        return shapes.subscript(self, subscript)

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
    __lt__ = _operator("lt")
    __gt__ = _reflected("lt")
    __le__ = _operator("le")
    __ge__ = _reflected("le")

    def __hash__(self) -> NoReturn:
        raise CompileError("a run-time value cannot be a key or in a set: use ==, `in` with a tuple, or fly.where")

    def __eq__(self, other: Operand) -> Tile:  # type: ignore[override]
        return arithmetic.binary("eq", self, other)

    def __ne__(self, other: Operand) -> Tile:  # type: ignore[override]
        return arithmetic.binary("ne", self, other)

    def __neg__(self) -> Tile:
        return arithmetic.unary("neg", self)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return arithmetic.unary("abs", self)

    def __invert__(self) -> Tile:
        return arithmetic.invert(self)

    def __pow__(self, exponent: float) -> Tile:
        return arithmetic.power(self, exponent)

    def __rpow__(self, base: Operand) -> NoReturn:
        raise CompileError("** takes a compile-time exponent: write 1 << n, fly.exp2(x) or fly.exp(x * fly.log(base))")

    def __matmul__(self, other: Tile) -> Tile:
        return matmul.dot(self, other)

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


def emit(name: str, operands: Sequence[Tile], dtype: DType, shape: Shape, **attrs: Any) -> Tile:
    """Appends an op with one result to the trace."""
    return Tile(builder.current().append(name, [tile._value for tile in operands], [(dtype, shape)], **attrs).result)


from flydsl.builtins import arithmetic, casts, matmul, shapes  # noqa: E402  (they build on Tile)
