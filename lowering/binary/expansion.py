"""Replaces primitives with LLVM's operations. This has the means, and the expansions that suit every target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Operation, as_signed

SHARED_SYMBOL = "shared_memory"
SHARED_SPACE = 3
_RUN_TIME_INDEX = -(1 << 31)  # what `getelementptr` has in place of a constant one

# LLVM's names for the kinds of atomic.
_FLOAT_UPDATES = {"add": "fadd", "min": "fminimum", "max": "fmaximum", "exchange": "xchg"}
_SIGNED_UPDATES = {
    "add": "add",
    "min": "min",
    "max": "max",
    "exchange": "xchg",
    "and": "_and",
    "or": "_or",
    "xor": "_xor",
}
_UNSIGNED_UPDATES = _SIGNED_UPDATES | {"min": "umin", "max": "umax"}


class Use:
    """One use of a primitive. New operations go where it stands."""

    def __init__(self, op: Any) -> None:
        self.operation = op
        self.operands = list(op.operands)
        self.types = [result.type for result in op.results]
        named = (op.attributes[index] for index in range(len(op.attributes)))  # iterating costs a C++ exception
        self.attrs: dict[str, Any] = {each.name: getattr(each.attr, "value", None) for each in named}

    # The rest is for accesses.

    @property
    def mask(self) -> Any:
        return self.operands[2]

    @property
    def data(self) -> list[Any]:
        return self.operands[3:]

    @property
    def is_masked(self) -> bool:
        owner = self.mask.owner
        return not (getattr(owner, "name", "") == "arith.constant" and owner.attributes["value"].value)

    @property
    def is_shared(self) -> bool:
        return bool(llvm.PointerType(self.operands[0].type).address_space == SHARED_SPACE)

    def address(self, with_constant: bool = True) -> Any:
        """Assembly text can have the constant part written in."""
        pointer, offset = self.operands[:2]
        if offset.type == integer(32) and not self.is_shared:
            offset = llvm.sext(integer(64), offset) if self.attrs["signed"] else llvm.zext(integer(64), offset)
        immediate = self.attrs["constant"] if with_constant else 0
        return offset_by(offset_by(pointer, offset), constant(immediate, offset.type.width))


Expansion = Callable[[Use], Any]  # gives the results: one value, a list, or None
Expansions = Mapping[Operation, Expansion]


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def parse(text: str) -> Any:
    return ir.Type.parse(text)


def constant(value: int, bits: int = 32) -> Any:
    return llvm.mlir_constant(ir.IntegerAttr.get(integer(bits), as_signed(value, bits)))


def truncated(value: Any, bits: int) -> Any:
    return llvm.trunc(integer(bits), value, 0)


def as_word(value: Any) -> Any:
    return value if value.type == integer(32) else llvm.zext(integer(32), value)


def offset_by(pointer: Any, offset: Any) -> Any:
    return llvm.getelementptr(pointer.type, pointer, [offset], [_RUN_TIME_INDEX], integer(8), 0)


def intrinsic(name: str, operands: Sequence[Any] = (), result: Any = None) -> Any:
    op = llvm.CallIntrinsicOp(result, name, list(operands), [], ir.DenseI32ArrayAttr.get([]))
    return None if result is None else op.result


def becomes(build: Callable[..., Any]) -> Expansion:
    """The expansion into one of MLIR's ops that takes the same operands, and gives the one result."""
    return lambda op: build(op.types[0], *op.operands)


def calls(name: str) -> Expansion:
    """The same for one of LLVM's intrinsics."""
    return lambda op: intrinsic(name, op.operands, op.types[0])


def vector(values: Sequence[Any], as_type: str | None = None) -> Any:
    """Several values as one; as themselves if there is just one."""
    whole = values[0]
    if len(values) > 1:
        whole = llvm.mlir_poison(ir.VectorType.get([len(values)], values[0].type))
        for index, value in enumerate(values):
            whole = llvm.insertelement(whole, value, constant(index))
    return whole if as_type is None else llvm.bitcast(parse(as_type), whole)


def elements(whole: Any) -> list[Any]:
    return [llvm.extractelement(whole, constant(index)) for index in range(whole.type.shape[0])]


def struct(types: Sequence[Any]) -> Any:
    return llvm.StructType.get_literal(list(types))


def members(whole: Any, types: Sequence[Any]) -> list[Any]:
    return [llvm.extractvalue(kind, whole, [index]) for index, kind in enumerate(types)]


def _listed(made: Any) -> list[Any]:
    return made if isinstance(made, list) else [made]


def _loaded_type(op: Use) -> Any:
    return ir.VectorType.get([len(op.types)], integer(min(8 * op.attrs["bytes"], 32)))


def load(op: Use) -> list[Any]:
    """A branch around each masked load would make it wait for the one before."""
    streams = op.attrs["cache"] == "stream"
    if not op.is_masked:
        return plain_load(op, nontemporal=streams)
    count = len(op.types)
    kind = _loaded_type(op)
    one = vector([op.mask], "vector<1xi1>")
    masks = llvm.shufflevector(ir.VectorType.get([count], op.mask.type), one, one, [0] * count)
    address = op.address()
    data = llvm.intr_masked_load(
        kind, address, masks, op.attrs["bytes"], pass_thru=llvm.mlir_zero(kind), nontemporal=streams
    )
    return list(map(as_word, elements(data)))


def plain_load(op: Use, **options: Any) -> list[Any]:
    data = llvm.load(_loaded_type(op), op.address(), alignment=op.attrs["bytes"], **options)
    return list(map(as_word, elements(data)))


