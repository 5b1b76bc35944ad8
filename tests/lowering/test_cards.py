"""What only sm_86, sm_89, sm_100 or sm_120 has. The rest of their code is that of sm_80 and sm_90."""

import runpy

import pytest
import torch
from harness import check, only_on, poisoned, relative_error

import flydsl as fly
from flydsl.cli.subjects import record
from flydsl.lowering.binary.tools import Resources
from flydsl.lowering.nvidia import assembler
from flydsl.runtime.launch.recording import Recorder

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2


@fly.kernel
def product(a, b, out, DEPTH: fly.Constexpr[int]):
    rows = fly.arange(32)[:, None]
    total = fly.zeros((32, 32))
    for start in fly.range(0, a.shape[1], DEPTH, stages=2):
        depth = start + fly.arange(DEPTH)
        total = fly.dot(a[rows, depth], b[rows, depth].T, total)
    out[rows, fly.arange(32)] = total


@only_on("sm_89", "sm_120", "gpu:sm_89")
@pytest.mark.parametrize(("left", "right", "depth"), [(E4M3, E4M3, 64), (E4M3, E5M2, 320), (E5M2, E4M3, 48)])
def test_fp8_is_multiplied_as_it_is(device, left, right, depth):
    a = torch.randn(32, 592).to(device, left)
    b = torch.randn(32, 592).to(device, right)
    out = poisoned((32, 32), torch.float32, device)
    product[1](a, b, out, depth)
    assert relative_error(out, a.double() @ b.double().T) < (1e-3 if out.is_cuda else 2e-6)
    assert "m16n8k32" in fly.compile(product, a, b, out, depth).asm


def test_fp8_sums_go_to_f32_after_128_products():
    @fly.kernel(threads=32)
    def long_sum(a, b, out):
        rows = fly.arange(16)[:, None]
        columns = fly.arange(8)
        out[rows, columns] = fly.dot(a[rows, fly.arange(512)], b[columns[:, None], fly.arange(512)].T)

    a = torch.empty(16, 512, dtype=E4M3)
    mlir = fly.compile(long_sum, a, a, torch.empty(16, 8), target="sm_89").mlir
    assert (mlir.count("nv.mma_m16n8k32_fp8"), mlir.count("arith.addf")) == (16, 3 * 4)


@only_on("sm_100", "sm_120")
def test_fp4_conversions_follow_the_rules_of_the_language(device):
    x = torch.tensor([0.0, 0.25, 0.26, -0.75, 1.25, 1.75, 2.5, -3.5, 5.0, 5.1, 1e9, -torch.inf, torch.nan, -0.1])
    rounded = torch.tensor([0.0, 0.0, 0.5, -1.0, 1.0, 2.0, 2.0, -4.0, 4.0, 6.0, 6.0, -6.0, 6.0, -0.0])
    check(lambda x: x.to(fly.f4e2m1).to(fly.f32), x.repeat(80), expected=rounded.repeat(80), device=device)


@pytest.mark.parametrize(("disabled", "uses"), [("", 2), ("native_fp4", 0)])
def test_blackwell_converts_fp4_in_hardware(disabled, uses, monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", disabled)
    kernel = fly.kernel(threads=32)(lambda x: fly.store(x, 0, x[0].to(fly.f4e2m1).to(fly.f32)))
    compiled = fly.compile(kernel, torch.empty(1), target="sm_120")
    assert compiled.asm.count("e2m1x2") == uses and (".target sm_120a" in compiled.asm) == bool(uses)


@pytest.mark.parametrize(("target", "reach"), [("sm_90", "cluster"), ("sm_100", "cta"), ("sm_120", "cta")])
def test_a_copy_on_blackwell_stays_within_its_block(target, reach):
    a = torch.empty(32, 512, dtype=torch.bfloat16)
    assert f"tensor.2d.shared::{reach}.global" in fly.compile(product, a, a, a.float(), 64, target=target).asm


def test_no_registers_are_held_back_for_blocks_that_cannot_fit():
    kernel = fly.kernel(threads=256, blocks_per_sm=8)(lambda x: fly.store(x, 0, 1.0))
    for target, blocks in (("sm_80", 8), ("sm_86", 6)):
        assert f".minnctapersm {blocks}" in fly.compile(kernel, torch.empty(1), target=target).asm


@pytest.mark.parametrize(
    ("target", "spills", "is_told"),
    [("sm_86", (8, 0), True), ("sm_120", (0, 0), False), ("sm_120", (8, 8), False), ("sm_90", (8, 0), False)],
)
def test_a_block_fewer_is_asked_for_if_that_ends_a_spill(cache, monkeypatch, target, spills, is_told):
    monkeypatch.setattr(assembler, "resources", lambda ptx, _: Resources(64, spills["minnctapersm" in ptx], ()))
    kernel = fly.kernel(threads=256)(lambda x: fly.store(x, 0, 1.0))
    assert (".minnctapersm 3" in fly.compile(kernel, torch.empty(1), target=target).asm) == is_told


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "subject", "tokens"),
    [
        ("sm_86", "fused_moe experts=256 topk=8 width=3072 inner=768 weights=fp8", 4096),
        ("sm_89", "fused_moe experts=256 topk=6 width=4096 inner=512 weights=mxfp4 dtype=float16", 4096),
        ("sm_100", "sparse_mla_decode heads=16 dtype=float16 window=128 extra=512", 16),
        ("sm_100", "fused_moe experts=896 topk=16 width=3584 inner=384 weights=fp8", 1),
        ("sm_100", "mla_decode heads=12", 1),
        ("sm_120", "fused_moe experts=128 topk=8 width=2048 inner=768 weights=bf16", 1),
        ("sm_120", "moe_route experts=896 topk=16 bias=bfloat16", 4096),
    ],
)
def test_the_operators_that_come_nearest_to_it_do_not_spill(target, subject, tokens):
    record(recorder := Recorder(), subject, target, [tokens])
    assert {noted.specialisation.compiled.spilled_bytes for noted in recorder.noted.values()} == {0}


def test_a_quote_in_the_kernels_path_does_not_reach_ptxas(tmp_path):
    script = tmp_path / 'a "b".py'
    script.write_text("def fill(x):\n    x[0:4] = 1.0\n")
    kernel = fly.kernel(runpy.run_path(str(script))["fill"])
    assert fly.compile(kernel, torch.zeros(4), target="sm_86").binary.startswith(b"\x7fELF")


def test_too_many_threads_are_compared_with_what_the_card_holds():
    kernel = fly.kernel(threads=1024, blocks_per_sm=3)(lambda x: fly.store(x, 0, 1.0))
    with pytest.raises(fly.CompileError, match="sm_86 holds 1536 threads"):
        fly.compile(kernel, torch.zeros(1), target="sm_86")
