"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

from flydsl import dtypes
from flydsl.builtins.arithmetic import as_mask, where
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import (
    as_tile,
    broadcast_shape,
    count_axes,
    is_tensor,
    natural_dtype,
    static_integer,
    with_rank,
)
from flydsl.builtins.shapes import arange, expand_ellipsis, static_slice
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.layouts import Shape
from flydsl.tile import Operand, Tile
from flydsl.tracing import builder

if TYPE_CHECKING:
    from flydsl.builtins.tensor import Tensor

Cache = Literal["default", "stream", "l2"]
Order = Literal["relaxed", "acquire", "release", "acq_rel"]
Scope = Literal["block", "device", "system"]


def unambiguous(subscript: Any) -> Any:
    """Refuses `x[rows, cols]`, which pairs the indices up where most authors mean every combination."""
    if isinstance(subscript, list):  # to NumPy it is several positions along one axis
        raise CompileError("a list is not a subscript: write x[i, j] for two axes, or index one axis with a tile")
    items = subscript if isinstance(subscript, tuple) else ()
    if len({item._value for item in items if isinstance(item, Tile) and item.ndim == 1}) > 1 and all(
        item.ndim <= 1 for item in items if isinstance(item, Tile)
    ):
        raise CompileError(
            "two 1-D tiles as subscripts are ambiguous: write x[rows[:, None], cols] for every combination, "
            "or fly.load(x, (rows, cols)) and fly.store(x, (rows, cols), value) for pairs"
        )
    return subscript


def _indices(tensor: Tensor, subscript: Any) -> list[Tile]:
    """One index for each axis."""
    if not is_tensor(tensor):
        raise CompileError(f"expected a tensor argument or a shared tile, got {tensor!r}")
    items = expand_ellipsis(tuple(subscript) if isinstance(subscript, list) else subscript, tensor.ndim)
    if len(items) != tensor.ndim:
        raise CompileError(
            f"{tensor._buffer.name} has {count_axes(tensor.ndim)}, and takes one index for each axis: got {len(items)}"
        )
    for item in items:
        if not isinstance(item, slice) and (item is None or not natural_dtype(item).is_integer):
            raise CompileError(f"an index must be an integer or a tile of integers, not {item!r}")
        if not isinstance(item, slice | Tile) and item < 0:
            raise CompileError(f"index {item} does not count from the end in a kernel: write x.shape[axis] - {-item}")
    if not any(isinstance(item, slice) for item in items):
        return [as_tile(item) for item in items]
    if sum(isinstance(item, Tile) and item.ndim > 0 for item in items) > 1:
        raise CompileError("slices combine with one tile of indices at most: use fly.arange for the other axes")
    tiles = [
        _slice(item, size) if isinstance(item, slice) else as_tile(item) for item, size in zip(items, tensor.shape)
    ]
    return [
        tile.reshape(*tile.shape, *[1] * sum(later.ndim for later in tiles[axis + 1 :])) if tile.shape else tile
        for axis, tile in enumerate(tiles)
    ]


def _slice(item: slice, size: Any) -> Tile:
    if isinstance(size, Tile):
        descends = item.step is not None and static_integer(item.step, "a slice's step") < 0
        if descends and item.start is not None and item.stop is None:
            return _slice(item, static_integer(item.start, "a slice's bound") + 1)
        if item.stop is None or (descends and item.start is None):
            raise CompileError("this axis's size is not known at compile time: index it with fly.arange(N)")
        stop = static_integer(item.stop, "a slice's bound (write start + fly.arange(N) instead)")
        start = static_integer(0 if item.start is None else item.start, "a slice's bound")
        if min(start, stop) < 0:
            raise CompileError("a slice does not count from the end of an axis whose size is a run-time value")
        size = max(start + 1, stop)
    positions = static_slice(item, size)
    return arange(positions.start, positions.stop, positions.step)


def _access(
    name: str, tensor: Tensor, subscript: Any, mask: Operand | None, values: Sequence[Operand], **attrs: Any
) -> list[Tile]:
    indices = _indices(tensor, subscript)
    stored = [convert_losslessly(value, tensor.dtype, tensor._buffer.name) for value in values]
    enabled = as_mask(True if mask is None else mask, "a mask")
    shape = broadcast_shape([index.shape for index in indices])
    if name == "store":
        _check_fits(stored[0], shape, "value")
        _check_fits(enabled, shape, "mask")
    shape = broadcast_shape([shape, enabled.shape, *(tile.shape for tile in stored)])
    digits = []
    for index, axis in zip(indices, tensor._axes):
        minor: list[Tile] = []
        for digit in reversed(axis[1:]):
            index = index.to(dtypes.i64)
            minor.insert(0, index % digit.size)
            index = index // digit.size
        digits += [index, *minor]
    operands = [tensor._view, *(with_rank(tile, len(shape)) for tile in (enabled, *digits, *stored))]
    types = [] if name == "store" else [(tensor.dtype, shape)]
    op = builder.current().append(name, [tile._value for tile in operands], types, shape=shape, **attrs)
    return [Tile(result) for result in op.results]


