"""AMD's primitives as LLVM operations, and a kernel's attributes."""

from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.lowering.amd import TARGETS
from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.expansion import Expansion, Primitive, constant, elements, integer, intrinsic, parse, vector
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram

_REGISTERS, _MAX_WAVES = 512, 8  # of one SIMD
_SCOPES = {"block": "workgroup", "device": "agent", "system": None}
_FOR_SHARED = 0xC07F  # s_waitcnt lgkmcnt(0)
_FOR_EVERYTHING = 0x0070  # s_waitcnt vmcnt(0) lgkmcnt(0)
_FORMATS = {"f8e4m3fn": 0, "f8e5m2": 1, "f4e2m1": 4}


def passes(target: Target) -> str:
    return f"convert-math-to-llvm, convert-gpu-to-rocdl{{chipset={target.name}}}"


def kernel_attributes(program: ThreadProgram, target: Target, function: Any) -> dict[str, Any]:
    attributes = {
        "rocdl.kernel": ir.UnitAttr.get(),
        "rocdl.flat_work_group_size": ir.StringAttr.get(f"{program.threads},{program.threads}"),
        "rocdl.reqd_work_group_size": ir.DenseI32ArrayAttr.get([program.threads, 1, 1]),
        "target_cpu": ir.StringAttr.get(target.name),
    }
    waves = -(-(program.blocks_per_sm or 0) * program.threads // (target.wave * target.simds))
    if program.max_registers:
        waves = min(_REGISTERS // program.max_registers, _MAX_WAVES)
    if waves:
        attributes["rocdl.waves_per_eu"] = ir.IntegerAttr.get(integer(32), waves)
    return attributes


def _num_blocks(op: Primitive) -> Any:
    """The first three words of a kernel's implicit arguments count its blocks."""
    implicit = intrinsic("llvm.amdgcn.implicitarg.ptr", [], parse("!llvm.ptr<4>"))
    return llvm.load(integer(32), expansion.offset_by(implicit, constant(4 * op.attrs["axis"])), alignment=4)


def _permute_bytes(op: Primitive) -> Any:
    selector = sum((op.attrs["selector"] >> 4 * index & 7) << 8 * index for index in range(4))
    return intrinsic("llvm.amdgcn.perm", [op.operands[1], op.operands[0], constant(selector)], integer(32))


def _dpp(op: Primitive) -> Any:
    settings = [constant(op.attrs["control"]), constant(15), constant(15), constant(1, 1)]  # every row and bank
    return intrinsic("llvm.amdgcn.update.dpp", [llvm.mlir_poison(integer(32)), *op.operands, *settings], integer(32))


def _swap_rows(op: Primitive) -> list[Any]:
    operands, pair = [*op.operands, *[constant(0, 1)] * 2], llvm.StructType.get_literal(op.types)
    swapped = intrinsic(f"llvm.amdgcn.permlane{op.attrs['lanes']}.swap", operands, pair)
    return [llvm.extractvalue(kind, swapped, [index]) for index, kind in enumerate(op.types)]


def _scheduling_barrier(op: Primitive) -> None:
    """The optimiser moves no load past the empty assembly, and the scheduler nothing past the intrinsic."""
    for value in op.operands:  # one at a time, as they may not all fit the registers
        llvm.InlineAsmOp(None, [value], "", "v", has_side_effects=True)
    llvm.InlineAsmOp(None, [], "", "~{memory}", has_side_effects=True)
    intrinsic("llvm.amdgcn.sched.barrier", [constant(0)])


def _decode_fp4(op: Primitive) -> Any:
    operands = [*op.operands, constant(op.attrs["byte"])]
    return llvm.bitcast(
        integer(32), intrinsic("llvm.amdgcn.cvt.scalef32.pk.bf16.fp4", operands, parse("vector<2xbf16>"))
    )


def _mfma(op: Primitive) -> list[Any]:
    shape, dtype = op.name.split(".")[2:]
    suffix, operand = {
        ("16x16x4", "f32"): ("f32", None),
        ("16x16x16", "f16"): ("f16", "vector<4xf16>"),
        ("16x16x16", "bf16"): ("bf16.1k", "vector<4xi16>"),
        ("16x16x32", "f8e4m3fnuz"): (".fp8.fp8", "i64"),
    }.get((shape, dtype), (f".{dtype}", f"vector<8x{dtype}>"))
    count = (len(op.operands) - 4) // 2
    a, b, c = vector(op.operands[:count], operand), vector(op.operands[count:-4], operand), vector(op.operands[-4:])
    return elements(intrinsic(f"llvm.amdgcn.mfma.f32.{shape}{suffix}", [a, b, c, *[constant(0)] * 3], c.type))


def _scaled_mfma(op: Primitive) -> list[Any]:
    *words, a_scale, b_scale = op.operands[:-4]
    count, first_byte = 4 if op.attrs["a"] == "f4e2m1" else 8, constant(0)
    a, b, c = vector(words[:count]), vector(words[count:]), vector(op.operands[-4:])
    settings = [*(constant(_FORMATS[op.attrs[side]]) for side in "ab"), first_byte, a_scale, first_byte, b_scale]
    return elements(intrinsic("llvm.amdgcn.mfma.scale.f32.16x16x128.f8f6f4", [a, b, c, *settings], c.type))


def _direct(name: str) -> Expansion:
    return lambda op: intrinsic(f"llvm.amdgcn.{name}", op.operands, op.types[0])


def _load(op: Primitive) -> list[Any]:
    """`early` asks for nothing here, as no kernel starts before the previous one has ended."""
    if op.attrs["cache"] == "l2" and not op.is_shared:
        return expansion.where_enabled(op, _load_past_l1)
    return expansion.load(op)


def _load_past_l1(op: Primitive) -> list[Any]:
    """LLVM sets `sc1` on an atomic load of the device's scope, and has none wider than 8 bytes."""
    size = min(op.attrs["bytes"], 8)
    options = {"alignment": size, "ordering": llvm.AtomicOrdering.monotonic, "syncscope": _SCOPES["device"]}
    words = []
    for start in range(0, op.attrs["bytes"], size):
        data = llvm.load(integer(8 * size), expansion.offset_by(op.address(), constant(start)), **options)
        if size == 8:
            words += elements(vector([data], "vector<2xi32>"))
        else:
            words.append(data if size == 4 else llvm.zext(integer(32), data))
    return words


def _wait(counters: int) -> None:
    """LLVM 22 drops a fence's own wait at the head of a loop, if the first iteration has no need of it. This stays."""
    intrinsic("llvm.amdgcn.s.waitcnt", [constant(counters)])


def _barrier(op: Primitive) -> None:
    llvm.fence(llvm.AtomicOrdering.release, syncscope=_SCOPES["block"])
    _wait(_FOR_SHARED)
    intrinsic("llvm.amdgcn.s.barrier")
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope=_SCOPES["block"])


def _fence(op: Primitive) -> None:
    """A barrier follows, and the other waves then count on this one's write-back or invalidation being complete."""
    if op.attrs["scope"] == "block":  # the barrier's own fences are of that scope
        return
    if op.attrs["order"] == "acquire":
        _wait(_FOR_EVERYTHING)
    llvm.fence(getattr(llvm.AtomicOrdering, op.attrs["order"]), syncscope=_SCOPES[op.attrs["scope"]])
    _wait(_FOR_EVERYTHING)


EXPANSIONS: dict[str, Expansion] = {
    "fly.thread_id": _direct("workitem.id.x"),
    "fly.block_id": lambda op: intrinsic(f"llvm.amdgcn.workgroup.id.{'xyz'[op.attrs['axis']]}", [], integer(32)),
    "fly.num_blocks": _num_blocks,
    "gpu.barrier": _barrier,
    "fly.load": _load,
    "fly.atomic": lambda op: expansion.atomic(op, _SCOPES[op.attrs["scope"]]),
    "fly.fence": _fence,
    "fly.exp2": _direct("exp2"),
    "fly.log2": _direct("log"),
    "fly.rcp": _direct("rcp"),
    "fly.rsqrt": _direct("rsq"),
    "fly.permute_bytes": _permute_bytes,
    "fly.ballot": _direct("ballot"),
    "amd.ds_bpermute": _direct("ds.bpermute"),
    "amd.readfirstlane": _direct("readfirstlane"),
    "amd.dpp": _dpp,
    "amd.permlane_swap": _swap_rows,
    "amd.scheduling_barrier": _scheduling_barrier,
    "amd.cvt.scalef32.pk.bf16.fp4": _decode_fp4,
    "amd.perm": _direct("perm"),
    **{i.name: _scaled_mfma if i.scaled else _mfma for target in TARGETS for i in target.matrix_instructions},
}
