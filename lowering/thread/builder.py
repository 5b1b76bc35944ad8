"""A thin layer over MLIR's op builders: operators on registers, and each pure op built only once."""

from __future__ import annotations

import contextlib
import struct
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from mlir import ir

from flydsl.errors import Location
from flydsl.lowering.thread.build_time import BuildTime

_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = {"eq": 1, "lt": 4, "le": 5, "ne": 13}  # `ne` holds for NaN, and the others do not


# The bindings look for a dialect's Python module again at each of its ops, for as long as they find none.
for _dialect in ("fly", "nv", "amd"):
    sys.modules.setdefault(f"mlir.dialects.{_dialect}", ModuleType(_dialect))


def new_context() -> Any:
    context = ir.Context()
    context.allow_unregistered_dialects = True  # for the primitives: fly.*, nv.* and amd.*
    context.enable_multithreading(False)
    return context


def _operator(name: str, float_name: str = "") -> Callable[[Reg, Reg | float], Reg]:
    return lambda a, b: a.builder.pure(f"arith.{float_name if a.type == 'f32' else name}", [a, a.like(b)], a.type)


class Reg:
    """A value in one thread: i1, i32, i64, f32 or a pointer. Narrower types ride in an i32."""

    __slots__ = ("builder", "constant", "last_seen", "symbols", "type", "value")

    def __init__(self, builder: Builder, value: Any, type: str, constant: int | None = None) -> None:
        self.builder, self.value, self.type = builder, value, type
        self.constant = constant  # its bits
        self.last_seen = builder.build_time.size  # how far the kernel had come at its definition or latest use
        self.symbols: dict[Any, Any] = {}  # symbolic integers that stand for it, or for parts of it

    @property
    def bits(self) -> int:
        return int(self.type[1:])

    def like(self, other: Reg | float) -> Reg:
        if isinstance(other, Reg):
            return other
        bits = struct.unpack("I", struct.pack("f", other))[0] if self.type == "f32" else int(other)
        return self.builder.constant(bits, self.type)

    __add__ = _operator("addi", "addf")
    __sub__ = _operator("subi", "subf")
    __mul__ = _operator("muli", "mulf")
    __xor__ = _operator("xori")

    def __and__(self, other: Reg | int) -> Reg:
        a, b = (self, self.like(other))[:: 1 if self.constant is None else -1]
        if b.constant == 0 or b is a:
            return b
        return a if b.constant == (1 << b.bits) - 1 else self.builder.pure("arith.andi", [a, b], a.type)

    def __or__(self, other: Reg | int) -> Reg:
        a, b = (self, self.like(other))[:: 1 if self.constant is None else -1]
        if b.constant == 0:
            return a
        return b if b.constant == (1 << b.bits) - 1 else self.builder.pure("arith.ori", [a, b], a.type)

    def __invert__(self) -> Reg:
        return self ^ -1 if self.constant is None else self.like(~self.constant)

    def __lshift__(self, count: Reg | int) -> Reg:
        return self.call("arith.shli", count) if count else self

    def __rshift__(self, count: Reg | int) -> Reg:
        """Logical."""
        return self.call("arith.shrui", count) if count else self

    def call(self, name: str, *others: Reg | float, **attrs: Any) -> Reg:
        """A pure op whose operands and result all have this type."""
        return self.builder.pure(name, [self, *map(self.like, others)], self.type, **attrs)

    def compare(self, predicate: str, other: Reg | float) -> Reg:
        if self.type == "f32":
            return self.builder.pure(
                "arith.cmpf", [self, self.like(other)], "i1", predicate=_FLOAT_PREDICATES[predicate]
            )
        number = _INTEGER_PREDICATES.index(predicate)
        return self.builder.pure("arith.cmpi", [self, self.like(other)], "i1", predicate=number)

    def select(self, then: Reg | float, otherwise: Reg | float) -> Reg:
        """One of the two must be a register."""
        typed = then if isinstance(then, Reg) else otherwise
        assert isinstance(typed, Reg)
        a, b = typed.like(then), typed.like(otherwise)
        if self.constant is not None or a is b:
            return a if self.constant else b
        return self.builder.pure("arith.select", [self, a, b], a.type)

    def bitcast(self, type: str) -> Reg:
        if type == self.type:
            return self
        if self.constant is not None:
            return self.builder.constant(self.constant, type)
        result = self.builder.pure("arith.bitcast", [self], type)
        self.builder.known.setdefault(("arith.bitcast", (result,), ()), [self])
        return result

    def resize(self, bits: int, signed: bool = False) -> Reg:
        if bits == self.bits:
            return self
        name = "trunci" if bits < self.bits else "extsi" if signed else "extui"
        if self.constant is not None and name != "extsi":
            return self.builder.constant(self.constant, f"i{bits}")
        return self.builder.pure(f"arith.{name}", [self], f"i{bits}", key=bits)


