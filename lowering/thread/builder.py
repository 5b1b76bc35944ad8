"""A thin layer over MLIR's op builders: operators on registers, and each pure op built only once."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from mlir import ir

from flydsl import dtypes
from flydsl.errors import Location
from flydsl.lowering.thread.build_time import BuildTime
from flydsl.lowering.thread.dialects import REGISTER_TYPES, Primitive

INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = {"eq": 1, "lt": 4, "le": 5, "ne": 13}  # `ne` holds for NaN, and the others do not

Operation = Primitive | str  # one of ours, or the name of one of MLIR's
_Built = TypeVar("_Built")


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Reg, Reg | float], Reg]:
    return lambda a, b: a.call(on_floats if a.is_float else on_integers, b)


class Reg:
    """A value in one thread, of one of the `REGISTER_TYPES`."""

    __slots__ = ("builder", "constant", "last_seen", "symbols", "type", "value")

    def __init__(self, builder: Builder, value: Any, type: str, constant: int | None = None) -> None:
        self.builder = builder
        self.value = value
        self.type = type
        self.constant = constant  # its bits
        self.last_seen = builder.build_time.size
        self.symbols: dict[Any, Any] = {}  # symbolic integers that stand for it, or for parts of it

    @property
    def bits(self) -> int:
        return int(self.type[1:])

    @property
    def is_float(self) -> bool:
        return self.type in ("f32", "f64")

    def like(self, other: Reg | float) -> Reg:
        """A number as a constant of this register's type."""
        if isinstance(other, Reg):
            return other
        bits = dtypes.encode(other, dtypes.BY_NAME[self.type]) if self.is_float else int(other)
        return self.builder.constant(bits, self.type)

    def call(self, operation: Operation, *others: Reg | float, **attrs: Any) -> Reg:
        """A pure op whose operands and result all have this type."""
        return self.builder.pure(operation, [self, *map(self.like, others)], self.type, **attrs)

    __add__ = _operator("arith.addi", "arith.addf")
    __sub__ = _operator("arith.subi", "arith.subf")
    __mul__ = _operator("arith.muli", "arith.mulf")
    __xor__ = _operator("arith.xori")

    def _with_constant_last(self, other: Reg | int) -> tuple[Reg, Reg]:
        return (self, self.like(other)) if self.constant is None else (self.like(other), self)

    def _has_every_bit(self) -> bool:
        return self.constant == (1 << self.bits) - 1

    def __and__(self, other: Reg | int) -> Reg:
        a, b = self._with_constant_last(other)
        if b.constant == 0 or b is a:
            return b
        return a if b._has_every_bit() else a.call("arith.andi", b)

    def __or__(self, other: Reg | int) -> Reg:
        a, b = self._with_constant_last(other)
        if b.constant == 0:
            return a
        return b if b._has_every_bit() else a.call("arith.ori", b)

    def __invert__(self) -> Reg:
        return self ^ -1 if self.constant is None else self.like(~self.constant)

    def __lshift__(self, count: Reg | int) -> Reg:
        return self.call("arith.shli", count) if count else self

    def __rshift__(self, count: Reg | int) -> Reg:
        """Logical."""
        return self.call("arith.shrui", count) if count else self

    def compare(self, predicate: str, other: Reg | float) -> Reg:
        operands = [self, self.like(other)]
        if self.is_float:
            return self.builder.pure("arith.cmpf", operands, "i1", predicate=_FLOAT_PREDICATES[predicate])
        return self.builder.pure("arith.cmpi", operands, "i1", predicate=INTEGER_PREDICATES.index(predicate))

    def select(self, then: Reg | float, otherwise: Reg | float) -> Reg:
        """One of the two must be a register."""
        typed = then if isinstance(then, Reg) else otherwise
        assert isinstance(typed, Reg)
        a = typed.like(then)
        b = typed.like(otherwise)
        if self.constant is not None or a is b:
            return a if self.constant else b
        return self.builder.pure("arith.select", [self, a, b], a.type)

    def bitcast(self, type: str) -> Reg:
        if type == self.type:
            return self
        if self.constant is not None:
            return self.builder.constant(self.constant, type)
        result = self.builder.pure("arith.bitcast", [self], type)
        self.builder.known.setdefault(("arith.bitcast", (result,), self.type), self)  # the way back
        return result

    def as_float(self, type: str) -> Reg:
        """A float of either width as one of this width."""
        if type == self.type:
            return self
        return self.builder.pure("arith.extf" if type == "f64" else "arith.truncf", [self], type)

    def resize(self, bits: int, signed: bool = False) -> Reg:
        if bits == self.bits:
            return self
        extends_sign = signed and bits > self.bits
        if self.constant is not None and not extends_sign:
            return self.builder.constant(self.constant, f"i{bits}")
        if bits < self.bits:
            return self.builder.pure("arith.trunci", [self], f"i{bits}")
        return self.builder.pure("arith.extsi" if signed else "arith.extui", [self], f"i{bits}")


class Signature(NamedTuple):
    symbol: str
    parameter_types: Sequence[str]
    location: Location


