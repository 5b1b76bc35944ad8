"""The primitives as LLVM operations for AMD's targets, and a kernel's attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mlir import ir
from mlir.dialects import llvm, rocdl

from flydsl.lowering.amd import accesses, primitives as amd
from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.assembly import authors_assembly
from flydsl.lowering.binary.codegen import LlvmLowering
from flydsl.lowering.binary.expansion import (
    Expansion,
    Expansions,
    Use,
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
from flydsl.lowering.sizes import cdiv
from flydsl.lowering.target import SIMD_REGISTERS, Target
from flydsl.lowering.thread import primitives as fly
from flydsl.lowering.thread.program import ThreadProgram

_MAX_WAVES = 8  # on one SIMD
_GRID_ARGUMENT = 88  # bytes into the implicit arguments
_GRID_COUNTER = 32  # bytes into the `mg_info` that it points to
_NAN = 0x7FC00000
_SCALED_FORMATS = {"f8e4m3fn": 0, "f8e5m2": 1, "f4e2m1": 4}


def lowering_for(target: Target) -> LlvmLowering:
    passes = f"convert-gpu-to-rocdl{{chipset={target.name}}}"
    in_software: Expansions = {fly.NARROW_PAIR: _narrow_pair} if "software_bf16" in target.instructions else {}
    return LlvmLowering({**EXPANSIONS, **in_software}, passes, functools.partial(_kernel_attributes, target))


def _kernel_attributes(target: Target, program: ThreadProgram, parameters: int) -> dict[str, Any]:
    attributes = {
        "rocdl.kernel": ir.UnitAttr.get(),
        "rocdl.flat_work_group_size": ir.StringAttr.get(f"{program.threads},{program.threads}"),
        "rocdl.reqd_work_group_size": ir.DenseI32ArrayAttr.get([program.threads, 1, 1]),
        # The dispatcher puts as many of these in scalar registers as fit, so the kernel need not wait to load them.
        "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get({"llvm.inreg": ir.UnitAttr.get()})] * parameters),
        "target_cpu": ir.StringAttr.get(target.name),
    }
    if program.max_registers:
        waves = min(SIMD_REGISTERS // program.max_registers, _MAX_WAVES)
    else:
        waves = cdiv((program.blocks_per_sm or 0) * program.threads, target.wave * target.simds)
    # LLVM cannot see the launch's shared memory, and would save registers for waves that have no room there.
    blocks = target.shared_bytes // max(program.shared_bytes, 1)
    most = min(cdiv(blocks * program.threads, target.wave * target.simds), _MAX_WAVES)
    least = max(waves, cdiv(program.threads, target.wave * target.simds))
    setting = ["amdgpu-waves-per-eu", f"{least},{max(least, most)}"]
    attributes["passthrough"] = ir.ArrayAttr.get([ir.ArrayAttr.get(list(map(ir.StringAttr.get, setting)))])
    return attributes


def _block_id(op: Use) -> Any:
    return getattr(rocdl, f"workgroup_id_{'xyz'[op.attrs['axis']]}")(integer(32))


def _implicit_argument(kind: Any, offset: int, size: int) -> Any:
    arguments = intrinsic("llvm.amdgcn.implicitarg.ptr", [], parse("!llvm.ptr<4>"))
    return llvm.load(kind, offset_by(arguments, constant(offset)), alignment=size)


def _num_blocks(op: Use) -> Any:
    """The first three words of a kernel's implicit arguments count its blocks."""
    return _implicit_argument(integer(32), 4 * op.attrs["axis"], size=4)


def _grid_counter(op: Use) -> Any:
    """The implicit argument `hidden_multigrid_sync_arg` leads to the word that ROCm's own grid barrier counts in."""
    grid = _implicit_argument(op.types[0], _GRID_ARGUMENT, size=8)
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


def _pin(op: Use) -> Any:
    (word,) = op.operands
    return llvm.InlineAsmOp(op.types[0], [rocdl.readfirstlane(op.types[0], word)], "", "=s,0").result


def _decode_fp4(op: Use) -> Any:
    pair = rocdl.cvt_scalef32_pk_bf16_fp4(parse("vector<2xbf16>"), *op.operands, op.attrs["byte"])
    return llvm.bitcast(integer(32), pair)


def _narrow_pair(op: Use) -> Any:
    """LLVM's own way to bf16 spends an instruction on keeping a NaN's payload."""
    if op.attrs["dtype"] != "bf16":
        return expansion.PORTABLE[fly.NARROW_PAIR](op)
    low, high = map(_rounded_to_bf16, op.operands)
    return intrinsic("llvm.amdgcn.perm", [high, low, constant(0x07060302)], integer(32))


def _rounded_to_bf16(value: Any) -> Any:
    """In the upper half of a word. A tie goes up only from an odd number."""
    bits = llvm.bitcast(integer(32), value)
    is_odd = llvm.and_(llvm.lshr(bits, constant(16)), constant(1))
    rounded = llvm.add(llvm.add(bits, constant(0x7FFF), 0), is_odd, 0)
    return llvm.select(llvm.fcmp(llvm.FCmpPredicate.uno, value, value), constant(_NAN), rounded)


def _extreme(op: Use) -> Any:
    """`v_max3` skips NaN, so each two values are also compared. LLVM would compare and select at every step."""
    values = op.operands
    name = f"llvm.{op.attrs['kind']}imumnum"
    no_nan = ir.Attribute.parse("#llvm.fastmath<nnan>")
    total = values[0]
    for value in values[1:]:
        total = intrinsic(name, [total, value], total.type)
        total.owner.attributes["fastmathFlags"] = no_nan
    pairs = zip(values[::2], [*values[1::2], values[-1]])
    has_nan = functools.reduce(llvm.or_, (llvm.fcmp(llvm.FCmpPredicate.uno, a, b) for a, b in pairs))
    return llvm.select(has_nan, llvm.bitcast(total.type, constant(_NAN)), total)