def _check_fits(tile: Tile, shape: Shape, what: str) -> None:
    trailing = zip(reversed(tile.shape), [*reversed(shape), *[1] * tile.ndim])
    if any(size not in (1, room) for size, room in trailing):
        raise CompileError(f"the {what} has shape {tile.shape}, which does not broadcast to the indices' {shape}")


def _choice(value: object, choices: Any, what: str) -> Any:
    if not isinstance(value, str) or value not in get_args(choices):
        raise CompileError(f"{what} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}")
    return value


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise CompileError(f"{what} must be True or False at compile time, not {value!r}")
    return value


def load(
    tensor: Tensor,
    indices: Any,
    *,
    mask: Operand | None = True,
    other: Operand | None = None,
    cache: Cache = "default",
    early: bool = False,
    check: bool = True,
) -> Tile:
    """`tensor[indices]`, with `other` (or zero bits) where the mask is false or an index is outside its axis.

    `cache="stream"` marks data that is read once, and `"l2"` bypasses the first-level cache. An `early` load does
    not wait for the previous kernel under dependent launch. `check=False` waives the bounds checks.
    """
    attrs = {"cache": _choice(cache, Cache, "cache"), "early": _flag(early, "early"), "check": _flag(check, "check")}
    (loaded,) = _access("load", tensor, indices, mask, [], **attrs)
    if other is None:
        return loaded
    filler = convert_losslessly(other, tensor.dtype, tensor._buffer.name)
    _check_fits(filler, loaded.shape, "`other` value")
    op = loaded._value.op
    assert op is not None
    enabled = builder.current().append("accessible", op.operands, [(dtypes.bool, loaded.shape)], check=check).result
    return where(Tile(enabled), loaded, filler)


def store(tensor: Tensor, indices: Any, value: Operand, *, mask: Operand | None = True, check: bool = True) -> None:
    """`tensor[indices] = value`, where the mask is true."""
    _access("store", tensor, indices, mask, [value], check=_flag(check, "check"))


_WORDS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)


def _atomic(
    kind: str,
    allowed: Sequence[DType],
    tensor: Tensor,
    indices: Any,
    values: Sequence[Operand],
    mask: Operand | None,
    order: Order,
    scope: Scope,
) -> Tile:
    if getattr(tensor, "dtype", allowed[0]) not in allowed:
        raise CompileError(f"fly.atomic_{kind} works on {', '.join(map(str, allowed))}, not {tensor.dtype}")
    attrs = {"kind": kind, "order": _choice(order, Order, "order"), "scope": _choice(scope, Scope, "scope")}
    return _access("atomic", tensor, indices, mask, values, check=True, **attrs)[0]


class Atomic(Protocol):
    def __call__(
        self,
        tensor: Tensor,
        indices: Any,
        value: Operand,
        *,
        mask: Operand | None = True,
        order: Order = "relaxed",
        scope: Scope = "device",
    ) -> Tile: ...


def _define_atomic(kind: str, *floats: DType) -> Atomic:
    def atomic(
        tensor: Tensor,
        indices: Any,
        value: Operand,
        *,
        mask: Operand | None = True,
        order: Order = "relaxed",
        scope: Scope = "device",
    ) -> Tile:
        """Updates `tensor[indices]` once for each element, indivisibly, and returns what each update found there."""
        return _atomic(kind, (*_WORDS, *floats), tensor, indices, [value], mask, order, scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{kind}"
    return atomic


atomic_add = _define_atomic("add", dtypes.f32, dtypes.f16, dtypes.bf16)
atomic_min = _define_atomic("min", dtypes.f32)
atomic_max = _define_atomic("max", dtypes.f32)
atomic_exchange = _define_atomic("exchange", dtypes.f32)
atomic_and = _define_atomic("and")
atomic_or = _define_atomic("or")
atomic_xor = _define_atomic("xor")


def atomic_cas(
    tensor: Tensor,
    indices: Any,
    expected: Operand,
    value: Operand,
    *,
    mask: Operand | None = True,
    order: Order = "relaxed",
    scope: Scope = "device",
) -> Tile:
    """Stores `value` where the tensor holds `expected`, and returns what it held."""
    return _atomic("cas", _WORDS, tensor, indices, [expected, value], mask, order, scope)
