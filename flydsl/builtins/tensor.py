"""`Tensor`: strided memory as a kernel sees it, whether an argument, a view of one, or a shared tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from flydsl import dtypes, frames, hints
from flydsl.builtins import addressing
from flydsl.builtins.addressing import Digit, Size
from flydsl.builtins.arithmetic import cdiv, minimum
from flydsl.builtins.casts import convert
from flydsl.builtins.operands import is_literal, natural_dtype, static_axis, static_shape
from flydsl.dtypes import DType
from flydsl.errors import CompileError, Location
from flydsl.ir import Buffer, Value, builder, ops
from flydsl.tile import Operand, Tile, emit, spread

__all__ = ["shared"]


class Choice(NamedTuple):
    """Which member of a tuple a tensor is, where that is known only at run time."""

    position: Tile
    exists: Tile


class Geometry(NamedTuple):
    axes: Sequence[Sequence[Digit]]
    offset: Size = 0
    limit: Size = None  # offsets from here up are masked
    may_overlap: bool = False
    choice: Choice | None = None


class Tensor:
    """Memory that a kernel indexes with scalars and tiles. An index outside its axis loads 0 and stores nothing."""

    def __init__(self, buffer: Buffer, dtype: DType, geometry: Geometry, root: Tensor | None = None) -> None:
        self._buffer = buffer
        self._geometry = geometry
        self._axes = geometry.axes
        self._root = self if root is None else root  # the argument or shared tile that this is a view of
        self._last_load: Location | None = None
        self.dtype = dtype
        self.shape: tuple[Size, ...] = tuple(math.prod((d.size for d in rest), start=a.size) for a, *rest in self._axes)
        view = emit(_view_op(buffer, dtype, geometry))
        exists = geometry.choice.exists if geometry.choice else None
        self._view = addressing.View(buffer.name, view._value, self._axes, self.shape, exists)

    @property
    def _is_argument(self) -> bool:
        return self._root is self and self._buffer.space == "global" and not self._geometry.choice

    @property
    def ndim(self) -> int:
        return len(self._axes)

    def stride(self, axis: int) -> Size:
        """The distance between neighbours along an axis, in elements."""
        digit, *others = self._axes[static_axis(axis, self.ndim)]
        if others:
            raise CompileError(f"axis {axis} is nested, and has no single stride")
        return digit.stride

    def view(self, dtype: DType) -> Tensor:
        """The same bytes as another type. If the widths differ, the last axis must be contiguous, and changes size."""
        old = self.dtype
        new = dtypes.as_dtype(dtype)
        if old.bits == new.bits:
            return self._derive(new, self._geometry)
        name = self._buffer.name
        last = self._axes[-1][-1] if self._axes else None
        if last is None or isinstance(last.stride, Tile) or last.stride != 1:
            raise CompileError(f"to view {name} as {new}, its last axis must have stride 1")
        if self._buffer.alignment * 8 < new.bits:
            raise CompileError(f"to view {name} as {new}, its address must be a multiple of 16 bytes")

        def rescale(number: Size) -> Size:
            if known_divisor(number) * old.bits % new.bits:
                raise CompileError(f"to view {name} as {new}, its rows must be whole multiples of 16 bytes")
            return number * (old.bits // new.bits) if old.bits > new.bits else number // (new.bits // old.bits)

        axes = [
            [Digit(rescale(d.size), 1) if d is last else Digit(d.size, rescale(d.stride)) for d in axis]
            for axis in self._axes
        ]
        _, offset, limit, may_overlap, _ = self._geometry
        limit = None if limit is None else limit * old.bits // new.bits
        return self._derive(new, Geometry(axes, rescale(offset), limit, may_overlap))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The elements of a contiguous tensor, in a shape that is known at compile time.

        A launch checks that the tensor has enough of them, so indices that provably fit need no checks in the kernel.
        """
        sizes = static_shape(spread(shape))
        if self._root._axes is not self._axes:
            raise CompileError("only an argument or a shared tile can be reshaped, not a view: use .as_strided")
        return self.as_strided(sizes, _dense_strides(sizes))

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Size = 0) -> Tensor:
        """A view of the same memory through a shape:stride layout, counted in elements from this tensor's first.

        An entry of `shape` may be a tuple, with a tuple of strides to match: that axis's index is then split into
        digits of those sizes, most significant first, each with a stride of its own.
        """
        if len(shape) != len(strides):
            raise CompileError(f"the shape has {len(shape)} axes, but there are {len(strides)} strides")
        axes = [_digits(size, stride) for size, stride in zip(shape, strides)]
        digits = [digit for axis in axes for digit in axis]
        offset = self._geometry.offset + _integer(offset)
        if any(isinstance(n, Tile) for n in [offset, *(n for d in digits for n in (d.size, d.stride))]):
            limit = self._root._span() * self._root.dtype.bits // self.dtype.bits
            return self._derive(self.dtype, Geometry(axes, offset, limit, _may_overlap(digits)))
        reaches = [(digit.size - 1) * digit.stride for digit in digits]
        if offset + sum(min(reach, 0) for reach in reaches) < 0:
            raise CompileError(f"this view starts before the first element of {self._buffer.name}")
        last = offset + sum(max(reach, 0) for reach in reaches)
        self._require_bytes(cdiv((last + 1) * self.dtype.bits, 8))
        return self._derive(self.dtype, Geometry(axes, offset, None, _may_overlap(digits)))

    def _span(self) -> Size:
        """How many elements lie from the first to the last."""
        span: Size = 1 + sum((digit.size - 1) * digit.stride for (digit,) in self._axes)
        for size in self.shape:
            span = span * minimum(size, 1) if isinstance(size, Tile) else span
        return span

    def _require_bytes(self, count: int) -> None:
        buffer = self._buffer
        required = builder.current().program.required_bytes
        if buffer.space == "global":
            for argument in buffer.candidates:
                required[argument.name] = max(count, required.get(argument.name, 0))
        elif count > (buffer.max_bytes or 0):
            raise CompileError(f"this view spans {count} bytes, but the shared tile has {buffer.max_bytes}")

    def _derive(self, dtype: DType, geometry: Geometry) -> Tensor:
        return Tensor(self._buffer, dtype, geometry._replace(choice=self._geometry.choice), self._root)

    def __getitem__(self, subscript: Any) -> Tile:
        self._last_load = frames.caller_location()
        mask, indices, _, shape = addressing.operands(self._view, addressing.unambiguous(subscript), True)
        return emit(ops.Load(self._view.value, mask, indices, shape, check=True, cache="default", early=False))

    def __setitem__(self, subscript: Any, value: Operand) -> None:
        # Only an augmented assignment loads and stores through the same piece of source text.
        if self._last_load and self._last_load.end_column and self._last_load == frames.caller_location():
            raise CompileError(
                "`t[i] += v` would lose updates where indices repeat or blocks overlap: write "
                "fly.atomic_add(t, i, v), or `t[i] = t[i] + v` if they never do"
            )
        addressing.store(self._view, addressing.unambiguous(subscript), value)

    if not TYPE_CHECKING:  # or a type checker would take any name

        def __getattr__(self, name: str) -> NoReturn:
            raise hints.no_attribute("a tensor", name, hints.TENSOR)

    def __add__(self, offset: Any) -> NoReturn:
        raise CompileError("a tensor is neither a pointer nor its elements: index it, as in x[row, cols]")

    __radd__ = __add__
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tile) or is_literal(other):
            raise CompileError("a tensor cannot be compared with a number: load its elements, as in x[i] == 0")
        return other is self

    def __len__(self) -> NoReturn:
        raise CompileError("len() cannot give a run-time size: write x.shape[0]")

    def __iter__(self) -> NoReturn:
        raise CompileError("cannot iterate over a tensor: loop over range(x.shape[0]) and index it")

    def __bool__(self) -> NoReturn:
        raise CompileError("a tensor is not a truth value: write `x is not None`, or load an element")

    def __repr__(self) -> str:
        return f"Tensor({self._buffer.name}: {self.dtype}, {self.ndim} axes)"


