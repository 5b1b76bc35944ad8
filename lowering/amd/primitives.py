"""AMD's own primitives, each named after its instruction. Those of MFMA follow from the targets."""

from __future__ import annotations

from flydsl.lowering.thread.dialects import Many, Primitive
from flydsl.lowering.thread.primitives import ADDRESS

BPERMUTE = Primitive("amd.ds_bpermute", ["i32", "i32"], ["i32"])  # four times a lane's number, and a word
DPP = Primitive("amd.dpp", ["i32"], ["i32"], {"control": int})
PERMLANE_SWAP = Primitive("amd.permlane_swap", ["i32", "i32"], ["i32", "i32"], {"lanes": int})
READ_FIRST_LANE = Primitive("amd.readfirstlane", ["i1|i32|i64"], ["i1|i32|i64"])
PIN = Primitive("amd.pin", ["i32"], ["i32"])  # to a scalar register
PERM = Primitive("amd.perm", ["i32", "i32", "i32"], ["i32"])  # the upper word, the lower one, and the selector
DECODE_FP4 = Primitive("amd.cvt_scalef32_pk_bf16_fp4", ["i32", "f32"], ["i32"], {"byte": int})
WIDEN_FP8 = Primitive("amd.cvt_pk_f32_fp8", ["i32"], ["f32", "f32"], {"half": int, "dtype": str})
FP8_TO_F16 = Primitive("amd.cvt_scalef32_pk_f16_fp8", ["i32"], ["i32"])
NARROW_TO_FP8 = Primitive("amd.cvt_pk_fp8_f32", ["f32", "f32"], ["i32"], {"dtype": str})
EXTREME = Primitive("amd.extreme", [Many("f32")], ["f32"], {"kind": str})  # "min" or "max", and NaN if any is
MEDIAN = Primitive("amd.med3", ["f32"] * 3, ["f32"])
# The source and its mask, where the wave's first lane writes, and the source's common offset if it has one.
LOAD_TO_LDS = Primitive(
    "amd.buffer_load_lds",
    ["global", "i32", "i1", "shared", "i32", Many("i32")],
    [],
    {**ADDRESS, "to": int, "cache": str},
)
WAIT_FOR_LOADS = Primitive("amd.wait_for_loads", attributes={"pending": int})
READ_TRANSPOSED = Primitive("amd.ds_read_b64_tr_b16", ["shared", "i32"], ["i32", "i32"], ADDRESS)
SCHEDULING_BARRIER = Primitive("amd.scheduling_barrier", [Many("f32")])

DECLARED = [value for value in globals().values() if isinstance(value, Primitive)]