class Builder:
    def __init__(self, context: Any, build_time: BuildTime) -> None:
        self.context = context
        self.build_time = build_time
        self.known: ChainMap[Any, Any] = ChainMap()  # what has been built, in the blocks that enclose this one
        self._types = {name: ir.Type.parse(name, context) for name in ("i1", "i32", "i64", "f32")}
        self._types |= {
            "global": ir.Type.parse("!llvm.ptr<1>", context),
            "tensor_map": ir.Type.parse("!llvm.ptr", context),
            "shared": ir.Type.parse("!llvm.ptr<3>", context),
        }
        self._constants: dict[tuple[int, str], Reg] = {}
        self._entry: Any = None
        self._point: Any = None
        self._location = ir.Location.unknown(context)
        self.source = Location("", 0)

    def type(self, name: str) -> Any:
        return self._types[name]

    def at(self, source: Location) -> None:
        self.source = source
        file = source.file.replace('"', "'")  # ptxas cannot read an escaped quote in a file's name
        self._location = ir.Location.file(
            file, source.line, source.column, source.line, source.end_column, context=self.context
        )

    def begin(self, block: Any) -> None:
        self._entry, self._point = block, ir.InsertionPoint(block)

    def create(
        self, name: str, operands: Sequence[Reg] = (), types: Sequence[str] = (), regions: int = 0, **attrs: Any
    ) -> Any:
        """A new operation, whatever its effects."""
        self.build_time.add(name, operands, self.source)
        attributes = {key: self.attribute(value) for key, value in attrs.items()}
        results, values = [self._types[kind] for kind in types], [operand.value for operand in operands]
        return ir.Operation.create(name, results, values, attributes, None, regions, self._location, self._point)

    def attribute(self, value: int | str) -> Any:
        if isinstance(value, str):
            return ir.StringAttr.get(value, self.context)
        return ir.IntegerAttr.get(self._types["i64"], value)

    def wrap(self, values: Sequence[Any], types: Sequence[str]) -> list[Reg]:
        return [Reg(self, value, kind) for value, kind in zip(values, types, strict=True)]

    def effect(self, name: str, operands: Sequence[Reg] = (), types: Sequence[str] = (), **attrs: Any) -> list[Reg]:
        return self.wrap(self.create(name, operands, types, **attrs).results, types)

    def pure(self, name: str, operands: Sequence[Reg], type: str, key: Any = None, **attrs: Any) -> Reg:
        """`key` tells apart ops that differ only in their result's type."""
        identity = name, tuple(operands), (*attrs.values(), key) if key else tuple(attrs.values())
        found: list[Reg] | None = self.known.get(identity)
        if found is None:
            found = self.known[identity] = self.effect(name, operands, [type], **attrs)
        return found[0]

    def constant(self, bits: int, type: str = "i32") -> Reg:
        width = int(type[1:])
        bits &= (1 << width) - 1
        if (bits, type) not in self._constants:
            kind = self._types[type]
            if type == "f32":
                value = ir.Attribute.parse(f"0x{bits:08X} : f32", self.context)  # keeps a NaN's payload
            else:
                value = ir.IntegerAttr.get(kind, bits - (bits >> width - 1 << width))
            start = ir.InsertionPoint.at_block_begin(self._entry)
            op = ir.Operation.create("arith.constant", [kind], [], {"value": value}, loc=self._location, ip=start)
            self._constants[bits, type] = Reg(self, op.result, type, bits)
        return self._constants[bits, type]

    def truth(self, value: bool) -> Reg:
        return self.constant(value, "i1")

    @contextlib.contextmanager
    def region(self, op: Any, index: int, types: Sequence[str] = ()) -> Iterator[list[Reg]]:
        """Builds inside a new block of one of an operation's regions."""
        block = ir.Block.create_at_start(
            op.regions[index], [self._types[t] for t in types], [self._location] * len(types)
        )
        outer = self._point
        self._point, self.known = ir.InsertionPoint(block), self.known.new_child()
        try:
            yield self.wrap(block.arguments, types)
        finally:
            self._point, self.known = outer, self.known.parents

    def branch(
        self,
        condition: Reg,
        types: Sequence[str],
        then: Callable[[], Sequence[Reg] | None],
        otherwise: Callable[[], Sequence[Reg] | None] = lambda: None,
    ) -> list[Reg]:
        if condition.constant is not None:
            return list((then if condition.constant else otherwise)() or ())
        op = self.create("scf.if", [condition], types, regions=2)
        for index, arm in enumerate((then, otherwise)):
            with self.region(op, index):
                self.create("scf.yield", arm() or ())
        return self.wrap(op.results, types)
