"""The primitives as LLVM operations for AMD's targets, and a kernel's attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects import llvm, rocdl

from flydsl.lowering.amd import primitives as amd
from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.assembly import authors_assembly
from flydsl.lowering.binary.codegen import LlvmLowering
from flydsl.lowering.binary.expansion import (
    Expansion,
    Expansions,
    Use,
    as_word,
    becomes,
    calls,
    constant,
    elements,
    integer,
    intrinsic,
    members,
    offset_by,
    parse,
    struct,
    truncated,
    vector,
)
from flydsl.lowering.target import Target
from flydsl.lowering.thread import primitives as fly
from flydsl.lowering.thread.program import ThreadProgram

_SIMD_REGISTERS = 512
_MAX_WAVES = 8  # on one SIMD
_SCOPES = {"block": "workgroup", "device": "agent", "system": None}
_FOR_SHARED = 0xC07F  # s_waitcnt lgkmcnt(0)
_FOR_EVERYTHING = 0x0070  # s_waitcnt vmcnt(0) lgkmcnt(0)
_GRID_ARGUMENT = 88  # bytes into the implicit arguments
_GRID_COUNTER = 32  # bytes into the `mg_info` that it points to
_SCALED_FORMATS = {"f8e4m3fn": 0, "f8e5m2": 1, "f4e2m1": 4}


def lowering_for(target: Target) -> LlvmLowering:
    passes = f"convert-gpu-to-rocdl{{chipset={target.name}}}"
    return LlvmLowering(EXPANSIONS, passes, functools.partial(_kernel_attributes, target))


def _kernel_attributes(target: Target, program: ThreadProgram, parameters: int) -> dict[str, Any]:
    attributes = {
        "rocdl.kernel": ir.UnitAttr.get(),
        "rocdl.flat_work_group_size": ir.StringAttr.get(f"{program.threads},{program.threads}"),
        "rocdl.reqd_work_group_size": ir.DenseI32ArrayAttr.get([program.threads, 1, 1]),
        "target_cpu": ir.StringAttr.get(target.name),
    }
    if program.max_registers:
        waves = min(_SIMD_REGISTERS // program.max_registers, _MAX_WAVES)
    else:
        waves = -(-(program.blocks_per_sm or 0) * program.threads // (target.wave * target.simds))
    if waves:
        attributes["rocdl.waves_per_eu"] = ir.IntegerAttr.get(integer(32), waves)
    return attributes


def _block_id(op: Use) -> Any:
    return getattr(rocdl, f"workgroup_id_{'xyz'[op.attrs['axis']]}")(integer(32))


def _num_blocks(op: Use) -> Any:
    """The first three words of a kernel's implicit arguments count its blocks."""
    implicit = intrinsic("llvm.amdgcn.implicitarg.ptr", [], parse("!llvm.ptr<4>"))
    return llvm.load(integer(32), offset_by(implicit, constant(4 * op.attrs["axis"])), alignment=4)


def _grid_counter(op: Use) -> Any:
    """The implicit argument `hidden_multigrid_sync_arg` leads to the word that ROCm's own grid barrier counts in."""
    implicit = intrinsic("llvm.amdgcn.implicitarg.ptr", [], parse("!llvm.ptr<4>"))
    grid = llvm.load(op.types[0], offset_by(implicit, constant(_GRID_ARGUMENT)), alignment=8)
    return offset_by(grid, constant(_GRID_COUNTER))


def _permute_bytes(op: Use) -> Any:
    """The instruction's selector has a byte for each of the primitive's nibbles."""
    picks = [(op.attrs["selector"] >> 4 * index) & 7 for index in range(4)]
    lower, upper = op.operands
    return intrinsic("llvm.amdgcn.perm", [upper, lower, constant(int.from_bytes(picks, "little"))], integer(32))


def _high_word(extend: Callable[..., Any]) -> Expansion:
    """LLVM has no intrinsic for it, and selects `v_mul_hi` for this pattern."""

    def expand(op: Use) -> Any:
        a, b = (extend(integer(64), word) for word in op.operands)
        return truncated(llvm.lshr(llvm.mul(a, b, 0), constant(32, 64)), 32)

    return expand


def _dpp(op: Use) -> Any:
    every = 0xF  # row, and bank
    return rocdl.update_dpp(
        integer(32), llvm.mlir_poison(integer(32)), *op.operands, op.attrs["control"], every, every, True
    )


def _swap_rows(op: Use) -> list[Any]:
    swap = rocdl.permlane16_swap if op.attrs["lanes"] == 16 else rocdl.permlane32_swap
    return members(swap(struct(op.types), *op.operands, fi=False, bound_control=False), op.types)


def _scheduling_barrier(op: Use) -> None:
    """The optimiser moves no load past the empty assembly, and the scheduler nothing past the intrinsic."""
    for value in op.operands:  # one at a time, as they may not all fit the registers
        llvm.InlineAsmOp(None, [value], "", "v", has_side_effects=True)
    llvm.InlineAsmOp(None, [], "", "~{memory}", has_side_effects=True)
    rocdl.sched_barrier(0)


def _decode_fp4(op: Use) -> Any:
    pair = rocdl.cvt_scalef32_pk_bf16_fp4(parse("vector<2xbf16>"), *op.operands, op.attrs["byte"])
    return llvm.bitcast(integer(32), pair)


def _mfma(build: Callable[..., Any], operand_type: str | None) -> Expansion:
    def expand(op: Use) -> list[Any]:
        count = (len(op.operands) - 4) // 2
        a = vector(op.operands[:count], operand_type)
        b = vector(op.operands[count:-4], operand_type)
        c = vector(op.operands[-4:])
        no_broadcasts = [constant(0)] * 3
        return elements(build(c.type, [a, b, c, *no_broadcasts]))

    return expand


