"""The ways in which a loop's tiles reach AMD's matrix instructions, and the numbering of blocks for its dies."""

import re

import pytest
import torch
from harness import emulate_without, poisoned, relative_error

import flydsl as fly

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["gfx942", "gfx950"])
def target(request, monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", request.param)
    return request.param


@fly.kernel(threads=256)
def product(a, b, picks, out, tile: fly.Constexpr, stages: fly.Constexpr):
    m, n, k = tile
    rows = fly.arange(m)[:, None]
    picked = rows if picks is None else picks[rows]
    total = fly.zeros((m, n))
    for start in fly.range(0, a.shape[1], k, stages=stages):
        depth = start + fly.arange(k)
        total = fly.dot(a[picked, depth], b[depth[:, None], fly.arange(n)], total)
    out[rows, fly.arange(n)] = total


def checked_product(a, b, tile, stages, picks=None):
    out = poisoned((len(a), b.shape[1]), torch.float32)
    product[1](a, b, picks, out, tile, stages)
    expected = (a if picks is None else a[picks]).double() @ b.double()
    assert relative_error(out, expected) < 2e-6
    return fly.compile(product, a, b, picks, out, tile, stages)


def random(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize(("depth", "stages"), [(328, 3), (40, 4), (200, 2)])
def test_ragged_gathered_rows_are_staged_and_transposed(target, depth, stages):
    picks = torch.randperm(60, dtype=torch.int32)
    compiled = checked_product(random(60, depth), random(depth, 56), (64, 64, 64), stages, picks)
    assert "ds_read_u16" not in compiled.asm and "mfma_f32_32x32" in compiled.asm
    assert ("ds_read_b64_tr_b16" in compiled.asm) == (target == "gfx950")
    assert ("through registers" not in compiled.report) == (target == "gfx950")


@pytest.mark.parametrize("feature", ["direct_loads", "transposing_reads"])
def test_gfx950_does_without_a_feature(feature, monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "gfx950")
    monkeypatch.setenv("FLYDSL_DISABLE", feature)
    assembly = checked_product(random(64, 200), random(200, 64), (64, 64, 64), 3).asm
    assert ("_tr_b16" in assembly, " lds" in assembly) == (feature == "direct_loads", feature != "direct_loads")


def test_a_wait_for_loads_to_lds_leaves_the_later_stages_under_way():
    tensors = {"a": random(64, 512), "b": random(512, 64), "out": torch.empty(64, 64)}
    compiled = fly.compile(product, tensors["a"], tensors["b"], None, tensors["out"], (64, 64, 64), 4, target="gfx950")
    assert "vmcnt(8)" in compiled.asm  # two stages, of four loads each
    with pytest.raises(fly.KernelError, match="reads shared memory whose copy has not been waited for"):
        emulate_without("amd.wait_for_loads", compiled, tensors)


def test_rows_that_only_the_prologue_finds_aligned(target):
    @fly.kernel(threads=64)
    def totals(x, y, out):
        total = fly.zeros(512)
        for step in fly.range(x.shape[0] // 512, stages=4):
            total += x[step * 512 + fly.arange(512)] * y[step * 2 + fly.arange(512)]
        out[0:512] = total

    x, y = torch.randint(-9, 9, (2, 6 * 512)).float()
    out = poisoned((512,), torch.float32)
    totals[1](x, y, out)
    assert torch.equal(out, sum(x[step * 512 :][:512] * y[step * 2 :][:512] for step in range(6)))


def test_one_stage_serves_where_two_do_not_fit(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "gfx942")
    compiled = checked_product(random(128, 136), random(136, 128), (128, 128, 64), 2)
    assert "has 1 stage, and loads 1 ahead into registers" in compiled.report


def test_a_loop_that_cannot_be_pipelined_says_so():
    a = random(128, 512)
    compiled = fly.compile(
        product, a, a.T.contiguous(), None, torch.empty(128, 128), (128, 128, 128), 2, target="gfx942"
    )
    assert re.search(r"slow: this loop is not pipelined, as .* stages of 65,536 bytes", compiled.report)
    assert not re.search("load_ushort|ds_read_u16", compiled.asm)


@pytest.mark.parametrize("depth", [8, 64, 328])
def test_weights_that_no_two_waves_share_stay_out_of_shared_memory(target, depth):
    compiled = checked_product(random(13, depth), random(120, depth).T, (16, 128, 64), 3)
    assert "of b 1 ahead, into the registers of its dot" in compiled.report
    assert compiled.shared_bytes < 128 * 64 * 2


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("other", [FP8, BF16])
def test_every_e4m3fn_code_is_multiplied_exactly(target, other, stages):
    codes = torch.arange(256, dtype=torch.uint8).view(FP8)
    a = torch.zeros(256, 128).to(FP8)
    a[:, 5] = codes
    b = torch.zeros(128, 16)
    b[5] = torch.arange(16) - 7.5
    out = poisoned((256, 16), torch.float32)
    arguments = a, b.to(other), None, out, (256, 16, 128), stages
    product[1](*arguments)
    torch.testing.assert_close(out, codes.float()[:, None] * b[5], rtol=0, atol=0, equal_nan=True)
    assert re.search(
        "v_mfma.*f8|v_mfma.*fp8" if other is FP8 else "v_cvt_pk_f32_fp8", fly.compile(product, *arguments).asm
    )


@pytest.mark.parametrize("queries", [64, 128])
def test_a_product_of_a_product_stays_in_its_wave(target, queries):
    @fly.kernel(threads=256)
    def chained(q, k, v, out, QUERIES: fly.Constexpr):
        scores = fly.dot(q[0:QUERIES, 0:32], k[0:64, 0:32].T)
        out[0:QUERIES, 0:32] = fly.dot(scores.to(fly.bf16), v[0:64, 0:32])

    q, k, v = (torch.randint(-2, 3, (rows, 32)).to(BF16) for rows in (queries, 64, 64))
    out = poisoned((queries, 32), torch.float32)
    chained[1](q, k, v, out, queries)
    assert torch.equal(out.double(), q.double() @ k.double().T @ v.double())
    assert not re.search(r"converts bf16", str(fly.compile(chained, q, k, v, out, queries).schedule))


def test_native_fp8_is_converted_in_hardware_and_arguments_are_preloaded(target):
    @fly.kernel
    def doubled(x, out):
        out[0:2048] = (x[0:2048].to(fly.f32) * 2).to(out.dtype)

    x = random(2048, dtype=fly.properties(target).native_fp8)
    out = poisoned(x.shape, x.dtype)
    doubled[1](x, out)
    assert torch.equal(out.float(), 2 * x.float())
    assembly = fly.compile(doubled, x, out).asm
    assert assembly.count("v_cvt_pk_f32_fp8") == assembly.count("v_cvt_pk_fp8_f32") == 8
    assert re.search(r"kernarg_preload_length [1-9]", assembly)


@fly.kernel(threads=64, neighbours=3)
def numbered(out):
    fly.atomic_add(out, (fly.block_id(1), fly.block_id(0)), 1)


@pytest.mark.parametrize("blocks", [5, 24, 43])
def test_neighbours_leave_each_block_one_number(device, blocks):
    out = torch.zeros(2, blocks, dtype=torch.int32, device=device)
    numbered[blocks, 2](out)
    assert torch.equal(out, torch.ones_like(out))


def test_neighbours_run_on_one_die(target):
    """The emulator names a block that fails by its place in the hardware's order."""

    @fly.kernel(threads=64, neighbours=3)
    def fails_in(out, block):
        fly.store(out, fly.where(fly.block_id(0) == block, 1, 0), 0, check=False)

    for block in (6, 7, 8):
        with pytest.raises(fly.KernelError) as caught:
            fails_in[48](torch.empty(1), block)
        assert int(re.search(r"block \(?(\d+)", str(caught.value))[1]) % 8 == 2


@pytest.mark.parametrize("neighbours", [0, 2.0, True, 1 << 20])
def test_neighbours_must_be_a_count(neighbours):
    with pytest.raises(ValueError, match="neighbours must be an int from 1"):
        numbered.options(neighbours=neighbours)