def _view_op(buffer: Buffer, dtype: DType, geometry: Geometry) -> ops.View:
    def wide(number: Size) -> Value:
        return convert(number, dtypes.i64)._value

    axes, offset, limit, may_overlap, choice = geometry
    digits = [digit for axis in axes for digit in axis]
    return ops.View(
        offset=wide(offset),
        limit=None if limit is None else wide(limit),
        sizes=[wide(digit.size) for digit in digits],
        strides=[wide(digit.stride) for digit in digits],
        buffer=buffer,
        dtype=dtype,
        may_overlap=may_overlap,
        choice=choice.position._value if choice else None,
    )


def _may_overlap(digits: Sequence[Digit]) -> bool:
    """It cannot if each stride is longer than all that the shorter ones reach."""
    moving = [digit for digit in digits if isinstance(digit.size, Tile) or digit.size > 1]
    if any(isinstance(digit.stride, Tile) for digit in moving):
        return True
    reach = 0.0
    for digit in sorted(moving, key=lambda digit: abs(digit.stride)):
        if abs(digit.stride) <= reach:
            return True
        reach += math.inf if isinstance(digit.size, Tile) else (digit.size - 1) * abs(digit.stride)
    return False


def _dense_strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _integer(number: Size) -> Size:
    if not natural_dtype(number).is_integer or (isinstance(number, Tile) and number.shape):
        raise CompileError(f"sizes, strides and offsets must be integer scalars, not {number!r}")
    return number.to(dtypes.i64) if isinstance(number, Tile) else int(number)


def _digits(size: Any, stride: Any) -> list[Digit]:
    if not isinstance(size, Sequence) and not isinstance(stride, Sequence):
        if not isinstance(size, Tile):
            static_shape(size)
        return [Digit(_integer(size), _integer(stride))]
    if not isinstance(size, Sequence) or not isinstance(stride, Sequence) or not 0 < len(size) == len(stride):
        raise CompileError(f"the sizes {size!r} and the strides {stride!r} are not nested alike")
    return [digit for parts in zip(size, stride) for digit in _digits(*parts)]


def known_divisor(number: Size) -> int:
    if not isinstance(number, Tile):
        return int(number)
    match number._value.op:
        case ops.Binary(kind="mul", a=a, b=b):
            return known_divisor(Tile(a)) * known_divisor(Tile(b))
        case ops.Binary(kind="add", a=a, b=b):
            return math.gcd(known_divisor(Tile(a)), known_divisor(Tile(b)))
        case ops.ReadParameter(divisor=divisor):
            return divisor
        case ops.Constant(value=value):
            return value
    return 1


def shared(shape: int | Sequence[int], dtype: DType = dtypes.f32) -> Tensor:
    """An uninitialised tile in the block's shared memory, indexed like a tensor. The compiler places the barriers."""
    sizes = static_shape(shape)
    dtype = dtypes.as_dtype(dtype)
    builder.current().shared_tiles += 1
    number = builder.current().shared_tiles
    buffer = Buffer("a shared tile", "shared", number, number, 16, cdiv(math.prod(sizes) * dtype.bits, 8))
    return Tensor(buffer, dtype, Geometry([[digit] for digit in map(Digit, sizes, _dense_strides(sizes))]))
