"""A tuple of tensors as a kernel sees it, and the member that a run-time index chooses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from flydsl import dtypes
from flydsl.builtins.addressing import Digit, Size
from flydsl.builtins.arithmetic import where
from flydsl.builtins.casts import convert
from flydsl.builtins.operands import count_axes
from flydsl.builtins.tensor import Choice, Geometry, Tensor, known_divisor
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import ChosenBuffer, Program, ops
from flydsl.tile import Tile


class TensorTuple(tuple[Tensor, ...]):
    """Python's tuple, which also takes a run-time index. One that is out of range gives a tensor with no elements."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Tile):
            return _chosen(self, index)
        if isinstance(index, slice):
            return TensorTuple(super().__getitem__(index))
        if isinstance(index, tuple):
            raise CompileError("a tuple of tensors takes one index: choose the tensor first, as in xs[i][row, cols]")
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise CompileError(f"index {index} is out of range for a tuple of {len(self)} tensors")
        return super().__getitem__(index)

    def __add__(self, others: Any) -> Any:
        joined = super().__add__(others)
        return TensorTuple(joined) if all(isinstance(other, Tensor) for other in others) else joined


def _chosen(members: Sequence[Tensor], index: Tile) -> Tensor:
    if index.shape or not index.dtype.is_integer:
        raise CompileError(f"a tuple of tensors takes one integer scalar as its index, not {index!r}")
    _check_are_alike(members)
    index = index.to(dtypes.i64)
    buffer = _buffer_for(members)
    width = dtypes.i64 if buffer.max_bytes is None else dtypes.i32
    is_chosen = [index == position for position in range(len(members))]
    axes = []
    for axis in range(members[0].ndim):
        size = _select(is_chosen, [member.shape[axis] for member in members], width)
        strides = [member.stride(axis) for member in members]
        is_contiguous = not any(isinstance(stride, Tile) for stride in strides)
        axes.append([Digit(size, 1 if is_contiguous else _select(is_chosen, strides, width))])
    # Members that start at one address may give one element different indices.
    may_overlap = len({member.aliases for member in buffer.members}) < len(members)
    choice = Choice(index, exists=(index >= 0) & (index < len(members)))
    return Tensor(buffer, members[0].dtype, Geometry(axes, may_overlap=may_overlap, choice=choice))


def _check_are_alike(members: Sequence[Tensor]) -> None:
    if not members:
        raise CompileError("this tuple has no tensors for a run-time index to choose from")
    first = members[0]
    for member in members:
        if not member._is_argument:
            raise CompileError("a run-time index chooses among the kernel's arguments, and not views or shared tiles")
        if member.dtype is not first.dtype or member.ndim != first.ndim:
            raise CompileError(
                f"a run-time index needs tensors of one type and rank, but {_describe(first)} and {_describe(member)}: "
                "loop over the tuple itself, or with fly.static_range"
            )


def _describe(tensor: Tensor) -> str:
    return f"{tensor._buffer.name} is {tensor.dtype} with {count_axes(tensor.ndim)}"


def _buffer_for(members: Sequence[Tensor]) -> ChosenBuffer:
    """It promises only what holds of every member."""
    buffers = tuple(member._buffer for member in members)
    first = buffers[0]
    tuple_names = dict.fromkeys(buffer.name.partition("[")[0] for buffer in buffers)
    return ChosenBuffer(
        name=f"{' or '.join(tuple_names)}[…]",
        space="global",
        number=first.number,
        aliases=first.aliases,
        alignment=min(buffer.alignment for buffer in buffers),
        max_bytes=first.max_bytes if all(buffer.max_bytes for buffer in buffers) else None,
        members=buffers,
    )


def _select(is_chosen: Sequence[Tile], numbers: Sequence[Size], width: DType) -> Tile:
    """The chosen one of some sizes or strides, or 0. Their common divisor stays in plain sight, for wide accesses."""
    divisor = math.gcd(*map(known_divisor, numbers))
    quotient = convert(0, width)
    for condition, number in zip(is_chosen, numbers):
        quotient = where(condition, convert(number // divisor, width), quotient)
    return quotient.to(dtypes.i64) * divisor


def unite_aliases(program: Program) -> None:
    """Makes the members of each run-time choice count as one tensor, so that accesses to them are kept in order."""
    views = [view for view in program.body.find(ops.View) if view.buffer.space == "global"]
    lowest = {view.buffer.aliases: view.buffer.aliases for view in views}
    for view in views:
        united = {lowest[member.aliases] for member in view.buffer.candidates}
        if len(united) > 1:
            lowest = {aliases: min(united) if now in united else now for aliases, now in lowest.items()}
    for view in views:
        view.buffer = dataclasses.replace(view.buffer, aliases=lowest[view.buffer.aliases])
