"""Runs a kernel's function on stand-ins for its arguments, and collects the tile IR."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl import dtypes, hints
from flydsl.builtins.messages import LOG, NeedsLog
from flydsl.builtins.tensor import Digit, Tensor
from flydsl.dtypes import DType
from flydsl.errors import CompileError, Location
from flydsl.ir import Block, Buffer, Options, Program, Slot
from flydsl.objects.places import Places
from flydsl.objects.reach import places_read_by
from flydsl.tile import Tile, emit
from flydsl.tracing.attempts import settle
from flydsl.tracing.builder import Builder, is_authors, location_in
from flydsl.tracing.source import Source
from flydsl.tracing.state import Host
from flydsl.verifier import verify

_I32_MAX = dtypes.i32.integer_range[1]


@dataclass(frozen=True)
class TensorKind:
    """What a kernel is specialised on for a tensor argument."""

    dtype: DType
    size_divisors: tuple[int, ...]
    stride_divisors: tuple[int | None, ...]  # None for a stride of 1
    aligned: bool  # to 16 bytes
    small: bool  # its sizes, strides and byte offsets fit in i32
    aliases: str  # the first argument that starts at the same address


@dataclass(frozen=True)
class ScalarKind:
    passed_as: DType
    divisor: int = 1


@dataclass(frozen=True)
class Constant:
    value: Any = field(compare=False)
    identity: Any  # tells apart values that compare equal, such as 1, 1.0 and True


Kind = TensorKind | ScalarKind | Constant


def trace(source: Source, kinds: Mapping[str, Kind], options: Options) -> Program:
    host = Host(places_of(source, kinds))
    try:
        return settle(lambda: _trace(source, kinds, options), host)
    except NeedsLog:
        with_log = {**kinds, LOG: TensorKind(dtypes.i64, (2,), (None,), True, True, LOG)}
        return settle(lambda: _trace(source, with_log, options), host)


def places_of(source: Source, kinds: Mapping[str, Kind]) -> Places:
    constants = {name: kind.value for name, kind in kinds.items() if isinstance(kind, Constant)}
    return places_read_by(source.function, constants)


def _trace(source: Source, kinds: Mapping[str, Kind], options: Options) -> Program:
    code = source.function.__code__
    name = re.sub(r"\W", "_", source.function.__name__, flags=re.ASCII)
    # What changes from one launch to the next comes first, so that a launch rewrites one short stretch of bytes.
    slots = [
        Slot(name, "pointer", dtypes.u64) if isinstance(kind, TensorKind) else Slot(name, "value", kind.passed_as)
        for name, kind in kinds.items()
        if not isinstance(kind, Constant)
    ]
    program = Program(name, Location(code.co_filename, code.co_firstlineno), options, slots, Block())
    builder = Builder(program)
    try:
        with builder.activate():
            arguments = {name: _stand_in(program, name, kind) for name, kind in kinds.items()}
            builder.log = arguments.pop(LOG, None)
            bound = inspect.BoundArguments(inspect.signature(source.function), arguments)
            returned = source.rewritten(*bound.args, **bound.kwargs)
            if builder.failure:
                raise builder.failure
            if returned is not None:
                raise CompileError("a kernel cannot return a value: store its results in a tensor argument")
    except Exception as error:
        raise _as_compile_error(error, builder) from None
    verify(program)
    return program


def _stand_in(program: Program, name: str, kind: Kind) -> Any:
    if isinstance(kind, Constant):
        return kind.value

    def parameter(slot: Slot, low: int, divisor: int) -> Tile:
        if slot not in program.slots:
            program.slots.append(slot)
        number = program.slots.index(slot)
        if not slot.dtype.is_integer:
            return emit("parameter", [], slot.dtype, (), slot=number)
        return emit(
            "parameter", [], dtypes.i64, (), slot=number, limits=(low, slot.dtype.integer_range[1]), divisor=divisor
        )

    if isinstance(kind, ScalarKind):
        return parameter(Slot(name, "value", kind.passed_as), kind.passed_as.integer_range[0], kind.divisor)
    numbers = {slot.argument: number for number, slot in enumerate(program.slots) if slot.part == "pointer"}
    alignment = 16 if kind.aligned else max(kind.dtype.bits // 8, 1)
    buffer = Buffer(name, "global", numbers[name], numbers[kind.aliases], alignment, _I32_MAX if kind.small else None)
    width = dtypes.i32 if kind.small else dtypes.i64
    axes = []
    for axis, (size_divisor, stride_divisor) in enumerate(zip(kind.size_divisors, kind.stride_divisors)):
        size = parameter(Slot(name, "size", width, axis), 0, size_divisor)
        stride = 1 if stride_divisor is None else parameter(Slot(name, "stride", width, axis), 0, stride_divisor)
        axes.append([Digit(size, stride)])
    return Tensor(buffer, kind.dtype, axes)


def _as_compile_error(error: Exception, builder: Builder) -> CompileError:
    """Whatever went wrong while the author's code ran, as an error at the author's innermost line."""
    location = builder.program.location
    entry = error.__traceback__
    while entry is not None:
        if is_authors(entry.tb_frame):
            location = location_in(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    if isinstance(error, CompileError):
        return CompileError(error.message, error.location or location)
    named = re.search(r"variable '(\w+)'", str(error)) if isinstance(error, NameError) else None
    if named and (reason := builder.unbound.get(named[1])):
        return CompileError(f"`{named[1]}` {reason}", location)
    return CompileError(hints.with_advice(traceback.format_exception_only(error)[-1].strip()), location)
