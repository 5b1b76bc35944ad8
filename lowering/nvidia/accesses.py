"""Loads, stores, atomics and fences, as LLVM operations for NVIDIA's targets."""

from __future__ import annotations

from typing import Any

from mlir.dialects import llvm, nvvm

from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.expansion import Use, as_word, constant, integer, truncated
from flydsl.lowering.nvidia.inline import assembly, braced, names
from flydsl.lowering.target import Target

_SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}
_LLVM_SCOPES = {"block": "block", "device": "device", "system": None}
_CACHE_HINTS = {"stream": "cs", "l2": "cg"}


def load(op: Use) -> list[Any]:
    """LLVM has no way to ask for NVIDIA's cache hints."""
    # Before the wait, the first-level cache may still hold what the previous kernel has since overwritten.
    hint = "cg" if op.attrs["early"] else _CACHE_HINTS.get(op.attrs["cache"])
    if hint is None or op.is_shared:
        return expansion.load(op)
    count = len(op.types)
    results = f"v{count}.b32 {braced(0, count)}" if count > 1 else f"u{8 * op.attrs['bytes']} $0"
    text = f"ld.global.{hint}.{results}, [${count}+{op.attrs['constant']}];"
    address = op.address(with_constant=False)
    if op.is_masked:
        return assembly(f"@${count + 1} {text}", [address, op.mask], op.types, initial=[constant(0)] * count)
    return assembly(text, [address], op.types)


def _state_space(op: Use, with_constant: bool) -> tuple[str, Any]:
    """An access's state space, and its address as an integer."""
    bits = 32 if op.is_shared else 64
    return "shared" if op.is_shared else "global", llvm.ptrtoint(integer(bits), op.address(with_constant))


def store(op: Use) -> list[Any]:
    """LLVM has no predicated store, and none with a hint for the cache."""
    hint = None if op.is_shared else _CACHE_HINTS.get(op.attrs["cache"])
    if hint is None and not op.is_masked:
        return expansion.store(op)
    space, address = _state_space(op, with_constant=False)
    count = len(op.data)
    shape = f"v{count}.b32" if count > 1 else f"b{8 * op.attrs['bytes']}"
    data = braced(2, count) if count > 1 else "$2"
    name = f"st.{space}.{hint}.{shape}" if hint else f"st.{space}.{shape}"
    return assembly(f"@$0 {name} [$1+{op.attrs['constant']}], {data};", [op.mask, address, *op.data])


def atomic(target: Target, op: Use) -> Any:
    """LLVM would drop the scope, and turn packed additions into loops."""
    kind = op.attrs["kind"]
    dtype = op.attrs["dtype"]
    is_float_extreme = dtype in ("f32", "f64") and kind in ("min", "max")
    if is_float_extreme or (dtype == "bf16" and "bf16_atomics" not in target.instructions):
        return expansion.atomic(op, _LLVM_SCOPES[op.attrs["scope"]])
    data = [truncated(value, 16) if op.attrs["bytes"] == 2 else value for value in op.data]
    space, address = _state_space(op, with_constant=True)
    has_result = bool(op.types) or kind in ("exchange", "cas")  # these have no form without one
    types = [data[0].type] if has_result else []
    is_vector = kind != "cas" and len(data) > 1
    listed = (braced if is_vector else names)(len(types) + 1, len(data))
    update = "exch" if kind == "exchange" else kind
    name = f"relaxed.{_SCOPES[op.attrs['scope']]}.{space}.{update}.{_atomic_type(op, is_vector)}"
    text = f"atom.{name} $0, [$1], {listed};" if has_result else f"red.{name} [$0], {listed};"
    inputs = [address, *data]
    if op.is_masked:
        zeros = [llvm.mlir_zero(kind) for kind in types]
        olds = assembly(f"@${len(types) + len(inputs)} {text}", [*inputs, op.mask], types, initial=zeros)
    else:
        olds = assembly(text, inputs, types)
    return [as_word(old) if op.attrs["bytes"] == 2 else old for old in olds]


def _atomic_type(op: Use, is_vector: bool) -> str:
    kind = op.attrs["kind"]
    dtype = op.attrs["dtype"]
    bits = 8 * op.attrs["bytes"]
    if kind not in ("add", "min", "max"):
        return f"b{bits}"
    if dtype[0] in "iu":
        return f"s{bits}" if dtype[0] == "i" and kind != "add" else f"u{bits}"
    words = f"v{len(op.data)}." if is_vector else ""
    if dtype in ("f32", "f64"):
        return f"{words}{dtype}"
    return f"noftz.{words}{dtype}" if bits == 16 else f"noftz.{words}{dtype}x2"


def _relaxed_access(op: Use) -> tuple[str, Any]:
    """The qualifiers of an atomic load or store, and its address."""
    space, address = _state_space(op, with_constant=True)
    return f"relaxed.{_SCOPES[op.attrs['scope']]}.{space}.b{8 * op.attrs['bytes']}", address


def atomic_load(op: Use) -> list[Any]:
    name, address = _relaxed_access(op)
    return assembly(f"@$2 ld.{name} $0, [$1];", [address, op.mask], op.types, initial=[llvm.mlir_zero(op.types[0])])


def atomic_store(op: Use) -> list[Any]:
    name, address = _relaxed_access(op)
    return assembly(f"@$0 st.{name} [$1], $2;", [op.mask, address, *op.data])


def fence(op: Use) -> list[Any]:
    return assembly(f"fence.acq_rel.{_SCOPES[op.attrs['scope']]};")


def grid_counter(op: Use) -> Any:
    """A cooperative launch has the address of a workspace in two special registers. Its second word is the counter."""
    high = llvm.zext(integer(64), nvvm.read_ptx_sreg_envreg1(integer(32)))
    low = llvm.zext(integer(64), nvvm.read_ptx_sreg_envreg2(integer(32)))
    workspace = llvm.inttoptr(op.types[0], llvm.or_(llvm.shl(high, constant(32, 64), 0), low))
    return expansion.offset_by(workspace, constant(4))
