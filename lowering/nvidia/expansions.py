"""The primitives as LLVM operations for NVIDIA's targets, and a kernel's attributes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from flydsl.lowering.binary.assembly import authors_assembly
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
from flydsl.lowering.nvidia import accesses, async_expansions, primitives as nv
from flydsl.lowering.nvidia.inline import BYTE_TYPES, assembly, instruction, letter, statement
from flydsl.lowering.sizes import cdiv
from flydsl.lowering.target import REGISTER_STEP, SIMD_REGISTERS, Target
from flydsl.lowering.thread import primitives as fly
from flydsl.lowering.thread.program import ThreadProgram

_EVERY_LANE = 0xFFFFFFFF
_LAST_LANE = 31
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"


def lowering_for(target: Target) -> LlvmLowering:
    expansions: Expansions = {
        **EXPANSIONS,
        fly.ATOMIC: functools.partial(accesses.atomic, target),
        nv.TENSOR_COPY: functools.partial(async_expansions.tensor_copy, target),
    }
    return LlvmLowering(expansions, "convert-gpu-to-nvvm", _kernel_attributes)


def _kernel_attributes(program: ThreadProgram, parameters: int) -> dict[str, Any]:
    attributes = {"nvvm.kernel": ir.UnitAttr.get(), "nvvm.reqntid": ir.DenseI32ArrayAttr.get([program.threads, 1, 1])}
    if program.blocks_per_sm:
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), program.blocks_per_sm)
    if program.max_registers:
        waves_on_simd = cdiv(program.threads, 128)
        launchable = SIMD_REGISTERS // waves_on_simd // REGISTER_STEP * REGISTER_STEP
        attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(integer(32), min(program.max_registers, launchable))
    if program.cluster > 1:
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([program.cluster, 1, 1])
    if maps := len(program.tensor_maps):
        listed = ["{}"] * (parameters - maps) + [_TENSOR_MAP] * maps
        attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(listed)}]")
    return attributes


def _mma_sync(shape: tuple[int, int, int], dtype: str, operands: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    m, n, k = shape
    words = operands[: -len(types)]
    pairs = [vector([word], "vector<2xf16>" if dtype == "f16" else None) for word in words]
    kind = getattr(nvvm.MMATypes, dtype)
    sums = nvvm.mma_sync(
        struct(types),
        ir.Attribute.parse(f"#nvvm.shape<m = {m}, n = {n}, k = {k}>"),
        nvvm.MMALayout.row,
        nvvm.MMALayout.col,
        pairs[:-2],
        pairs[-2:],
        operands[-len(types) :],
        multiplicand_a_ptx_type=kind,
        multiplicand_b_ptx_type=kind,
    )
    return members(sums, types)


def _mma(dtype: str) -> Expansion:
    return lambda op: _mma_sync((16, 8, 16), dtype, op.operands, op.types)


def _tf32_mma(op: Use) -> list[Any]:
    words = [llvm.bitcast(integer(32), value) for value in op.operands[:-4]]
    sums = intrinsic("llvm.nvvm.mma.m16n8k8.row.col.tf32", [*words, *op.operands[-4:]], struct(op.types))
    return members(sums, op.types)


def _fp8_mma(op: Use) -> list[Any]:
    types = ".".join(BYTE_TYPES[op.attrs[side]] for side in "ab")
    sums = intrinsic(f"llvm.nvvm.mma.m16n8k32.row.col.f32.{types}.f32", op.operands, struct(op.types))
    return members(sums, op.types)


def _integer_mma(op: Use) -> list[Any]:
    types = dict.fromkeys(BYTE_TYPES[op.attrs[side]] for side in "ab")
    sums = intrinsic(f"llvm.nvvm.mma.m16n8k32.row.col.{'.'.join(types)}", op.operands, struct(op.types))
    return members(sums, op.types)


def _dp4a(op: Use) -> Any:
    signs = (BYTE_TYPES[op.attrs[side]][0] for side in "ab")
    return intrinsic(f"llvm.nvvm.idp4a.{'.'.join(signs)}", op.operands, integer(32))


def _quad_pair_mma(op: Use) -> list[Any]:
    """The primitive lists its sums row by row. The instruction takes both rows' first two before their last two."""
    order = (0, 1, 4, 5, 2, 3, 6, 7)
    starts = [op.operands[4 + index] for index in order]
    sums = _mma_sync((8, 8, 4), "f16", [*op.operands[:4], *starts], op.types)
    return [sums[index] for index in order]


def _load_matrices(op: Use) -> list[Any]:
    layout = nvvm.MMALayout.col if op.attrs["transposed"] else nvvm.MMALayout.row
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    words = nvvm.ldmatrix(struct(op.types), op.address(), len(op.types), layout, shape, nvvm.LdStMatrixEltType.B16)
    return members(words, op.types)


