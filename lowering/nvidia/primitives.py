"""NVIDIA's own primitives, each named after its PTX instruction. Those of `mma` follow from the targets."""

from __future__ import annotations

from flydsl.lowering.thread.dialects import Many, Primitive
from flydsl.lowering.thread.primitives import ADDRESS

SHUFFLE = Primitive("nv.shfl", ["i32", "i32"], ["i32"], {"mode": str})
REDUX = Primitive("nv.redux", ["i32"], ["i32"], {"kind": str})
LOP3 = Primitive("nv.lop3", ["i32", "i32", "i32"], ["i32"], {"table": int})
NARROW_TO_FP8 = Primitive("nv.cvt_satfinite", ["f32", "f32"], ["i32"], {"format": str})  # the upper one first
WIDEN_FP8 = Primitive("nv.cvt_f16x2_e4m3x2", ["i32"], ["i32"])
NARROW_TO_FP4 = Primitive("nv.cvt_e2m1x2", ["f32", "f32"], ["i32"])
WIDEN_FP4 = Primitive("nv.cvt_f16x2_e2m1x2", ["i32"], ["i32"])
LDMATRIX = Primitive("nv.ldmatrix", ["shared", "i32"], [Many("i32")], {**ADDRESS, "transposed": int})
STMATRIX = Primitive("nv.stmatrix", ["shared", "i32", *["i32"] * 4], [], {**ADDRESS, "transposed": int})
ELECT = Primitive("nv.elect", results=["i1"])
SYNC_WAVE = Primitive("nv.sync_wave")
NAMED_BARRIER = Primitive("nv.named_barrier", attributes={"number": int, "threads": int})
CLUSTER_BARRIER = Primitive("nv.cluster_barrier", attributes={"is_first": int})
SET_REGISTERS = Primitive("nv.set_registers", attributes={"count": int, "change": str})

# A masked access, and then the pointer and the offset that it goes to. `to` is the constant part of that.
COPY = Primitive("nv.copy", ["global", "i32|i64", "i1", "shared", "i32"], [], {**ADDRESS, "to": int})
COPY_COMMIT = Primitive("nv.copy_commit")
COPY_WAIT = Primitive("nv.copy_wait", attributes={"pending": int})

_PLACE = ["shared", "i32"]  # a pointer and an offset
_COORDINATES = Many("i32")
PREFETCH_MAP = Primitive("nv.prefetch_map", ["tensor_map"])
_COPY: dict[str, type[int | str]] = {"cache": str, "blocks": int}  # it goes to this many, which are its whole cluster
TENSOR_COPY = Primitive("nv.tensor_copy", ["tensor_map", *_PLACE, *_PLACE, _COORDINATES], [], _COPY)
TENSOR_PREFETCH = Primitive("nv.tensor_prefetch", ["tensor_map", _COORDINATES])
TENSOR_STORE = Primitive("nv.tensor_store", ["tensor_map", *_PLACE, _COORDINATES])
BULK_PREFETCH = Primitive("nv.bulk_prefetch", ["global", "i32|i64", "i32"], [], {"constant": int, "signed": int})
BULK_COMMIT = Primitive("nv.bulk_commit")
BULK_WAIT = Primitive("nv.bulk_wait", attributes={"pending": int, "reads_only": int})
MBARRIER_INIT = Primitive("nv.mbarrier_init", _PLACE, attributes={"count": int})
MBARRIER_INVALIDATE = Primitive("nv.mbarrier_invalidate", _PLACE)
MBARRIER_EXPECT = Primitive("nv.mbarrier_expect", _PLACE, attributes={"bytes": int})
MBARRIER_ARRIVE = Primitive("nv.mbarrier_arrive", [*_PLACE, "i1"])  # where that is true
MBARRIER_ARRIVE_AT = Primitive("nv.mbarrier_arrive_at", [*_PLACE, "i1", "i32"])  # at that block of the cluster
MBARRIER_WAIT = Primitive("nv.mbarrier_wait", [*_PLACE, "i32"])  # for the phase of this parity
FENCE_PROXY = Primitive("nv.fence_proxy")

# A, as a descriptor or in four registers; B's descriptor; and the sums, or none to start from zero.
_WGMMA: dict[str, type[int | str]] = {"a": str, "b": str, "a_transposed": int, "b_transposed": int}
_SUMS = Many("f32|i32")
WGMMA = Primitive("nv.wgmma", ["i64", "i64", _SUMS], [_SUMS], _WGMMA)
WGMMA_REGISTERS = Primitive("nv.wgmma_registers", [*["i32"] * 4, "i64", _SUMS], [_SUMS], _WGMMA)
WGMMA_FENCE = Primitive("nv.wgmma_fence")
WGMMA_COMMIT = Primitive("nv.wgmma_commit")
WGMMA_WAIT = Primitive("nv.wgmma_wait", attributes={"pending": int})
SHARED_ADDRESS = Primitive("nv.shared_address", ["shared"], ["i32"])
# Gives back its operands, but LLVM moves neither what makes them nor what uses them past a fence or a wait.
PIN = Primitive("nv.pin", [Many("i1|i32|i64|f32")], [Many("i1|i32|i64|f32")])

DECLARED = [value for value in globals().values() if isinstance(value, Primitive)]
