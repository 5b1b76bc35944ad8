"""What the binaries are made of. Speed itself is measured by the benchmarks."""

import re

import pytest
import torch

import flydsl as fly
from flydsl.kernels import PreparedExperts, SiTU, fused_moe, prepare_experts
from flydsl.kernels.experts.direct import Down, down, gate_up
from flydsl.kernels.experts.direct_products import GateUp, Quantizing, Turns
from flydsl.kernels.formats.matrices import Matrices
from flydsl.kernels.formats.preshuffled import INTERLEAVED, SEPARATED
from flydsl.kernels.kimi_k3.route import route_sort


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


GATE_UP = gate_up.options(threads=256, blocks_per_sm=3)
W1 = meta(torch.uint8, 896, 768, 1792), meta(torch.uint8, 896, 768, 112)
W2 = meta(torch.uint8, 896, 3584, 192), meta(torch.uint8, 896, 3584, 16)


def mxfp4(parts, rows, depth, layout=SEPARATED):
    return Matrices("mxfp4", layout, 896, parts, rows, depth, present=("weights", "scales"))


def shipped(target):
    f32 = torch.float32
    i32 = torch.int32
    bf16 = torch.bfloat16
    ids = meta(i32, 1, 16)
    weights = meta(f32, 1, 16)
    hidden = meta(bf16, 16 * 384)
    x = meta(bf16, 1, 3584)
    sorting = meta(i32, 512), meta(f32, 512), meta(i32, 16), meta(i32, 2)
    first = GateUp(mxfp4(2, 384, 3584), SiTU(), None, Turns(3584, 0))
    second = Down(mxfp4(1, 3584, 384), None, Turns(384, 0), 16, 16, one_token=True)
    calls = [
        (route_sort, meta(f32, 1, 896), meta(bf16, 896), weights, ids, *sorting, x),
        (GATE_UP, x, None, ids, None, None, None, W1, hidden, None, first),
        (down.options(threads=512, blocks_per_sm=2), hidden, ids, None, weights, W2, x, 1.0, second),
    ]
    return [fly.compile(*call, target=target) for call in calls]


def test_gfx950_uses_matrix_units_hardware_fp4_wide_loads_and_no_scratch():
    kernels = shipped("gfx950")
    for compiled in kernels:
        assert ".private_segment_fixed_size: 0\n" in compiled.asm and "scratch_" not in compiled.asm
        elf_type = compiled.binary[16:18]
        machine = compiled.binary[18:20]
        assert (elf_type, machine) == (b"\3\0", b"\xe0\0")  # a shared object for AMDGPU
    for compiled, weight_bytes in zip(kernels[1:], (32 * 1792, 16 * 16 * 192)):
        vectors = weight_bytes // 16 // compiled.threads
        assert compiled.asm.count("_load_dwordx4 v") >= vectors
        assert compiled.asm.count("v_cvt_scalef32_pk_bf16_fp4") == 16 * vectors
        assert compiled.asm.count("v_mfma_f32_16x16x32_bf16") == 4 * vectors
        assert compiled.asm.rindex("_load_dwordx4 v") < compiled.asm.index("v_mfma")


