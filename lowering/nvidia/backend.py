"""NVIDIA's primitives as LLVM operations, and a kernel's attributes."""

from __future__ import annotations

from typing import Any

from mlir import ir
from mlir.dialects import llvm

from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.expansion import Expansion, Primitive, constant, integer, intrinsic, vector
from flydsl.lowering.nvidia import asynchronous
from flydsl.lowering.nvidia.inline import assembly, members
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram

_EVERY_LANE = 0xFFFFFFFF
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"
_SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}


def passes(target: Target) -> str:
    return "convert-math-to-llvm, convert-gpu-to-nvvm, convert-nvvm-to-llvm"


def _room(threads: int) -> int:
    """The most registers with which a block can be launched. Each of four schedulers has 512 for each lane."""
    return 512 // -(-threads // 128) // 8 * 8


def kernel_attributes(program: ThreadProgram, target: Target, function: Any) -> dict[str, Any]:
    attributes = {"nvvm.kernel": ir.UnitAttr.get(), "nvvm.reqntid": ir.DenseI32ArrayAttr.get([program.threads, 1, 1])}
    if program.blocks_per_sm:
        attributes["nvvm.minctasm"] = ir.IntegerAttr.get(integer(32), program.blocks_per_sm)
    if program.max_registers:
        attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(integer(32), min(program.max_registers, _room(program.threads)))
    if count := len(program.tensor_maps):
        plain = ["{}"] * (len(function.regions[0].blocks[0].arguments) - count)
        attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(plain + [_TENSOR_MAP] * count)}]")
    return attributes


def _load(op: Primitive) -> list[Any]:
    """LLVM has no way to ask for NVIDIA's cache hints."""
    # Before the wait, the first-level cache may still hold what the previous kernel has since overwritten.
    hint = "cg" if op.attrs["early"] else {"stream": "cs", "l2": "cg"}.get(op.attrs["cache"])
    size, count = op.attrs["bytes"], len(op.types)
    if hint is None or op.is_shared:
        return expansion.load(op)
    outputs = ", ".join(f"${index}" for index in range(count))
    shape = f"v{count}.b32 {{{outputs}}}" if count > 1 else f"u{8 * size} {outputs}"
    text = f"ld.global.{hint}.{shape}, [${count}+{op.attrs['constant']}];"
    op.attrs["constant"] = 0
    constraints, operands = ["=r"] * count + ["l"], [op.address()]
    if not expansion.is_true(op.operands[2]):
        text = f"@${count + 1} {text}"
        constraints += ["b", *map(str, range(count))]
        operands += [op.operands[2], *[constant(0)] * count]
    return assembly(text, ",".join(constraints), operands, op.types, memory=True)


def _atomic(op: Primitive) -> Any:
    """LLVM would drop the scope, and turn packed additions into loops."""
    kind, dtype, size = op.attrs["kind"], op.attrs["dtype"], op.attrs["bytes"]
    if (dtype == "f32" and kind in ("min", "max")) or (dtype == "bf16" and op.target.generation < 90):
        return expansion.atomic(op, {"block": "block", "device": "device"}.get(op.attrs["scope"]))
    if kind not in ("add", "min", "max"):
        suffix = f"b{8 * size}"
    elif dtype[0] in "iu":
        suffix = f"{'s' if dtype[0] == 'i' and kind != 'add' else 'u'}{8 * size}"
    else:
        suffix = dtype if dtype == "f32" else f"noftz.{dtype}{'x2' if size > 2 else ''}"
    data = [llvm.trunc(integer(16), value, 0) if size == 2 else value for value in op.operands[3:]]
    (space, pointer, where), mask = _space(op), op.operands[2]
    letter, update = "h" if size == 2 else "l" if dtype[1:] == "64" else "r", kind.replace("exchange", "exch")
    returns = bool(op.types) or kind in ("exchange", "cas")  # these have no form without a result
    listed = ", ".join(f"${returns + 1 + index}" for index in range(len(data)))
    if size > 4 and letter == "r":
        suffix, listed = f"{'noftz.' * (dtype != 'f32')}v{len(data)}.{suffix.removeprefix('noftz.')}", f"{{{listed}}}"
    name = f"relaxed.{_SCOPES[op.attrs['scope']]}.{space}.{update}.{suffix}"
    text = f"atom.{name} $0, [$1], {listed};" if returns else f"red.{name} [$0], {listed};"
    constraints, operands = [*[f"={letter}"] * returns, pointer, *letter * len(data)], [where, *data]
    if not expansion.is_true(mask):
        text = f"@${len(constraints)} {text}"
        constraints += ["b", *"0" * returns]
        operands += [mask, *[llvm.mlir_zero(data[0].type)] * returns]
    olds = assembly(text, ",".join(constraints), operands, [data[0].type] * returns, memory=True)
    return [llvm.zext(integer(32), old) if size == 2 else old for old in olds]


def _space(op: Primitive) -> tuple[str, str, Any]:
    """An access's state space, the constraint for its address, and that address."""
    space, letter, bits = ("shared", "r", 32) if op.is_shared else ("global", "l", 64)
    return space, letter, llvm.ptrtoint(integer(bits), op.address())


