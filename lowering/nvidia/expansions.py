"""The primitives as LLVM operations for NVIDIA's targets, and a kernel's attributes."""

from __future__ import annotations

import functools
from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.codegen import LlvmLowering
from flydsl.lowering.binary.expansion import (
    Expansion,
    Expansions,
    Use,
    as_word,
    constant,
    integer,
    intrinsic,
    members,
    struct,
    truncated,
    vector,
)
from flydsl.lowering.nvidia import async_expansions, primitives as nv
from flydsl.lowering.nvidia.inline import assembly, braced, instruction, names, statement
from flydsl.lowering.target import Target
from flydsl.lowering.thread import primitives as fly
from flydsl.lowering.thread.program import ThreadProgram

_EVERY_LANE = 0xFFFFFFFF
_LAST_LANE = 31
_SCHEDULER_REGISTERS = 512  # for each lane. A multiprocessor has four schedulers
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"
_SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}
_LLVM_SCOPES = {"block": "block", "device": "device", "system": None}
_CACHE_HINTS = {"stream": "cs", "l2": "cg"}


def lowering_for(target: Target) -> LlvmLowering:
    expansions: Expansions = {**EXPANSIONS, fly.ATOMIC: functools.partial(_atomic, target)}
    return LlvmLowering(
        expansions, "convert-math-to-llvm, convert-gpu-to-nvvm, convert-nvvm-to-llvm", _kernel_attributes
    )


def _kernel_attributes(program: ThreadProgram, parameters: int) -> dict[str, Any]:
    attributes = {"nvvm.kernel": ir.UnitAttr.get(), "nvvm.reqntid": ir.DenseI32ArrayAttr.get([program.threads, 1, 1])}
    if program.blocks_per_sm:
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), program.blocks_per_sm)
    if program.max_registers:
        waves_on_scheduler = -(-program.threads // 128)
        launchable = _SCHEDULER_REGISTERS // waves_on_scheduler // 8 * 8
        attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(integer(32), min(program.max_registers, launchable))
    if maps := len(program.tensor_maps):
        listed = ["{}"] * (parameters - maps) + [_TENSOR_MAP] * maps
        attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(listed)}]")
    return attributes


def _load(op: Use) -> list[Any]:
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


def _store(op: Use) -> list[Any]:
    """LLVM has no predicated store."""
    if not op.is_masked:
        return expansion.store(op)
    space, address = _state_space(op, with_constant=False)
    count = len(op.data)
    shape = f"v{count}.b32" if count > 1 else f"b{8 * op.attrs['bytes']}"
    data = braced(2, count) if count > 1 else "$2"
    return assembly(f"@$0 st.{space}.{shape} [$1+{op.attrs['constant']}], {data};", [op.mask, address, *op.data])


def _atomic(target: Target, op: Use) -> Any:
    """LLVM would drop the scope, and turn packed additions into loops."""
    kind = op.attrs["kind"]
    dtype = op.attrs["dtype"]
    if (dtype == "f32" and kind in ("min", "max")) or (dtype == "bf16" and "bf16_atomics" not in target.instructions):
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
    if dtype == "f32":
        return f"{words}f32"
    return f"noftz.{words}{dtype}" if bits == 16 else f"noftz.{words}{dtype}x2"


def _mma(dtype: str, op: Use) -> list[Any]:
    pairs = [vector([word], "vector<2xf16>" if dtype == "f16" else None) for word in op.operands[:6]]
    name = f"llvm.nvvm.mma.m16n8k16.row.col.{'f32.f32' if dtype == 'f16' else 'bf16'}"
    return members(intrinsic(name, [*pairs, *op.operands[6:]], struct(op.types)), op.types)