def where_enabled(op: Use, expansion: Expansion) -> list[Any]:
    """Expands an access under its mask. Where that is false, the results are zero."""

    def results() -> list[Any]:
        return _listed(expansion(op))[: len(op.types)]

    def zeros() -> list[Any]:
        return [llvm.mlir_zero(kind) for kind in op.types]

    if not op.is_masked:
        return results()
    branch = ir.Operation.create("scf.if", op.types, [op.mask], regions=2)
    for region, arm in zip(branch.regions, (results, zeros)):
        with ir.InsertionPoint(ir.Block.create_at_start(region)):
            ir.Operation.create("scf.yield", operands=arm())
    return list(branch.results)


def stored_value(op: Use) -> Any:
    size = op.attrs["bytes"]
    return vector(op.data) if size >= 4 else truncated(op.data[0], 8 * size)


def store(op: Use, **options: Any) -> list[Any]:
    """It takes "l2" to need nothing, which holds where stores write through the first-level cache."""
    size = op.attrs["bytes"]
    data = stored_value(op)
    streams = op.attrs["cache"] == "stream" and not op.is_shared
    return where_enabled(op, lambda op: llvm.store(data, op.address(), alignment=size, nontemporal=streams, **options))


def atomic(op: Use, scope: str | None) -> list[Any]:
    """LLVM picks the instruction, or else a compare-and-swap loop."""
    return where_enabled(op, lambda op: _atomic(op, scope))


def _atomic(op: Use, scope: str | None) -> Any:
    kind = op.attrs["kind"]
    dtype = op.attrs["dtype"]
    size = op.attrs["bytes"]
    options = {"syncscope": scope, "alignment": size}
    relaxed = llvm.AtomicOrdering.monotonic
    if kind == "cas":
        outcome = llvm.cmpxchg(op.address(), *op.data, relaxed, relaxed, **options)
        return llvm.extractvalue(op.data[0].type, outcome, [0])

    def update(names: Mapping[str, str], value: Any) -> Any:
        return llvm.atomicrmw(getattr(llvm.AtomicBinOp, names[kind]), op.address(), value, relaxed, **options)

    (word,) = op.data
    if dtype[0] in "iu":
        return update(_SIGNED_UPDATES if dtype[0] == "i" else _UNSIGNED_UPDATES, word)
    bits = word if size >= 4 else truncated(word, 16)
    is_pair = dtype != "f32" and size == 4
    old = update(_FLOAT_UPDATES, llvm.bitcast(parse(f"vector<2x{dtype}>" if is_pair else dtype), bits))
    found = llvm.bitcast(bits.type, old)
    return found if size >= 4 else as_word(found)


def atomic_load(op: Use, scope: str | None) -> list[Any]:
    options = {"syncscope": scope, "alignment": op.attrs["bytes"], "ordering": llvm.AtomicOrdering.monotonic}
    return where_enabled(op, lambda op: llvm.load(op.types[0], op.address(), **options))


def atomic_store(op: Use, scope: str | None) -> list[Any]:
    options = {"syncscope": scope, "alignment": op.attrs["bytes"], "ordering": llvm.AtomicOrdering.monotonic}
    return where_enabled(op, lambda op: llvm.store(*op.data, op.address(), **options))


def _shared(op: Use) -> Any:
    return offset_by(llvm.mlir_addressof(op.types[0], SHARED_SYMBOL), constant(op.attrs["offset"]))


def _narrow_pair(op: Use) -> Any:
    return llvm.bitcast(integer(32), llvm.fptrunc(parse(f"vector<2x{op.attrs['dtype']}>"), vector(op.operands)))


def _pairwise(op: Use) -> Any:
    pairs = (llvm.bitcast(parse(f"vector<2x{op.attrs['dtype']}>"), word) for word in op.operands)
    operation = {"add": llvm.fadd, "sub": llvm.fsub, "mul": llvm.fmul}[op.attrs["kind"]]
    return llvm.bitcast(integer(32), operation(*pairs))


def _widen_f16(op: Use) -> Any:
    return llvm.fpext(op.types[0], llvm.bitcast(parse("f16"), truncated(op.operands[0], 16)))


def _to_integer(op: Use) -> Any:
    return intrinsic("llvm.fptosi.sat" if op.attrs["signed"] else "llvm.fptoui.sat", op.operands, op.types[0])


PORTABLE: Expansions = {
    "fly.popcount_32": calls("llvm.ctpop"),
    "fly.popcount_64": calls("llvm.ctpop"),
    primitives.LOAD: load,
    primitives.STORE: store,
    primitives.SHARED: _shared,
    primitives.CHECK_OVERFLOW: lambda op: None,
    primitives.NARROW_PAIR: _narrow_pair,
    primitives.PAIRWISE: _pairwise,
    primitives.WIDEN_F16: _widen_f16,
    primitives.FMIN: calls("llvm.minimumnum"),
    primitives.FMAX: calls("llvm.maximumnum"),
    primitives.TO_INTEGER: _to_integer,
}


def by_name(expansions: Expansions) -> dict[str, Expansion]:
    """A vendor's expansions, and the portable ones that it does not replace."""
    return {key if isinstance(key, str) else key.name: value for key, value in {**PORTABLE, **expansions}.items()}


def expand(function: Any, expansions: Expansions) -> None:
    table = by_name(expansions)
    found = []

    def collect(op: Any) -> Any:
        if op.name in table:
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.walk(collect)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            made = table[op.name](Use(op))
        for old, new in zip(op.results, _listed(made)):
            old.replace_all_uses_with(new)
        op.erase()
