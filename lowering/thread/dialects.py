"""Declares primitives to MLIR, in its IRDL dialect, so that it checks their operands, results and attributes.

A *primitive* is an op of a thread's program that is ours and not MLIR's: `fly.load`, `nv.wgmma`, `amd.dpp`. It is close
to one instruction. The emulator has a model of each, and `binary.codegen` expands each into LLVM's operations.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import irdl

# What a register may hold, and its type in MLIR.
REGISTER_TYPES = {
    "i1": "i1",
    "i32": "i32",
    "i64": "i64",
    "f32": "f32",
    "f64": "f64",
    "global": "!llvm.ptr<1>",
    "shared": "!llvm.ptr<3>",
    "tensor_map": "!llvm.ptr",
}
_ATTRIBUTE_TYPES = {int: "#builtin.integer", str: "#builtin.string"}


class Many(NamedTuple):
    """Any number of registers of one type. A list of operands or of results may have one such run."""

    types: str


@dataclass(frozen=True, eq=False)
class Primitive:
    """Each operand and result is a register's type, or several with `|` between them."""

    name: str
    operands: Sequence[str | Many] = ()
    results: Sequence[str | Many] = ()
    attributes: Mapping[str, type[int | str]] = field(default_factory=dict)


@functools.cache
def context_for(primitives: tuple[Primitive, ...] | None = None) -> Any:
    """MLIR's context, which is kept, as making one takes longer than lowering a small kernel.

    With no declarations it takes any op unchecked, which is for reading a program that has been verified.
    """
    context = ir.Context()
    context.enable_multithreading(False)
    if primitives is None:
        context.allow_unregistered_dialects = True
        return context
    with context:
        irdl.load_dialects(ir.Module.parse(_as_irdl(primitives)))
    # The bindings look for a dialect's Python module again at each of its ops, for as long as they find none.
    for dialect in {primitive.name.partition(".")[0] for primitive in primitives}:
        sys.modules.setdefault(f"mlir.dialects.{dialect}", ModuleType(dialect))
    return context


def _as_irdl(primitives: tuple[Primitive, ...]) -> str:
    dialects: dict[str, list[str]] = {}
    for primitive in primitives:
        dialect, name = primitive.name.split(".")
        dialects.setdefault(dialect, []).extend([f"irdl.operation @{name} {{", *_constraints(primitive), "}"])
    return "\n".join(line for name, lines in dialects.items() for line in (f"irdl.dialect @{name} {{", *lines, "}"))


def _constraints(primitive: Primitive) -> Iterator[str]:
    yield from _registers("operands", primitive.operands)
    yield from _registers("results", primitive.results)
    for name, kind in primitive.attributes.items():
        yield f'%attribute_{name} = irdl.base "{_ATTRIBUTE_TYPES[kind]}"'
    listed = ", ".join(f'"{name}" = %attribute_{name}' for name in primitive.attributes)
    yield f"irdl.attributes {{{listed}}}" if listed else ""


def _registers(role: str, registers: Sequence[str | Many]) -> Iterator[str]:
    listed = []
    for index, register in enumerate(registers):
        name = f"{role}_{index}"
        types = (register.types if isinstance(register, Many) else register).split("|")
        yield from (f"%{name}_{kind} = irdl.is {REGISTER_TYPES[kind]}" for kind in types)
        yield f"%{name} = irdl.any_of({', '.join(f'%{name}_{kind}' for kind in types)})"
        listed.append(f"{name}: variadic %{name}" if isinstance(register, Many) else f"{name}: %{name}")
    yield f"irdl.{role}({', '.join(listed)})"
