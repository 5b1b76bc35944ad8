"""Runs a kernel's function on stand-ins for its arguments, and collects the tile IR."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl import dtypes, hints
from flydsl.builtins.addressing import Digit
from flydsl.builtins.messages import LOG, NeedsLog
from flydsl.builtins.tensor import Geometry, Tensor
from flydsl.builtins.tensor_tuples import TensorTuple, unite_aliases
from flydsl.dtypes import DType
from flydsl.errors import CompileError, Location
from flydsl.frames import is_authors, location_in
from flydsl.ir import Block, Buffer, Options, Parameter, Program, ops
from flydsl.ir.builder import Builder
from flydsl.ir.verifier import verify
from flydsl.objects.places import Places
from flydsl.objects.reach import places_read_by
from flydsl.tile import Tile, emit
from flydsl.tracing.attempts import settle
from flydsl.tracing.source import Source
from flydsl.tracing.state import Host

SHORT_AXIS = 1 << 27
_I32_MAX = dtypes.i32.integer_range[1]
_MAX_PARAMETER_BYTES = 4096  # that every driver passes to a kernel


@dataclass(frozen=True)
class TensorKind:
    """What a kernel is specialised on for a tensor argument."""

    dtype: DType
    size_divisors: tuple[int, ...]
    stride_divisors: tuple[int | None, ...]  # None for a stride of 1
    aligned: bool  # to 16 bytes
    small: bool  # its sizes, strides and byte offsets fit in i32
    aliases: str  # the first argument that starts at the same address
    short_axes: bool = True  # each size is below `SHORT_AXIS`, and each stride below a terabyte

    @property
    def relies_on_short_axes(self) -> bool:
        """Code for a small tensor has no need to."""
        return self.short_axes and not self.small


@dataclass(frozen=True)
class ScalarKind:
    passed_as: DType
    divisor: int = 1


@dataclass(frozen=True)
class Constant:
    value: Any = field(compare=False)
    identity: Any  # tells apart values that compare equal, such as 1, 1.0 and True


@dataclass(frozen=True)
class TupleKind:
    """A tuple or list of tensors. Each member has a kind of its own, under its `member_name`."""

    length: int


Kind = TensorKind | ScalarKind | Constant | TupleKind


def member_name(name: str, position: int) -> str:
    return f"{name}[{position}]"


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
    parameters = [_passed_as(name, kind) for name, kind in kinds.items() if isinstance(kind, TensorKind | ScalarKind)]
    program = Program(name, Location(code.co_filename, code.co_firstlineno), options, parameters, Block())
    builder = Builder(program)
    try:
        with builder.activate():
            arguments = _stand_ins(program, kinds)
            builder.log = arguments.pop(LOG, None)
            bound = inspect.BoundArguments(inspect.signature(source.function), arguments)
            returned = source.rewritten(*bound.args, **bound.kwargs)
            if builder.failure:
                raise builder.failure
            if returned is not None:
                raise CompileError("a kernel cannot return a value: store its results in a tensor argument")
    except Exception as error:
        raise _as_compile_error(error, builder) from None
    unite_aliases(program)
    verify(program)
    return program


def _passed_as(name: str, kind: TensorKind | ScalarKind) -> Parameter:
    if isinstance(kind, TensorKind):
        return Parameter(name, "pointer", dtypes.u64)
    return Parameter(name, "value", kind.passed_as)


def _stand_ins(program: Program, kinds: Mapping[str, Kind]) -> dict[str, Any]:
    """For each of the function's parameters."""
    found = {name: _stand_in(program, name, kind) for name, kind in kinds.items() if not isinstance(kind, TupleKind)}
    for name, kind in kinds.items():
        if isinstance(kind, TupleKind):
            found[name] = TensorTuple(found.pop(member_name(name, position)) for position in range(kind.length))
    _check_parameter_bytes(program)
    return found


def _check_parameter_bytes(program: Program) -> None:
    total = 0
    for parameter in program.parameters:
        size = max(parameter.dtype.bits // 8, 4)
        total += -total % size + size
    if total > _MAX_PARAMETER_BYTES:
        raise CompileError(
            f"the arguments' addresses, sizes and strides take {total:,} bytes, and a launch can pass "
            f"{_MAX_PARAMETER_BYTES:,}: give each launch fewer tensors"
        )


def _stand_in(program: Program, name: str, kind: TensorKind | ScalarKind | Constant) -> Any:
    if isinstance(kind, Constant):
        return kind.value
    if isinstance(kind, ScalarKind):
        return _read(program, _passed_as(name, kind), kind.divisor)
    return _tensor(program, name, kind)


def _read(program: Program, parameter: Parameter, divisor: int, most: int | None = None) -> Tile:
    """Integers become i64, whatever they are passed as."""
    if parameter not in program.parameters:
        program.parameters.append(parameter)
    number = program.parameters.index(parameter)
    if not parameter.dtype.is_integer:
        return emit(ops.ReadParameter(number, parameter.dtype))
    low, high = parameter.dtype.integer_range
    return emit(ops.ReadParameter(number, dtypes.i64, (0 if parameter.is_geometry else low, most or high), divisor))


def _tensor(program: Program, name: str, kind: TensorKind) -> Tensor:
    numbers = {each.argument: number for number, each in enumerate(program.parameters) if each.part == "pointer"}
    alignment = 16 if kind.aligned else max(kind.dtype.bits // 8, 1)
    buffer = Buffer(name, "global", numbers[name], numbers[kind.aliases], alignment, _I32_MAX if kind.small else None)
    width = dtypes.i32 if kind.small else dtypes.i64
    longest = SHORT_AXIS - 1 if kind.relies_on_short_axes else None
    axes = []
    for axis, (size_divisor, stride_divisor) in enumerate(zip(kind.size_divisors, kind.stride_divisors)):
        size = _read(program, Parameter(name, "size", width, axis), size_divisor, longest)
        if stride_divisor is None:
            axes.append([Digit(size, 1)])
        else:
            axes.append([Digit(size, _read(program, Parameter(name, "stride", width, axis), stride_divisor))])
    return Tensor(buffer, kind.dtype, Geometry(axes))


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