def _quad_pair_mma(op: Use) -> list[Any]:
    """The primitive lists its sums row by row. The instruction takes both rows' first two before their last two."""
    order = (0, 1, 4, 5, 2, 3, 6, 7)
    pairs = [vector([word], "vector<2xf16>") for word in op.operands[:4]]
    starts = [op.operands[4 + index] for index in order]
    sums = members(intrinsic("llvm.nvvm.mma.m8n8k4.row.col.f32.f32", [*pairs, *starts], struct(op.types)), op.types)
    return [sums[index] for index in order]


def _load_matrices(op: Use) -> list[Any]:
    transposed = ".trans" if op.attrs["transposed"] else ""
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{len(op.types)}{transposed}.b16"
    return members(intrinsic(name, [op.address()], struct(op.types)), op.types)


def _narrow_to_fp8(op: Use) -> Any:
    text = f"cvt.rn.satfinite.{op.attrs['format']}x2.f32 $0, $1, $2;"
    return as_word(*assembly(text, op.operands, [integer(16)], pure=True))


def _widen_fp8(op: Use) -> Any:
    return assembly("cvt.rn.f16x2.e4m3x2 $0, $1;", [truncated(op.operands[0], 16)], op.types, pure=True)


def _special_register(name: str) -> Expansion:
    return lambda op: intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[op.attrs.get('axis', 0)]}", [], integer(32))


def _shuffle(op: Use) -> Any:
    operands = [constant(_EVERY_LANE), *op.operands, constant(_LAST_LANE)]
    return intrinsic(f"llvm.nvvm.shfl.sync.{op.attrs['mode']}.i32", operands, integer(32))


def _redux(op: Use) -> Any:
    return intrinsic(f"llvm.nvvm.redux.sync.{op.attrs['kind']}", [*op.operands, constant(_EVERY_LANE)], integer(32))


def _ballot(op: Use) -> Any:
    return intrinsic("llvm.nvvm.vote.ballot.sync", [constant(_EVERY_LANE), *op.operands], integer(32))


def _permute_bytes(op: Use) -> Any:
    return intrinsic("llvm.nvvm.prmt", [*op.operands, constant(op.attrs["selector"])], integer(32))


def _lop3(op: Use) -> Any:
    return assembly(f"lop3.b32 $0, $1, $2, $3, {op.attrs['table']};", op.operands, op.types, pure=True)


EXPANSIONS: Expansions = {
    # The instructions that builtins declare.
    "fly.exp2": instruction("ex2.approx.ftz.f32"),
    "fly.log2": instruction("lg2.approx.ftz.f32"),
    "fly.rcp": instruction("rcp.approx.ftz.f32"),
    "fly.rsqrt": instruction("rsqrt.approx.ftz.f32"),
    # The primitives that every target has.
    fly.THREAD_ID: _special_register("tid"),
    fly.BLOCK_ID: _special_register("ctaid"),
    fly.NUM_BLOCKS: _special_register("nctaid"),
    fly.LOAD: _load,
    fly.STORE: _store,
    fly.FENCE: lambda op: assembly(f"fence.acq_rel.{_SCOPES[op.attrs['scope']]};"),
    fly.WAIT_FOR_PRODUCER: statement("griddepcontrol.wait;"),
    fly.RELEASE_DEPENDENTS: statement("griddepcontrol.launch_dependents;"),
    fly.PERMUTE_BYTES: _permute_bytes,
    fly.BALLOT: _ballot,
    # NVIDIA's own.
    nv.SHUFFLE: _shuffle,
    nv.REDUX: _redux,
    nv.LOP3: _lop3,
    nv.NARROW_TO_FP8: _narrow_to_fp8,
    nv.WIDEN_FP8: _widen_fp8,
    nv.LDMATRIX: _load_matrices,
    "nv.mma_m8n8k4_f16": _quad_pair_mma,
    "nv.mma_m16n8k16_bf16": functools.partial(_mma, "bf16"),
    "nv.mma_m16n8k16_f16": functools.partial(_mma, "f16"),
    **async_expansions.EXPANSIONS,
}
