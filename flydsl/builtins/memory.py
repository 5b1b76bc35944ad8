"""Loads, stores and atomics."""

from __future__ import annotations

from typing import Any, Literal, Protocol, get_args

from flydsl import dtypes
from flydsl.builtins import addressing
from flydsl.builtins.arithmetic import minimum, where
from flydsl.builtins.casts import convert_losslessly
from flydsl.builtins.operands import static_flag
from flydsl.builtins.tensor import Tensor
from flydsl.builtins.tensor_like import TensorLike
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import builder, ops
from flydsl.ir.ops import Cache, Order, Scope
from flydsl.tile import Operand, Tile, emit

__all__ = [
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "atomic_xor",
    "load",
    "prefetch",
    "store",
]

_WORDS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_ATOMIC_FLOATS: dict[ops.AtomicKind, tuple[DType, ...]] = {
    "add": (dtypes.f64, dtypes.f32, dtypes.f16, dtypes.bf16),
    "min": (dtypes.f64, dtypes.f32),
    "max": (dtypes.f64, dtypes.f32),
    "exchange": (dtypes.f64, dtypes.f32),
    "load": (dtypes.f64, dtypes.f32),
    "store": (dtypes.f64, dtypes.f32),
}
LoadOrder = Literal["relaxed", "acquire"]
StoreOrder = Literal["relaxed", "release"]


def _view_of(tensor: object) -> addressing.View:
    if not isinstance(tensor, Tensor):
        raise CompileError(f"expected a tensor argument or a shared tile, got {tensor!r}")
    return tensor._view


def _choice(value: object, choices: Any, what: str) -> Any:
    if not isinstance(value, str) or value not in get_args(choices):
        raise CompileError(f"{what} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}")
    return value


def load(
    tensor: TensorLike,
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
    cache = _choice(cache, Cache, "cache")
    early = static_flag(early, "early")
    check = static_flag(check, "check")
    view = _view_of(tensor)
    enabled, digits, _, shape = addressing.operands(view, indices, mask)
    loaded = emit(ops.Load(view.value, enabled, digits, shape, check, cache, early))
    if other is None:
        return loaded
    filler = convert_losslessly(other, tensor.dtype, view.name)
    addressing.check_fits(filler, shape, "`other` value")
    was_read = emit(ops.Accessible(view.value, enabled, list(digits), shape, check))
    return where(was_read, loaded, filler)


def store(
    tensor: TensorLike,
    indices: Any,
    value: Operand,
    *,
    mask: Operand | None = True,
    cache: Cache = "default",
    check: bool = True,
) -> None:
    """`tensor[indices] = value`, where the mask is true.

    `cache="stream"` marks data that will not be read soon, and `"l2"` keeps it out of the first-level cache.
    """
    cache = _choice(cache, Cache, "cache")
    check = static_flag(check, "check")
    addressing.store(_view_of(tensor), indices, value, mask, check, cache)


def prefetch(tensor: TensorLike, indices: Any, length: Operand) -> None:
    """Starts to bring `length` elements into the cache, from `tensor[indices]` along the last axis, or up to its end.

    It is only a hint, and never waits. A target that cannot take it, or an axis whose stride is not 1, ignores it.
    """
    view = _view_of(tensor)
    enabled, digits, _, shape = addressing.operands(view, indices, True)
    count = convert_losslessly(length, dtypes.i64, "the length of a prefetch")
    if shape or count.shape or not digits:
        raise CompileError("fly.prefetch takes a scalar index for each of a tensor's axes, and a scalar length")
    last = view.axes[-1][-1]
    if isinstance(last.stride, int) and last.stride == 1:
        count = minimum(count, last.size - Tile(digits[-1]).to(dtypes.i64))
        builder.current().append(ops.PrefetchRun(view.value, enabled, digits, shape, True, count._value))


def _atomic_view(kind: ops.AtomicKind, tensor: TensorLike) -> addressing.View:
    view = _view_of(tensor)
    allowed = (*_WORDS, *_ATOMIC_FLOATS.get(kind, ()))
    if tensor.dtype not in allowed:
        raise CompileError(f"fly.atomic_{kind} works on {', '.join(map(str, allowed))}, not {tensor.dtype}")
    return view


def _update(
    kind: ops.AtomicKind, view: addressing.View, given: addressing.Operands, order: Order, scope: Scope
) -> Tile:
    order = _choice(order, Order, "order")
    scope = _choice(scope, Scope, "scope")
    mask, indices, values, shape = given
    return emit(ops.Atomic(view.value, mask, indices, shape, True, values, kind, order, scope))


class Atomic(Protocol):
    def __call__(
        self,
        tensor: TensorLike,
        indices: Any,
        value: Operand,
        *,
        mask: Operand | None = True,
        order: Order = "relaxed",
        scope: Scope = "device",
    ) -> Tile: ...


def _define_atomic(kind: ops.AtomicKind) -> Atomic:
    def atomic(
        tensor: TensorLike,
        indices: Any,
        value: Operand,
        *,
        mask: Operand | None = True,
        order: Order = "relaxed",
        scope: Scope = "device",
    ) -> Tile:
        """Updates `tensor[indices]` once for each element, indivisibly, and returns what each update found there."""
        view = _atomic_view(kind, tensor)
        return _update(kind, view, addressing.operands(view, indices, mask, [value]), order, scope)

    atomic.__name__ = atomic.__qualname__ = f"atomic_{kind}"
    return atomic


atomic_add = _define_atomic("add")
atomic_min = _define_atomic("min")
atomic_max = _define_atomic("max")
atomic_exchange = _define_atomic("exchange")
atomic_and = _define_atomic("and")
atomic_or = _define_atomic("or")
atomic_xor = _define_atomic("xor")


def atomic_cas(
    tensor: TensorLike,
    indices: Any,
    expected: Operand,
    value: Operand,
    *,
    mask: Operand | None = True,
    order: Order = "relaxed",
    scope: Scope = "device",
) -> Tile:
    """Stores `value` where the tensor holds `expected`, and returns what it held."""
    view = _atomic_view("cas", tensor)
    return _update("cas", view, addressing.operands(view, indices, mask, [expected, value]), order, scope)


def atomic_load(
    tensor: TensorLike,
    indices: Any,
    *,
    mask: Operand | None = True,
    order: LoadOrder = "relaxed",
    scope: Scope = "device",
) -> Tile:
    """Reads `tensor[indices]` afresh, and each element whole, though other blocks may be updating it."""
    view = _atomic_view("load", tensor)
    order = _choice(order, LoadOrder, "the order of a load")
    return _update("load", view, addressing.operands(view, indices, mask), order, scope)


def atomic_store(
    tensor: TensorLike,
    indices: Any,
    value: Operand,
    *,
    mask: Operand | None = True,
    order: StoreOrder = "relaxed",
    scope: Scope = "device",
) -> None:
    """Writes each element of `tensor[indices]` whole, for other blocks to read atomically."""
    view = _atomic_view("store", tensor)
    order = _choice(order, StoreOrder, "the order of a store")
    scope = _choice(scope, Scope, "scope")
    enabled, digits, values, shape = addressing.operands(view, indices, mask, [value], is_store=True)
    store = ops.Atomic(view.value, enabled, digits, shape, True, values, "store", order, scope, returns_old=False)
    builder.current().append(store)