@fly.kernel(threads=256)
def scaled_product(a, b, scales, out):
    rows = fly.arange(64)[:, None]
    total = fly.zeros((64, 64))
    for start in fly.range(0, a.shape[1], 128, stages=2):
        depth = start + fly.arange(128)
        factors = scales[rows, start // 128]
        total = fly.dot(a[rows, depth], b[rows, depth].T, total, a_scale=factors)
    out[rows, fly.arange(64)] = total


def test_gfx950_multiplies_while_it_loads_and_reduces_without_shared_memory():
    a, b, scales, out = (
        *(meta(torch.float8_e4m3fn, 64, 1024) for _ in "ab"),
        *(meta(torch.float32, 64, 64) for _ in "ab"),
    )
    asm = fly.compile(scaled_product, a, b, scales, out, target="gfx950").asm
    after_loads = asm[asm.rindex("_load_dwordx4 v") :]
    assert after_loads.count("v_mfma") == 4 and "vmcnt" not in after_loads[: after_loads.rindex("v_mfma")]
    routing = shipped("gfx950")[0].asm
    assert "v_permlane32_swap" in routing and "_dpp" in routing and "ds_bpermute" not in routing


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_nvidia_gives_the_matrix_units_each_word_of_weights_unmultiplied(target):
    for compiled, words in zip(shipped(target)[1:], (56, 24)):
        assert compiled.asm.count("mma.sync.aligned.m16n8k16") == words
        assert 0 < compiled.asm.count(".bf16x2") <= words // 3  # the vector's multiplies
        assert compiled.spilled_bytes <= 64
        assert compiled.binary[18:20] == b"\xbe\0"  # EM_CUDA


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("gfx942", torch.float8_e4m3fnuz, "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", torch.uint8, "v_mfma_f32_16x16x16_bf16"),
        ("gfx950", torch.float8_e4m3fn, "16x16x128_f8f6f4"),
        ("gfx950", torch.uint8, "v_cvt_scalef32_pk_bf16_fp4"),
        ("sm_80", torch.bfloat16, "ldmatrix"),
        ("sm_90", torch.float8_e4m3fn, "k32.f32.e4m3.e4m3"),
    ],
)
@pytest.mark.parametrize("tokens", [16, 4096])
def test_grouped_experts_use_the_matrix_units_and_no_scratch(target, dtype, instruction, tokens, monkeypatch):
    def compile_only(kernel, grid):
        return lambda *arguments: compiled.append(fly.compile(kernel, *arguments, target=target))

    compiled = []
    scales = []
    per_byte = 2 if dtype is torch.uint8 else 1
    for rows, depth in ((1536, 3072), (3072, 768)) if dtype is not torch.bfloat16 else ():
        shape = (64, rows, depth // 32) if per_byte == 2 else (64, rows // 128, depth // 128)
        scales.append(torch.empty(shape, dtype=dtype if per_byte == 2 else torch.float32))
    w1 = torch.empty(64, 1536, 3072 // per_byte, dtype=dtype)
    w2 = torch.empty(64, 3072, 768 // per_byte, dtype=dtype)
    experts = PreparedExperts(w1, w2, *scales, layout="gate_up_separated_preshuffled")
    monkeypatch.setenv("FLYDSL_TARGET", target)
    monkeypatch.setattr(fly.Kernel, "__getitem__", compile_only)
    routes = torch.empty(tokens, 8), torch.empty(tokens, 8, dtype=torch.int32)
    fused_moe(torch.empty(tokens, 3072, dtype=torch.bfloat16), experts, *routes, activation="silu")
    stages = [each for each in compiled if each.name in ("gate_up", "down")]
    assert [(instruction in each.asm, each.spilled_bytes) for each in stages] == [(True, 0)] * 2
    assert not any(re.search("global_(store_byte|store_short|atomic_cmpswap)", each.asm) for each in stages)


@pytest.mark.parametrize(
    ("scale_type", "tokens", "instructions"),
    [(torch.uint8, 512, ["wgmma", "stmatrix"]), (torch.float16, 1, ["mma.sync", "ld.shared.v4"])],
)
def test_four_bit_experts_are_read_from_shared_memory_in_words(scale_type, tokens, instructions, monkeypatch):
    def compile_only(kernel, grid):
        return lambda *arguments: compiled.append(fly.compile(kernel, *arguments, target="sm_90"))

    compiled = []
    weights = [torch.zeros(8, rows, 512, dtype=torch.uint8) for rows in (2048, 1024)]
    experts = prepare_experts(*weights, *(each[..., :32].to(scale_type) for each in weights))
    monkeypatch.setenv("FLYDSL_TARGET", "sm_90")
    monkeypatch.setattr(fly.Kernel, "__getitem__", compile_only)
    routes = torch.empty(tokens, 1), torch.empty(tokens, 1, dtype=torch.int32)
    fused_moe(torch.empty(tokens, 1024, dtype=torch.bfloat16), experts, *routes, activation="silu")
    (asm,) = (each.asm for each in compiled if each.name == "down")
    assert all(each in asm for each in instructions) and not re.search(r"ld\.shared\.[ub]8", asm)


def test_mxfp8_by_mxfp4_takes_gfx950s_scaled_instruction():
    x = meta(torch.bfloat16, 1, 3584)
    inputs = x, None, meta(torch.int32, 1, 16), None, None, None, W1, meta(torch.float32, 16 * 384)
    work = GateUp(mxfp4(2, 384, 3584, INTERLEAVED), SiTU(), Quantizing(fly.f8e4m3fn, "fit"), Turns(3584, 0))
    asm = fly.compile(GATE_UP, *inputs, None, work, target="gfx950").asm
    assert "v_mfma_scale_f32_16x16x128_f8f6f4" in asm and "scratch_" not in asm


def events(compiled):
    return re.findall(r"fly\.(load|store|wait|release)(?!.*ptr<3>)", compiled.mlir)


def test_dependent_launch_waits_before_all_but_the_early_loads(monkeypatch):
    route, first, second = map(events, shipped("sm_90"))
    assert route[:3] == ["wait", "load", "load"] and route.count("wait") == 1
    assert first[:2] == ["wait", "load"] and first.count("release") == 1
    early = re.split("fly.wait", shipped("sm_90")[2].mlir)[0]
    assert second[: second.index("wait")] == ["load"] * early.count("early = 1") and second.index("wait") >= 8
    assert all("griddepcontrol" not in compiled.asm for compiled in shipped("sm_80"))
    monkeypatch.setenv("FLYDSL_DISABLE", "tma, dependent_launch")
    assert all("wait" not in events(compiled) for compiled in shipped("sm_90"))


def test_any_other_kernel_waits_before_it_does_anything(monkeypatch):
    @fly.kernel
    def copy(x, out):
        fly.release_dependents()
        out[0] = fly.load(x, 0, early=True)

    def events(target):
        asm = fly.compile(copy, torch.zeros(1), torch.zeros(1), target=target).asm
        return re.findall(r"griddepcontrol\.\w+|ld\.global", asm)

    assert events("sm_90") == ["griddepcontrol.wait", "griddepcontrol.launch_dependents", "ld.global"]
    monkeypatch.setenv("FLYDSL_DISABLE", "dependent_launch")
    assert events("sm_90") == events("sm_80") == ["ld.global"]


def test_a_dependent_kernel_cannot_finish_without_waiting():
    @fly.kernel(dependent_launch=True)
    def sometimes(x, n: int):
        if n > 0:
            x[0] = 1.0

    assert events(fly.compile(sometimes, meta(torch.float32, 4), 1)) == ["wait", "store", "wait"]


@fly.kernel(threads=256)
def rms_norm(x, gamma, out, D: fly.Constexpr[int]):
    row = fly.block_id(0)
    columns = fly.arange(D)
    v = x[row, columns].to(fly.f32)
    out[row, columns] = (v * fly.rsqrt(fly.sum(v * v) / D) * gamma[columns]).to(out.dtype)


def access_widths(compiled):
    return [int(size) for size in re.findall(r'"fly\.(?:load|store)".*bytes = (\d+).*ptr<1>', compiled.mlir)]


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_a_size_that_is_no_power_of_two_keeps_16_byte_accesses(target):
    x = meta(torch.bfloat16, 5, 3584)
    compiled = fly.compile(rms_norm, x, meta(x.dtype, 3584), torch.empty_like(x), 3584, target=target)
    assert access_widths(compiled) == [16] * 6 and compiled.mlir.count("gpu.barrier") == 1
    assert compiled.asm.count("ld.global.v4" if target == "sm_90" else "_load_dwordx4 v") == 4


def test_vectors_survive_gathers_masks_and_counters():
    @fly.kernel
    def gather(x, pages, out, n: int):
        page = pages[fly.block_id(0)]
        rows = page * 8 + fly.arange(8)[:, None]
        columns = fly.arange(128)
        for _ in range(4):
            fly.store(out, (fly.arange(8)[:, None], columns), x[rows, columns], mask=columns < n)
            columns += 128

    x = meta(torch.float16, 64, 512)
    compiled = fly.compile(gather, x, meta(torch.int32, 4), torch.empty_like(x), 496)
    assert access_widths(compiled) == [4, 16, 16] and "gpu.barrier" not in compiled.mlir


def test_a_transpose_is_wide_on_both_sides():
    @fly.kernel
    def transpose(x, out):
        rows = fly.arange(64)[:, None]
        columns = fly.arange(64)
        out[rows, columns] = x[rows, columns].T

    x = meta(torch.float16, 64, 64)
    assert access_widths(fly.compile(transpose, x, x)) == [16] * 8


def test_checks_that_are_provably_idle_are_dropped():
    @fly.kernel
    def guarded(x, ids):
        expert = ids.reshape(1)[0]
        if expert < 0 or expert >= 10:
            return
        x.reshape(10, 128)[expert, :] = 1.0

    mlir = fly.compile(guarded, meta(torch.float32, 10, 128), meta(torch.int32, 1)).mlir
    assert mlir.count("scf.if") == 1


@pytest.mark.parametrize(("limit", "columns"), [({}, 192), ({"blocks_per_sm": 3}, 96), ({"max_registers": 168}, 96)])
def test_a_chained_wgmma_is_as_wide_as_the_registers_allow(limit, columns):
    @fly.kernel(**limit)
    def product(a, b, out):
        out[:64, :192] = fly.dot(a[:64, :256], b[:192, :256].T)

    operands = (meta(dtype, 192, 256) for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float32))
    compiled = fly.compile(product, *operands, target="sm_90")
    assert set(re.findall(r"m64n(\d+)k32", compiled.asm)) == {str(columns)}


def test_the_upper_half_of_a_wgmma_descriptor_survives_ptxas():
    """In a loop this short, LLVM counted descriptors in 64 bits, and ptxas then dropped their swizzle and stride."""

    @fly.kernel
    def product(a, b, out):
        rows = fly.arange(64)[:, None]
        total = fly.zeros((64, 64))
        for start in fly.range(0, 256, 64, stages=4):
            total = fly.dot(a[rows, start + fly.arange(64)], b[rows, start + fly.arange(64)].T, total)
        out[:64, :64] = total

    compiled = fly.compile(
        product, *(meta(dtype, 64, 256) for dtype in (torch.half, torch.half, torch.float32)), target="sm_90"
    )
    assert "wgmma.mma_async" in compiled.asm and not re.search(r"add\.s64.*, -?\d{11,};", compiled.asm)
    assert (0x40000040).to_bytes(4, "little") in compiled.binary
