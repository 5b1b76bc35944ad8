"""Replaces the named primitives with LLVM operations. This has those that are alike on every target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.lowering.target import Target

SHARED_SYMBOL = "shared_memory"
_FLOAT_UPDATES = {"add": "fadd", "min": "fminimum", "max": "fmaximum", "exchange": "xchg"}


class Primitive:
    """One op to replace. New operations go where it stands."""

    def __init__(self, op: Any, target: Target) -> None:
        self.target, self.name = target, op.name
        self.operands = list(op.operands)
        self.types = [result.type for result in op.results]
        named = (op.attributes[index] for index in range(len(op.attributes)))  # iterating costs a C++ exception
        self.attrs: dict[str, Any] = {each.name: getattr(each.attr, "value", None) for each in named}

    @property
    def is_shared(self) -> bool:
        return bool(llvm.PointerType(self.operands[0].type).address_space == 3)

    def address(self) -> Any:
        pointer, offset = self.operands[:2]
        if offset.type == integer(32) and not self.is_shared:
            offset = llvm.sext(integer(64), offset) if self.attrs["signed"] else llvm.zext(integer(64), offset)
        return offset_by(offset_by(pointer, offset), constant(self.attrs["constant"], offset.type.width))


Expansion = Callable[[Primitive], Any]  # gives the op's results: one value, several, or None


def integer(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def parse(text: str) -> Any:
    return ir.Type.parse(text)


def constant(value: int, bits: int = 32) -> Any:
    return llvm.mlir_constant(ir.IntegerAttr.get(integer(bits), value - (value >> bits - 1 << bits)))


def offset_by(pointer: Any, offset: Any) -> Any:
    return llvm.getelementptr(pointer.type, pointer, [offset], [-(1 << 31)], integer(8), 0)


def intrinsic(name: str, operands: Sequence[Any] = (), result: Any = None) -> Any:
    op = llvm.CallIntrinsicOp(result, name, list(operands), [], ir.DenseI32ArrayAttr.get([]))
    return None if result is None else op.result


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


def _data_type(size: int) -> Any:
    return ir.VectorType.get([max(size // 4, 1)], integer(min(8 * size, 32)))


def is_true(value: Any) -> bool:
    owner = value.owner
    return bool(getattr(owner, "name", "") == "arith.constant" and owner.attributes["value"].value)


def load(op: Primitive) -> list[Any]:
    size, mask = op.attrs["bytes"], op.operands[2]
    kind = _data_type(size)
    streams = op.attrs["cache"] == "stream"
    if is_true(mask):
        data = llvm.load(kind, op.address(), alignment=size, nontemporal=streams)
    else:  # a branch around each load would make it wait for the one before
        count, one = kind.shape[0], vector([mask], "vector<1xi1>")
        masks = llvm.shufflevector(ir.VectorType.get([count], mask.type), one, one, [0] * count)
        data = llvm.intr_masked_load(
            kind, op.address(), masks, size, pass_thru=llvm.mlir_zero(kind), nontemporal=streams
        )
    return [word if size >= 4 else llvm.zext(integer(32), word) for word in elements(data)]


def where_enabled(op: Primitive, expansion: Expansion) -> list[Any]:
    """Expands an access under its mask. Where that is false, the results are zero."""

    def results(made: Any) -> list[Any]:
        return (made if isinstance(made, list) else [made])[: len(op.types)]

    if is_true(op.operands[2]):
        return results(expansion(op))
    branch = ir.Operation.create("scf.if", op.types, op.operands[2:3], regions=2)
    arms: list[Expansion] = [expansion, lambda op: [llvm.mlir_zero(kind) for kind in op.types]]
    for region, arm in zip(branch.regions, arms):
        with ir.InsertionPoint(ir.Block.create_at_start(region)):
            ir.Operation.create("scf.yield", operands=results(arm(op)))
    return list(branch.results)


def store(op: Primitive) -> list[Any]:
    size, data = op.attrs["bytes"], vector(op.operands[3:])
    data = data if size >= 4 else llvm.trunc(integer(8 * size), data, 0)
    return where_enabled(op, lambda op: llvm.store(data, op.address(), alignment=size))


def atomic(op: Primitive, scope: str | None) -> list[Any]:
    """LLVM picks the instruction, or else a compare-and-swap loop."""
    return where_enabled(op, lambda op: _atomic(op, scope))


def _atomic(op: Primitive, scope: str | None) -> Any:
    kind, dtype, size = op.attrs["kind"], op.attrs["dtype"], op.attrs["bytes"]
    options = {"syncscope": scope, "alignment": size}
    relaxed = llvm.AtomicOrdering.monotonic
    if kind == "cas":
        return llvm.extractvalue(
            op.operands[3].type, llvm.cmpxchg(op.address(), *op.operands[3:], relaxed, relaxed, **options), [0]
        )
    if dtype[0] in "iu":
        name = {"exchange": "xchg", "and": "_and", "or": "_or", "xor": "_xor", "add": "add"}.get(kind)
        update = getattr(llvm.AtomicBinOp, name or (kind if dtype[0] == "i" else f"u{kind}"))
        return llvm.atomicrmw(update, op.address(), op.operands[3], relaxed, **options)
    bits = op.operands[3] if size == 4 else llvm.trunc(integer(16), op.operands[3], 0)
    value = llvm.bitcast(parse(dtype if dtype == "f32" or size == 2 else f"vector<2x{dtype}>"), bits)
    old = llvm.atomicrmw(getattr(llvm.AtomicBinOp, _FLOAT_UPDATES[kind]), op.address(), value, relaxed, **options)
    old = llvm.bitcast(bits.type, old)
    return old if size == 4 else llvm.zext(integer(32), old)


def _narrow_pair(op: Primitive) -> Any:
    return llvm.bitcast(integer(32), llvm.fptrunc(parse(f"vector<2x{op.attrs['dtype']}>"), vector(op.operands)))


def _multiply_pairs(op: Primitive) -> Any:
    pairs = (llvm.bitcast(parse(f"vector<2x{op.attrs['dtype']}>"), word) for word in op.operands)
    return llvm.bitcast(integer(32), llvm.fmul(*pairs))


PORTABLE: dict[str, Expansion] = {
    "fly.load": load,
    "fly.store": store,
    "fly.shared": lambda op: offset_by(llvm.mlir_addressof(op.types[0], SHARED_SYMBOL), constant(op.attrs["offset"])),
    "fly.check_overflow": lambda op: None,
    "fly.narrow_pair": _narrow_pair,
    "fly.multiply_pairs": _multiply_pairs,
    "fly.widen_f16": lambda op: llvm.fpext(
        op.types[0], llvm.bitcast(parse("f16"), llvm.trunc(integer(16), op.operands[0], 0))
    ),
    "fly.to_integer": lambda op: intrinsic(
        f"llvm.fpto{'si' if op.attrs['signed'] else 'ui'}.sat", op.operands, op.types[0]
    ),
}


def expand(function: Any, target: Target, expansions: dict[str, Expansion]) -> None:
    table, found = PORTABLE | expansions, []

    def collect(op: Any) -> Any:
        if op.name in table:
            found.append(op)
        return ir.WalkResult.ADVANCE

    function.walk(collect)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            made = table[op.name](Primitive(op, target))
        for old, new in zip(op.results, made if isinstance(made, list) else [made]):
            old.replace_all_uses_with(new)
        op.erase()
