"""What the emulator cannot see of AMD's code. `conftest.py` holds all of it to the rules of `amd_assembly`."""

import re

import pytest
import torch
from random_kernels import amd_assembly

import flydsl as fly

TARGETS = ["gfx942", "gfx950"]


def broken_by(listing, threads=128):
    """The instructions of a listing that break a rule. Semicolons separate them."""
    assembly = "\n".join([*listing.split(";"), ".Lfunc_end0:", f".max_flat_workgroup_size: {threads}"])
    return [fault.split()[2] for fault in amd_assembly.faults(assembly)]


NARROW = "s_and_saveexec_b64 s[2:3], vcc"
WIDEN = "s_or_b64 exec, exec, s[2:3]"
MFMA = "v_mfma_f32_16x16x4_f32 v[0:3], v4, v5, 0"
STORE = "ds_write_b32 v0, v1"
ATOMIC = "global_atomic_add v0, v1, s[0:1]"
WAIT = "s_waitcnt vmcnt(0)"


@pytest.mark.parametrize(
    ("listing", "is_narrowed"),
    [
        (NARROW, True),
        (f"{NARROW}; {WIDEN}", False),
        (f"{NARROW}; s_and_saveexec_b64 s[4:5], vcc; s_or_b64 exec, exec, s[4:5]", True),
        (f"{NARROW}; s_and_b64 exec, exec, vcc; {WIDEN}", False),
        (f"{NARROW}; v_cmp_eq_u32_e64 s[2:3], 0, v0; {WIDEN}", True),
        (f"{NARROW}; s_xor_b64 s[2:3], exec, s[2:3]; s_andn2_saveexec_b64 s[2:3], s[2:3]", True),
        (f"{NARROW}; s_xor_b64 s[2:3], exec, s[2:3]; s_andn2_saveexec_b64 s[2:3], s[2:3]; {WIDEN}", False),
        (f"{NARROW}; v_writelane_b32 v9, s2, 7; s_mov_b32 s2, 0; v_readlane_b32 s2, v9, 7; {WIDEN}", False),
        (f"{NARROW}; s_cbranch_execnz .LBB0_1; {WIDEN}; s_endpgm; .LBB0_1:", True),
        (f"s_cbranch_scc1 .LBB0_1; {NARROW}; s_endpgm; .LBB0_1:", False),
        (".LBB0_1:; s_or_b64 s[2:3], vcc, s[2:3]; s_andn2_b64 exec, exec, s[2:3]; s_cbranch_execnz .LBB0_1", True),
    ],
)
def test_the_checker_follows_the_mask_of_lanes(listing, is_narrowed):
    assert broken_by(f"{listing}; {MFMA}") == [MFMA.split()[0]] * is_narrowed


@pytest.mark.parametrize(
    ("listing", "broken"),
    [
        (f"{STORE}; s_waitcnt lgkmcnt(0); s_barrier", []),
        (f"{STORE}; {WAIT}; s_barrier", ["s_barrier"]),
        (f"{STORE}; s_load_dword s4, s[0:1], 0x0; s_waitcnt lgkmcnt(1); s_barrier", ["s_barrier"]),
        (f"{STORE}; ds_bpermute_b32 v2, v0, v1; s_waitcnt lgkmcnt(1); s_barrier", []),
        (f".LBB0_1:; s_barrier; {STORE}; s_cbranch_scc1 .LBB0_1", ["s_barrier"]),
        (f"{STORE}; s_cbranch_scc1 .LBB0_1; s_waitcnt lgkmcnt(0); .LBB0_1:; s_barrier", ["s_barrier"]),
        (f"buffer_wbl2 sc1; {WAIT}; s_barrier; {ATOMIC}; {WAIT}; buffer_inv sc1", []),
        (f"s_barrier; buffer_wbl2 sc1; {WAIT}; {ATOMIC}", ["global_atomic_add"]),
        (f"buffer_wbl2 sc1; s_barrier; {WAIT}; {ATOMIC}", ["global_atomic_add"]),
        (f"{ATOMIC}; buffer_inv sc1", ["buffer_inv"]),
    ],
)
def test_the_checker_follows_what_is_outstanding(listing, broken):
    assert broken_by(listing) == broken


@fly.kernel
def product(a, b, out):
    rows = fly.arange(32)
    depth = fly.arange(128)
    out[rows[:, None], rows] = fly.dot(a[rows[:, None], depth], b[rows[:, None], depth].T)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("gfx950", torch.float8_e4m3fn, "v_mfma_scale_f32_16x16x128"),
        ("gfx950", torch.float4_e2m1fn_x2, "v_mfma_scale_f32_16x16x128"),
        ("gfx950", torch.bfloat16, "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", torch.float16, "v_mfma_f32_16x16x32_f16"),
        ("gfx942", torch.float8_e4m3fnuz, "v_mfma_f32_16x16x32_fp8"),
        ("gfx942", torch.bfloat16, "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", torch.float16, "v_mfma_f32_16x16x16_f16"),
        ("gfx942", torch.float32, "v_mfma_f32_16x16x4_f32"),
    ],
)
def test_a_product_stays_out_of_the_mask_of_its_store(target, dtype, instruction):
    operand = torch.empty(32, 128, dtype=dtype)
    assembly = fly.compile(product, operand, operand, torch.empty(3, 32), target=target).asm
    assert instruction in assembly and "saveexec" in assembly
    assert not amd_assembly.faults(assembly)