def _widen_fp8(op: Use) -> list[Any]:
    is_upper = constant(op.attrs["half"], 1)
    return elements(intrinsic("llvm.amdgcn.cvt.pk.f32.fp8", [*op.operands, is_upper], parse("vector<2xf32>")))


def _fp8_to_f16(op: Use) -> Any:
    unit_scale = llvm.mlir_constant(ir.FloatAttr.get(parse("f32"), 1.0))
    operands = [*op.operands, unit_scale, constant(0, 1)]
    return llvm.bitcast(integer(32), intrinsic("llvm.amdgcn.cvt.scalef32.pk.f16.fp8", operands, parse("vector<2xf16>")))


def _narrow_to_fp8(op: Use) -> Any:
    """It keeps the other half of a word, which is here zero."""
    name = "bf8" if op.attrs["dtype"] == "f8e5m2" else "fp8"
    return intrinsic(f"llvm.amdgcn.cvt.pk.{name}.f32", [*op.operands, constant(0), constant(0, 1)], integer(32))


def _mfma(build: Callable[..., Any], operand_type: str | None) -> Expansion:
    def expand(op: Use) -> list[Any]:
        count = (len(op.operands) - len(op.types)) // 2
        a = vector(op.operands[:count], operand_type)
        b = vector(op.operands[count : 2 * count], operand_type)
        c = vector(op.operands[2 * count :])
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
    fly.LOAD: accesses.load,
    fly.SHARED: accesses.shared,
    fly.STORE: accesses.store,
    fly.ATOMIC: lambda op: expansion.atomic(op, accesses.SCOPES[op.attrs["scope"]]),
    fly.ATOMIC_LOAD: lambda op: expansion.atomic_load(op, accesses.SCOPES[op.attrs["scope"]]),
    fly.ATOMIC_STORE: lambda op: expansion.atomic_store(op, accesses.SCOPES[op.attrs["scope"]]),
    fly.GRID_COUNTER: _grid_counter,
    fly.FENCE: accesses.fence,
    fly.PERMUTE_BYTES: _permute_bytes,
    fly.ASSEMBLY: authors_assembly(lambda kind: "v"),
    fly.BALLOT: becomes(rocdl.ballot),
    "gpu.barrier": accesses.barrier,
    # AMD's own.
    amd.BPERMUTE: becomes(rocdl.ds_bpermute),
    amd.READ_FIRST_LANE: becomes(rocdl.readfirstlane),
    amd.PIN: _pin,
    amd.PERM: calls("llvm.amdgcn.perm"),
    amd.DPP: _dpp,
    amd.PERMLANE_SWAP: _swap_rows,
    amd.SCHEDULING_BARRIER: _scheduling_barrier,
    amd.DECODE_FP4: _decode_fp4,
    amd.WIDEN_FP8: _widen_fp8,
    amd.FP8_TO_F16: _fp8_to_f16,
    amd.NARROW_TO_FP8: _narrow_to_fp8,
    amd.EXTREME: _extreme,
    amd.MEDIAN: calls("llvm.amdgcn.fmed3"),
    amd.LOAD_TO_LDS: accesses.load_to_shared,
    amd.WAIT_FOR_LOADS: accesses.wait_for_loads,
    amd.READ_TRANSPOSED: accesses.read_transposed,
    "amd.mfma_16x16x4_f32": _mfma(rocdl.mfma_f32_16x16x4f32_, None),
    "amd.mfma_16x16x16_f16": _mfma(rocdl.mfma_f32_16x16x16f16_, "vector<4xf16>"),
    "amd.mfma_16x16x16_bf16": _mfma(rocdl.mfma_f32_16x16x16bf16_1k_, "vector<4xi16>"),
    "amd.mfma_16x16x32_f16": _mfma(rocdl.mfma_f32_16x16x32_f16_, "vector<8xf16>"),
    "amd.mfma_16x16x32_bf16": _mfma(rocdl.mfma_f32_16x16x32_bf16_, "vector<8xbf16>"),
    "amd.mfma_16x16x32_f8e4m3fnuz": _mfma(rocdl.mfma_f32_16x16x32_fp8_fp8_, "i64"),
    "amd.mfma_16x16x32_i8": _mfma(rocdl.mfma_i32_16x16x32_i8_, "i64"),
    "amd.mfma_16x16x64_i8": _mfma(rocdl.mfma_i32_16x16x64_i8_, None),
    "amd.mfma_16x16x8_xf32": _mfma(rocdl.mfma_f32_16x16x8_xf32_, None),
    "amd.mfma_32x32x8_f16": _mfma(rocdl.mfma_f32_32x32x8f16_, "vector<4xf16>"),
    "amd.mfma_32x32x8_bf16": _mfma(rocdl.mfma_f32_32x32x8bf16_1k_, "vector<4xi16>"),
    "amd.mfma_32x32x16_f16": _mfma(rocdl.mfma_f32_32x32x16_f16_, "vector<8xf16>"),
    "amd.mfma_32x32x16_bf16": _mfma(rocdl.mfma_f32_32x32x16_bf16_, "vector<8xbf16>"),
    "amd.mfma_32x32x16_i8": _mfma(rocdl.mfma_i32_32x32x16_i8_, "i64"),
    "amd.mfma_32x32x32_i8": _mfma(rocdl.mfma_i32_32x32x32_i8_, None),
    "amd.mfma_scale_16x16x128": _scaled_mfma,
}