class Builder:
    """Builds one kernel's function."""

    def __init__(self, context: Any, signature: Signature, build_time: BuildTime) -> None:
        symbol, parameter_types, source = signature
        self.context = context
        self.build_time = build_time
        self.known: ChainMap[Any, Any] = ChainMap()  # what has been built, in the blocks that enclose this one
        self._types = {name: ir.Type.parse(text, context) for name, text in REGISTER_TYPES.items()}
        self._constants: dict[tuple[int, str], Reg] = {}
        self._barrier: Callable[[], Any] = lambda: self.create("gpu.barrier")
        self.at(source)
        with context, self._location:
            self._module = ir.Module.create()
            self._entry = self._declare(symbol, [self._types[kind] for kind in parameter_types])
        self._point = ir.InsertionPoint(self._entry)
        self.parameters = self.wrap(self._entry.arguments, parameter_types)

    def _declare(self, symbol: str, parameters: Sequence[Any]) -> Any:
        name = {"sym_name": ir.StringAttr.get("kernels")}
        kernels = ir.Operation.create("gpu.module", attributes=name, regions=1, ip=ir.InsertionPoint(self._module.body))
        signature = ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, parameters))})>")
        attributes = {"sym_name": ir.StringAttr.get(symbol), "function_type": ir.TypeAttr.get(signature)}
        inside = ir.InsertionPoint(ir.Block.create_at_start(kernels.regions[0]))
        function = ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=inside)
        return ir.Block.create_at_start(function.regions[0], parameters)

    def finish(self) -> str:
        """Ends the function, has MLIR verify it, and returns its text."""
        self.create("llvm.return")
        self._module.operation.verify()
        return str(self._module.operation.get_asm(enable_debug_info=True, assume_verified=True))

    def at(self, source: Location) -> None:
        self.source = source
        file = source.file.replace('"', "'")  # ptxas cannot read an escaped quote in a file's name
        span = source.line, source.column, source.line, source.end_column
        self._location = ir.Location.file(file, *span, context=self.context)

    def create(
        self, op: Operation, operands: Sequence[Reg] = (), types: Sequence[str] = (), regions: int = 0, **attrs: Any
    ) -> Any:
        """A new operation, whatever its effects."""
        name = op if isinstance(op, str) else op.name
        self.build_time.add(name, operands, self.source)
        attributes = {key: self._attribute(value) for key, value in attrs.items()}
        results = [self._types[kind] for kind in types]
        values = [operand.value for operand in operands]
        return ir.Operation.create(name, results, values, attributes, None, regions, self._location, self._point)

    def _attribute(self, value: int | str) -> Any:
        if isinstance(value, str):
            return ir.StringAttr.get(value, self.context)
        return ir.IntegerAttr.get(self._types["i64"], value)

    def wrap(self, values: Sequence[Any], types: Sequence[str]) -> list[Reg]:
        return [Reg(self, value, kind) for value, kind in zip(values, types, strict=True)]

    def effect(self, op: Operation, operands: Sequence[Reg] = (), types: Sequence[str] = (), **attrs: Any) -> list[Reg]:
        """The results of a new operation."""
        return self.wrap(self.create(op, operands, types, **attrs).results, types)

    def pure(self, op: Operation, operands: Sequence[Reg], type: str, **attrs: Any) -> Reg:
        """The result of an operation that has no effects, which is built only if there is none like it yet."""
        identity = op, tuple(operands), type, *attrs.values()
        found: Reg | None = self.known.get(identity)
        if found is None:
            found = self.known[identity] = self.effect(op, operands, [type], **attrs)[0]
        return found

    def once(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """What was built under this key in a block that encloses this one. If nothing was, it is built now."""
        if key not in self.known:
            self.known[key] = build()
        found: _Built = self.known[key]
        return found

    def barrier(self) -> Any:
        return self._barrier()

    @contextlib.contextmanager
    def barriers_as(self, create: Callable[[], Any]) -> Iterator[None]:
        """For code that only some of the block's waves run."""
        outer = self._barrier
        self._barrier = create
        yield
        self._barrier = outer

    def constant(self, bits: int, type: str = "i32") -> Reg:
        width = int(type[1:])
        bits &= (1 << width) - 1
        if (bits, type) not in self._constants:
            kind = self._types[type]
            if type[0] == "f":
                value = ir.Attribute.parse(f"0x{bits:X} : {type}", self.context)  # keeps a NaN's payload
            else:
                value = ir.IntegerAttr.get(kind, as_signed(bits, width))
            start = ir.InsertionPoint.at_block_begin(self._entry)
            op = ir.Operation.create("arith.constant", [kind], [], {"value": value}, loc=self._location, ip=start)
            self._constants[bits, type] = Reg(self, op.result, type, bits)
        return self._constants[bits, type]

    def truth(self, value: bool) -> Reg:
        return self.constant(value, "i1")

    @contextlib.contextmanager
    def region(self, op: Any, index: int, types: Sequence[str] = ()) -> Iterator[list[Reg]]:
        """Builds inside a new block of one of an operation's regions."""
        arguments = [self._types[kind] for kind in types]
        block = ir.Block.create_at_start(op.regions[index], arguments, [self._location] * len(types))
        outer = self._point
        self._point = ir.InsertionPoint(block)
        self.known = self.known.new_child()
        try:
            yield self.wrap(block.arguments, types)
        finally:
            self._point = outer
            self.known = self.known.parents

    def branch(
        self,
        condition: Reg,
        types: Sequence[str],
        then: Callable[[], Sequence[Reg] | None],
        otherwise: Callable[[], Sequence[Reg] | None] = lambda: None,
    ) -> list[Reg]:
        """Where the condition is a constant, only one arm is built."""
        if condition.constant is not None:
            taken = then if condition.constant else otherwise
            return list(taken() or ())
        op = self.create("scf.if", [condition], types, regions=2)
        for index, arm in enumerate((then, otherwise)):
            with self.region(op, index):
                self.create("scf.yield", arm() or ())
        return self.wrap(op.results, types)


def as_signed(bits: int, width: int) -> int:
    sign = bits >> (width - 1)
    return bits - (sign << width)