def _store_matrices(op: Use) -> None:
    form = "x4.trans" if op.attrs["transposed"] else "x4"
    intrinsic(f"llvm.nvvm.stmatrix.sync.aligned.m8n8.{form}.b16", [op.address(), *op.operands[2:]])


def _elect(op: Use) -> Any:
    lane_and_flag = [integer(32), integer(1)]
    return members(intrinsic("llvm.nvvm.elect.sync", [constant(_EVERY_LANE)], struct(lane_and_flag)), lane_and_flag)[1]


def _named_barrier(op: Use) -> None:
    intrinsic("llvm.nvvm.barrier.cta.sync.aligned.count", [constant(op.attrs["number"]), constant(op.attrs["threads"])])


def _set_registers(op: Use) -> None:
    intrinsic(f"llvm.nvvm.setmaxnreg.{op.attrs['change']}.sync.aligned.u32", [constant(op.attrs["count"])])


def _narrow_to_fp8(op: Use) -> Any:
    text = f"cvt.rn.satfinite.{op.attrs['format']}x2.f32 $0, $1, $2;"
    return as_word(*assembly(text, op.operands, [integer(16)], pure=True))


def _widen_fp8(op: Use) -> Any:
    return assembly("cvt.rn.f16x2.e4m3x2 $0, $1;", [truncated(op.operands[0], 16)], op.types, pure=True)


def _narrow_to_fp4(op: Use) -> Any:
    text = "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $1, $2; cvt.u32.u8 $0, pair; }"
    return assembly(text, op.operands, op.types, pure=True)


def _widen_fp4(op: Use) -> Any:
    text = "{ .reg .b8 pair; cvt.u8.u32 pair, $1; cvt.rn.f16x2.e2m1x2 $0, pair; }"
    return assembly(text, op.operands, op.types, pure=True)


def _special_register(name: str) -> Expansion:
    return lambda op: getattr(nvvm, f"read_ptx_sreg_{name}_{'xyz'[op.attrs.get('axis', 0)]}")(integer(32))


def _shuffle(op: Use) -> Any:
    mode = getattr(nvvm.ShflKind, op.attrs["mode"])
    return nvvm.shfl_sync(integer(32), constant(_EVERY_LANE), *op.operands, constant(_LAST_LANE), mode)


def _redux(op: Use) -> Any:
    kind = getattr(nvvm.ReduxKind, op.attrs["kind"].upper())
    return nvvm.redux_sync(integer(32), *op.operands, kind, constant(_EVERY_LANE))


def _ballot(op: Use) -> Any:
    return nvvm.vote_sync(integer(32), constant(_EVERY_LANE), *op.operands, nvvm.VoteSyncKind.ballot)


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
    "fly.mulhi_i32": instruction("mul.hi.s32"),
    "fly.mulhi_u32": instruction("mul.hi.u32"),
    # The primitives that every target has.
    fly.THREAD_ID: _special_register("tid"),
    fly.BLOCK_ID: _special_register("ctaid"),
    fly.NUM_BLOCKS: _special_register("nctaid"),
    fly.LOAD: accesses.load,
    fly.STORE: accesses.store,
    fly.ATOMIC_LOAD: accesses.atomic_load,
    fly.ATOMIC_STORE: accesses.atomic_store,
    fly.GRID_COUNTER: accesses.grid_counter,
    fly.FENCE: accesses.fence,
    fly.WAIT_FOR_PRODUCER: statement("griddepcontrol.wait;"),
    fly.RELEASE_DEPENDENTS: statement("griddepcontrol.launch_dependents;"),
    fly.PERMUTE_BYTES: _permute_bytes,
    fly.ASSEMBLY: authors_assembly(letter),
    fly.BALLOT: _ballot,
    # NVIDIA's own.
    nv.SHUFFLE: _shuffle,
    nv.REDUX: _redux,
    nv.LOP3: _lop3,
    nv.NARROW_TO_FP8: _narrow_to_fp8,
    nv.WIDEN_FP8: _widen_fp8,
    nv.NARROW_TO_FP4: _narrow_to_fp4,
    nv.WIDEN_FP4: _widen_fp4,
    nv.LDMATRIX: _load_matrices,
    nv.STMATRIX: _store_matrices,
    nv.ELECT: _elect,
    nv.SYNC_WAVE: lambda op: intrinsic("llvm.nvvm.bar.warp.sync", [constant(_EVERY_LANE)]),
    nv.NAMED_BARRIER: _named_barrier,
    nv.SET_REGISTERS: _set_registers,
    "nv.mma_m8n8k4_f16": _quad_pair_mma,
    "nv.mma_m16n8k16_bf16": _mma("bf16"),
    "nv.mma_m16n8k16_f16": _mma("f16"),
    "nv.mma_m16n8k8_tf32": _tf32_mma,
    "nv.mma_m16n8k32_i8": _integer_mma,
    "nv.mma_m16n8k32_fp8": _fp8_mma,
    "nv.dp4a": _dp4a,
    **async_expansions.EXPANSIONS,
}