def _store(op: Primitive) -> list[Any]:
    """LLVM has no predicated store."""
    if expansion.is_true(op.operands[2]):
        return expansion.store(op)
    (mask, *words), skip, op.attrs["constant"] = op.operands[2:], op.attrs["constant"], 0
    space, pointer, where = _space(op)
    listed = ", ".join(f"${index + 2}" for index in range(len(words)))
    shape, data = (f"v{len(words)}.b32", f"{{{listed}}}") if words[1:] else (f"b{8 * op.attrs['bytes']}", listed)
    text, constraints = f"@$0 st.{space}.{shape} [$1+{skip}], {data};", ["b", pointer, *"r" * len(words)]
    return assembly(text, ",".join(constraints), [mask, where, *words], [], memory=True)


def _mma(op: Primitive) -> list[Any]:
    is_f16 = op.name.endswith(".f16")
    pairs = [vector([word], "vector<2xf16>" if is_f16 else None) for word in op.operands[:6]]
    name = f"llvm.nvvm.mma.m16n8k16.row.col.{'f32.f32' if is_f16 else 'bf16'}"
    return members(intrinsic(name, [*pairs, *op.operands[6:]], llvm.StructType.get_literal(op.types)), op.types)


def _quad_pair_mma(op: Primitive) -> list[Any]:
    """The primitive lists its sums row by row. The instruction takes both rows' first two before their last two."""
    pairs, order = [vector([word], "vector<2xf16>") for word in op.operands[:4]], (0, 1, 4, 5, 2, 3, 6, 7)
    operands, result = [*pairs, *(op.operands[4 + index] for index in order)], llvm.StructType.get_literal(op.types)
    sums = members(intrinsic("llvm.nvvm.mma.m8n8k4.row.col.f32.f32", operands, result), op.types)
    return [sums[index] for index in order]


def _load_matrices(op: Primitive) -> list[Any]:
    name = f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{len(op.types)}{'.trans' * op.attrs['transposed']}.b16"
    return members(intrinsic(name, [op.address()], llvm.StructType.get_literal(op.types)), op.types)


def _widen_fp8(op: Primitive) -> Any:
    return assembly("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [llvm.trunc(integer(16), op.operands[0], 0)], op.types)


def _register(name: str) -> Expansion:
    return lambda op: intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[op.attrs.get('axis', 0)]}", [], integer(32))


def _approximation(name: str) -> Expansion:
    return lambda op: assembly(f"{name}.approx.ftz.f32 $0, $1;", "=f,f", op.operands, op.types)


EXPANSIONS: dict[str, Expansion] = {
    **asynchronous.EXPANSIONS,
    "fly.thread_id": _register("tid"),
    "fly.block_id": _register("ctaid"),
    "fly.num_blocks": _register("nctaid"),
    "fly.load": _load,
    "fly.store": _store,
    "fly.atomic": _atomic,
    "fly.fence": lambda op: assembly(f"fence.acq_rel.{_SCOPES[op.attrs['scope']]};", "", [], [], memory=True),
    "fly.wait_for_producer": lambda op: assembly("griddepcontrol.wait;", "", [], [], memory=True),
    "fly.release_dependents": lambda op: assembly("griddepcontrol.launch_dependents;", "", [], [], memory=True),
    "fly.exp2": _approximation("ex2"),
    "fly.log2": _approximation("lg2"),
    "fly.rcp": _approximation("rcp"),
    "fly.rsqrt": _approximation("rsqrt"),
    "fly.permute_bytes": lambda op: intrinsic(
        "llvm.nvvm.prmt", [*op.operands, constant(op.attrs["selector"])], integer(32)
    ),
    "fly.ballot": lambda op: intrinsic(
        "llvm.nvvm.vote.ballot.sync", [constant(_EVERY_LANE), *op.operands], integer(32)
    ),
    "nv.shfl": lambda op: intrinsic(
        f"llvm.nvvm.shfl.sync.{op.attrs['mode']}.i32", [constant(_EVERY_LANE), *op.operands, constant(31)], integer(32)
    ),
    "nv.redux": lambda op: intrinsic(
        f"llvm.nvvm.redux.sync.{op.attrs['kind']}", [*op.operands, constant(_EVERY_LANE)], integer(32)
    ),
    "nv.lop3": lambda op: assembly(f"lop3.b32 $0, $1, $2, $3, {op.attrs['table']};", "=r,r,r,r", op.operands, op.types),
    "nv.cvt.satfinite": lambda op: llvm.zext(
        integer(32),
        *assembly(f"cvt.rn.satfinite.{op.attrs['format']}x2.f32 $0, $1, $2;", "=h,f,f", op.operands, [integer(16)]),
    ),
    "nv.ldmatrix": _load_matrices,
    "nv.mma.m8n8k4.f16": _quad_pair_mma,
    "nv.cvt.f16x2.e4m3x2": _widen_fp8,
    "nv.mma.m16n8k16.bf16": _mma,
    "nv.mma.m16n8k16.f16": _mma,
}