@pytest.mark.parametrize(("target", "instruction"), [("gfx942", "ds_bpermute"), ("gfx950", "v_permlane32_swap")])
def test_exchanges_between_lanes_stay_out_of_the_mask_of_a_store(target, instruction):
    @fly.kernel(threads=64)
    def totals(x, out):
        out[0] = fly.sum(x[0:64])
        out[1:9] = fly.sum(x[64:128].reshape(8, 8), axis=1)

    assembly = fly.compile(totals, torch.empty(128), torch.empty(9), target=target).asm
    assert instruction in assembly and "_dpp" in assembly
    assert not amd_assembly.faults(assembly)


@fly.kernel
def squares_while_large(x, counter, out):
    side = fly.arange(32)
    tile = x[side[:, None], side]
    if fly.max(tile) > 0:
        tile = fly.dot(tile, tile)
    for _ in range(fly.atomic_add(counter, 0, 1)):
        tile = fly.dot(tile, tile)
    while fly.max(tile) < 1000:
        tile = fly.dot(tile, tile)
    out[side[:, None], side] = tile


def test_a_branch_on_what_threads_have_computed_masks_no_lanes(device):
    counter = torch.ones(1, dtype=torch.int32, device=device)
    out = torch.empty(32, 32, device=device)
    x = 2 * torch.eye(32, device=device)
    squares_while_large[1](x, counter, out)
    assert torch.equal(out, 2**15 * x)
    if not out.is_cuda:
        assert not amd_assembly.faults(fly.compile(squares_while_large, x, counter, out, target="gfx942").asm)


@pytest.mark.parametrize("target", TARGETS)
def test_a_barrier_at_the_head_of_a_loop_waits_for_the_last_iteration(target):
    @fly.kernel
    def best(x, out):
        out[0:8] = fly.topk(x[0:512], 8)[1]  # whose loop for ties starts with one

    assembly = fly.compile(best, torch.empty(512), torch.empty(8, dtype=torch.int32), target=target).asm
    assert "s_barrier" in assembly and not amd_assembly.faults(assembly)


@fly.kernel
def hand_over(data, flag, turns, order: fly.Constexpr, scope: fly.Constexpr):
    for turn in range(turns):
        found = fly.atomic_add(flag, 0, 1, order=order, scope=scope)
        data[turn + 1, 0:128] = data[turn, 0:128] + found


@pytest.mark.parametrize(("scope", "bits"), [("device", "sc1"), ("system", "sc0 sc1")])
@pytest.mark.parametrize(
    ("order", "on_amd", "on_nvidia"),
    [
        ("release", "buffer_wbl2 s_barrier global_atomic", "bar.sync fence atom."),
        ("acquire", "global_atomic buffer_inv s_barrier", "atom. fence bar.sync"),
        ("acq_rel", "buffer_wbl2 s_barrier global_atomic buffer_inv s_barrier", "bar.sync fence atom. fence bar.sync"),
    ],
)
def test_an_ordering_covers_every_wave_of_the_block(order, on_amd, on_nvidia, scope, bits):
    arguments = torch.empty(8, 128), torch.empty(1), 7, order, scope
    assembly = fly.compile(hand_over, *arguments, target="gfx942").asm
    # LLVM may start the listing anywhere in the loop.
    assert on_amd in " ".join(re.findall("buffer_wbl2|buffer_inv|s_barrier|global_atomic", assembly) * 2)
    assert set(re.findall(r"buffer_(?:wbl2|inv) (.*)", assembly)) == {bits}
    assert not amd_assembly.faults(assembly)
    ptx = fly.compile(hand_over, *arguments, target="sm_90").asm
    assert on_nvidia in " ".join(re.findall(r"bar\.sync|fence|atom\.", ptx))


@fly.kernel
def copy(x, out, hints: fly.Constexpr):
    whole = fly.load(x, fly.arange(1024), check=False, **hints)
    masked = fly.load(x, fly.arange(1024) + 1024, **hints)
    scalar = fly.load(x, 3, check=False, **hints)
    out[0:1024] = whole + masked + scalar
    for start in fly.range(2048, x.shape[0], 1024, stages=2):
        out[start + fly.arange(1024)] = fly.load(x, start + fly.arange(1024), **hints)


def modifiers_of_loads(assembly):
    loads = re.findall(r"(?:global|buffer)_load.*", assembly)
    return {" ".join(re.findall(r"\b(?:sc[01]|nt)\b", load)) for load in loads}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
def test_loads_that_bypass_the_first_level_cache(dtype, device):
    x = (torch.arange(3088, device=device) % 50).to(dtype)
    out = torch.zeros_like(x)
    copy[1](x, out, {"cache": "l2"})
    assert torch.equal(out[:1024], x[:1024] + x[1024:2048] + 3) and torch.equal(out[2048:], x[2048:])
    if not out.is_cuda:
        compiled = fly.compile(copy, x, out, {"cache": "l2"}, target="gfx950")
        assert modifiers_of_loads(compiled.asm) == {"sc1"}
        assert not re.search(r"= (tail call .*masked.load|load (?!atomic).*addrspace\(1\))", compiled.llvm)


@pytest.mark.parametrize(("cache", "modifier"), [("default", ""), ("stream", "nt"), ("l2", "sc1")])
def test_an_early_load_keeps_its_cache_hint(cache, modifier):
    x = torch.empty(4096)
    assembly = fly.compile(copy, x, x.clone(), {"cache": cache, "early": True}, target="gfx942").asm
    assert modifiers_of_loads(assembly) == {modifier}
