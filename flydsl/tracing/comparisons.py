"""What rewritten comparisons call. Python would answer these at compile time, or not at all."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.tile import Tile
from flydsl.tracing import attempts
from flydsl.tracing.aliases import Spoilt


def _has_tile(value: Any) -> bool:
    return isinstance(value, Tile) or (isinstance(value, tuple | list) and any(map(_has_tile, value)))


def _inverted(holds: Any) -> Any:
    return ~holds if isinstance(holds, Tile) else not holds


def _joined(parts: Iterable[Any], decisive: bool) -> Any:
    """`or` if `decisive` is True, and otherwise `and`."""
    tiles = []
    for part in parts:
        if isinstance(part, Tile):
            tiles.append(part)
        elif bool(part) is decisive:
            return decisive
    return functools.reduce(operator.or_ if decisive else operator.and_, tiles) if tiles else not decisive


def _are_run_time_sequences(a: Any, b: Any) -> bool:
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list)) and _has_tile([a, b])


def _equals_only_itself(value: Any) -> bool:
    equality: Any = type(value).__eq__
    return equality is object.__eq__


def _is_merged(value: Any) -> bool:
    return isinstance(value, Tile) and (value._value.op is None or bool(value._value.op.blocks))


def _check_distinguishable(a: Any, b: Any) -> None:
    are_tiles = isinstance(a, Tile) and isinstance(b, Tile)
    if attempts.current().aliases.are_tied(a, b) or (are_tiles and a is not b and (_is_merged(a) or _is_merged(b))):
        raise CompileError(
            "whether these are one object depends on a run-time `if` or loop: keep that in a variable, and test it"
        )


def equal(a: Any, b: Any) -> Any:
    if _are_run_time_sequences(a, b):  # such as two tensors' shapes
        return len(a) == len(b) and _joined(map(equal, a, b), False)
    if _equals_only_itself(a):
        _check_distinguishable(a, b)
    return a == b


def unequal(a: Any, b: Any) -> Any:
    if _equals_only_itself(a):
        _check_distinguishable(a, b)
    return _inverted(equal(a, b)) if _are_run_time_sequences(a, b) else a != b


def among(item: Any, items: Any) -> Any:
    if isinstance(item, Tile) and isinstance(items, range):
        raise CompileError("a run-time value cannot be looked for in a range: write `start <= i < stop`")
    if isinstance(items, tuple | list | set | frozenset | dict) and _has_tile([item, *items]):
        return _joined((item is each if item is None or each is None else equal(item, each) for each in items), True)
    if _equals_only_itself(item):
        for partner in attempts.current().aliases.partners(item):
            if type(items) not in (tuple, list) or any(each is item or each is partner for each in items):
                _check_distinguishable(item, partner)
    return item in items


def not_among(item: Any, items: Any) -> Any:
    return _inverted(among(item, items))


def same(a: Any, b: Any) -> bool:
    for this, other in ((a, b), (b, a)):
        if isinstance(this, DType | Spoilt):  # the second refuses
            return bool(this == other)
        if isinstance(this, Tile) and isinstance(other, int | float):
            raise CompileError(f"a run-time value never `is` {other!r}: compare it with ==")
    _check_distinguishable(a, b)
    return a is b


def not_same(a: Any, b: Any) -> bool:
    return not same(a, b)