def _scaled_mfma(op: Use) -> list[Any]:
    *words, a_scale, b_scale = op.operands[:-4]
    count = 4 if op.attrs["a"] == "f4e2m1" else 8
    first_byte = constant(0)
    a = vector(words[:count])
    b = vector(words[count:])
    c = vector(op.operands[-4:])
    formats = [constant(_SCALED_FORMATS[op.attrs[side]]) for side in "ab"]
    operands = [a, b, c, *formats, first_byte, a_scale, first_byte, b_scale]
    return elements(rocdl.mfma_scale_f32_16x16x128_f8f6f4_(c.type, operands))


def _load(op: Use) -> list[Any]:
    """`early` asks for nothing here, as no kernel starts before the previous one has ended."""
    if op.attrs["cache"] == "l2" and not op.is_shared:
        return expansion.where_enabled(op, _load_past_l1)
    return expansion.load(op)


def _load_past_l1(op: Use) -> list[Any]:
    """LLVM sets `sc1` on an atomic load of the device's scope, and has none wider than 8 bytes."""
    size = min(op.attrs["bytes"], 8)
    options = {"alignment": size, "ordering": llvm.AtomicOrdering.monotonic, "syncscope": _SCOPES["device"]}
    words = []
    for start in range(0, op.attrs["bytes"], size):
        data = llvm.load(integer(8 * size), offset_by(op.address(), constant(start)), **options)
        words += elements(vector([data], "vector<2xi32>")) if size == 8 else [as_word(data)]
    return words


def _wait(counters: int) -> None:
    """LLVM 22 drops a fence's own wait at the head of a loop, if the first iteration has no need of it. This stays."""
    rocdl.s_waitcnt(counters)


def _barrier(op: Use) -> None:
    llvm.fence(llvm.AtomicOrdering.release, syncscope=_SCOPES["block"])
    _wait(_FOR_SHARED)
    rocdl.s_barrier()
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope=_SCOPES["block"])


def _fence(op: Use) -> None:
    """A barrier follows, and the other waves then count on this one's write-back or invalidation being complete."""
    if op.attrs["scope"] == "block":  # the barrier's own fences are of that scope
        return
    if op.attrs["order"] == "acquire":
        _wait(_FOR_EVERYTHING)
    llvm.fence(getattr(llvm.AtomicOrdering, op.attrs["order"]), syncscope=_SCOPES[op.attrs["scope"]])
    _wait(_FOR_EVERYTHING)


EXPANSIONS: Expansions = {
    # The instructions that builtins declare.
    "fly.exp2": calls("llvm.amdgcn.exp2"),
    "fly.log2": calls("llvm.amdgcn.log"),
    "fly.rcp": calls("llvm.amdgcn.rcp"),
    "fly.rsqrt": calls("llvm.amdgcn.rsq"),
    "fly.mulhi_i32": _high_word(llvm.sext),
    "fly.mulhi_u32": _high_word(llvm.zext),
    # The primitives that every target has.
    fly.THREAD_ID: becomes(rocdl.workitem_id_x),
    fly.BLOCK_ID: _block_id,
    fly.NUM_BLOCKS: _num_blocks,
    fly.LOAD: _load,
    fly.ATOMIC: lambda op: expansion.atomic(op, _SCOPES[op.attrs["scope"]]),
    fly.ATOMIC_LOAD: lambda op: expansion.atomic_load(op, _SCOPES[op.attrs["scope"]]),
    fly.ATOMIC_STORE: lambda op: expansion.atomic_store(op, _SCOPES[op.attrs["scope"]]),
    fly.GRID_COUNTER: _grid_counter,
    fly.FENCE: _fence,
    fly.PERMUTE_BYTES: _permute_bytes,
    fly.ASSEMBLY: authors_assembly(lambda kind: "v"),
    fly.BALLOT: becomes(rocdl.ballot),
    "gpu.barrier": _barrier,
    # AMD's own.
    amd.BPERMUTE: becomes(rocdl.ds_bpermute),
    amd.READ_FIRST_LANE: becomes(rocdl.readfirstlane),
    amd.PERM: calls("llvm.amdgcn.perm"),
    amd.DPP: _dpp,
    amd.PERMLANE_SWAP: _swap_rows,
    amd.SCHEDULING_BARRIER: _scheduling_barrier,
    amd.DECODE_FP4: _decode_fp4,
    "amd.mfma_16x16x4_f32": _mfma(rocdl.mfma_f32_16x16x4f32_, None),
    "amd.mfma_16x16x16_f16": _mfma(rocdl.mfma_f32_16x16x16f16_, "vector<4xf16>"),
    "amd.mfma_16x16x16_bf16": _mfma(rocdl.mfma_f32_16x16x16bf16_1k_, "vector<4xi16>"),
    "amd.mfma_16x16x32_f16": _mfma(rocdl.mfma_f32_16x16x32_f16_, "vector<8xf16>"),
    "amd.mfma_16x16x32_bf16": _mfma(rocdl.mfma_f32_16x16x32_bf16_, "vector<8xbf16>"),
    "amd.mfma_16x16x32_f8e4m3fnuz": _mfma(rocdl.mfma_f32_16x16x32_fp8_fp8_, "i64"),
    "amd.mfma_16x16x32_i8": _mfma(rocdl.mfma_i32_16x16x32_i8_, "i64"),
    "amd.mfma_16x16x64_i8": _mfma(rocdl.mfma_i32_16x16x64_i8_, None),
    "amd.mfma_16x16x8_xf32": _mfma(rocdl.mfma_f32_16x16x8_xf32_, None),
    "amd.mfma_scale_16x16x128": _scaled_mfma,
}
