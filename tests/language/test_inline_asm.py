import math

import pytest
import torch
from harness import check, run

import flydsl as fly


def swapped(x):
    """Its bytes, in the opposite order."""
    return x << 24 | (x & 0xFF00) << 8 | x >> 8 & 0xFF00 | x >> 24 & 0xFF


def byte_swap(x):
    amd = "v_mov_b32 $0, 0x00010203\nv_perm_b32 $0, $1, $1, $0"
    return fly.inline_asm(swapped, x, nvidia="prmt.b32 $0, $1, 0, 0x0123;", amd=amd)


def test_it_gives_what_it_means(any_device):
    x = torch.randint(-(2**31), 2**31, (3, 100), dtype=torch.int32)
    check(byte_swap, x, expected=torch.from_numpy(x.numpy().byteswap()), device=any_device)


def several(half, single, double, long):
    def meaning(half, single, double, long):
        return half + half, (single * 2).to(fly.f64) + double, long << 3

    nvidia = "{ .reg .f32 t; add.f16 $0, $3, $3; add.f32 t, $4, $4; cvt.f64.f32 $1, t; add.f64 $1, $1, $5; }"
    nvidia += "shl.b64 $2, $6, 3;"
    amd = "v_add_f32 $0, $4, $4\nv_cvt_f64_f32 $1, $0\nv_add_f64 $1, $1, $5\n"
    amd += "v_add_f16 $0, $3, $3\nv_lshlrev_b64 $2, 3, $6"
    results = fly.inline_asm(meaning, half[:, None], single, double[0], long, nvidia=nvidia, amd=amd)
    return fly.stack([result.to(fly.f64) for result in results])


def test_several_operands_and_results_of_each_width_broadcast(device):
    half, single, double, long = torch.randn(5).half(), torch.randn(70), torch.randn(1).double(), torch.arange(70) << 40
    results = 2 * half[:, None].double(), 2 * single.double() + double, 8.0 * long.double()
    expected = torch.stack(torch.broadcast_tensors(*results))
    check(several, half, single, double, long, expected=expected, device=device)


def test_it_serves_on_indices_and_inside_a_scan(device):
    def larger(a, b):
        return fly.inline_asm(fly.maximum, a, b, nvidia="max.s32 $0, $1, $2;", amd="v_max_i32 $0, $1, $2")

    x = torch.randint(-999, 999, (200,), dtype=torch.int32)
    expected = x.cummax(0).values + torch.arange(200, dtype=torch.int32).clamp(min=9)

    def both(x):
        return fly.associative_scan(x, 0, larger) + larger(fly.arange(200), 9)

    check(both, x, expected=expected, device=device)


@fly.kernel
def apply(x, out, function: fly.Constexpr):
    i = fly.arange(128)
    out[i] = function(x[i])


def assembly(function, target):
    return fly.compile(apply, torch.empty(128), torch.empty(128), function, target=target).asm


def test_a_targets_text_comes_before_its_vendors_and_the_rest_run_the_meaning():
    def tanh(x):
        return fly.inline_asm(fly.tanh, x, sm_90="tanh.approx.f32 $0, $1; // newer", nvidia="tanh.approx.f32 $0, $1;")

    assert "// newer" in assembly(tanh, "sm_90")
    older = assembly(tanh, "sm_80")
    assert "tanh.approx" in older and "// newer" not in older and "ex2" not in older
    assert "v_exp_f32" in assembly(tanh, "gfx942")


def test_the_results_share_one_copy_of_the_text():
    def both(x):
        text = "sin.approx.f32 $0, $2; cos.approx.f32 $1, $2;"
        sine, cosine = fly.inline_asm(lambda x: (fly.sin(x), fly.cos(x)), x, nvidia=text)
        return sine * cosine

    assert assembly(both, "sm_90").count("sin.approx") == 1
    x = torch.rand(128)
    check(both, x, expected=(2 * x.double()).sin().float() / 2, tolerance=1e-6)


@pytest.mark.parametrize(("target", "vendor"), [("sm_90", "nvidia"), ("gfx950", "amd")])
def test_the_assembler_names_an_instruction_that_it_does_not_know(target, vendor):
    def wrong(x):
        return fly.inline_asm(abs, x, **{vendor: "frobnicate $0, $1;"})

    with pytest.raises(fly.ToolchainError, match="frobnicate"):
        assert fly.compile(apply, torch.empty(128), torch.empty(128), wrong, target=target).binary


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fly.inline_asm("abs.f32 $0, $1;", x, nvidia=""), "must be a function"),
        (lambda x: fly.inline_asm(abs, x), "needs a text"),
        (lambda x: fly.inline_asm(lambda: math.pi, nvidia=""), "at least one operand"),
        (lambda x: fly.inline_asm(abs, x, cuda=""), "one of nvidia, amd, sm_70.*not for 'cuda'"),
        (lambda x: fly.inline_asm(abs, x, nvidia=3), "must be ASCII text"),
        (lambda x: fly.inline_asm(abs, x, nvidia="abs.f32 $0, $2;"), r"has \$2, but .* are \$0 to \$1"),
        (lambda x: fly.inline_asm(abs, x, nvidia="bra $L;"), r"a dollar sign is \$\$"),
        (lambda x: fly.inline_asm(fly.isnan, x, nvidia=""), "16, 32 or 64 bits, not bool"),
        (lambda x: fly.inline_asm(lambda a: a + x, x, nvidia=""), "works on single elements"),
        (lambda x: fly.inline_asm(fly.maximum, x, nvidia=""), "called with 1"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(fly.CompileError, match=message):
        run(function, torch.ones(8), like=torch.ones(8))
