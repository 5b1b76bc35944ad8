"""AMD's own primitives, each named after its instruction. Those of MFMA follow from the targets."""

from __future__ import annotations

from flydsl.lowering.thread.dialects import Many, Primitive

BPERMUTE = Primitive("amd.ds_bpermute", ["i32", "i32"], ["i32"])  # four times a lane's number, and a word
DPP = Primitive("amd.dpp", ["i32"], ["i32"], {"control": int})
PERMLANE_SWAP = Primitive("amd.permlane_swap", ["i32", "i32"], ["i32", "i32"], {"lanes": int})
READ_FIRST_LANE = Primitive("amd.readfirstlane", ["i1|i32|i64"], ["i1|i32|i64"])
PERM = Primitive("amd.perm", ["i32", "i32", "i32"], ["i32"])  # the upper word, the lower one, and the selector
DECODE_FP4 = Primitive("amd.cvt_scalef32_pk_bf16_fp4", ["i32", "f32"], ["i32"], {"byte": int})
SCHEDULING_BARRIER = Primitive("amd.scheduling_barrier", [Many("f32")])

DECLARED = [value for value in globals().values() if isinstance(value, Primitive)]
