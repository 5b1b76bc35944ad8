"""What the compiler makes of kernels that were written with no thought for it, and what it advises where it cannot."""

import re

import pytest
import torch
from harness import poisoned, relative_error

import flydsl as fly
from flydsl.lowering.binary.tools import Resources
from flydsl.lowering.nvidia import assembler

BF16 = torch.bfloat16


def report_of(kernel, *arguments):
    return fly.compile(kernel, *arguments, target="sm_90").report


@fly.kernel(threads=256)
def decay_and_read(state, gate, key, out):
    i = fly.arange(128)
    decay = fly.exp(-fly.softplus(gate[i]) * fly.sigmoid(gate[i]))
    unit = key[i] * fly.rsqrt(fly.sum(key[i] * key[i]))
    tile = state[i[:, None], i] * decay[:, None]
    state[i[:, None], i] = tile
    out[i] = fly.tanh(fly.sum(tile * unit[:, None], axis=0))


def test_a_vector_is_worked_out_once_and_then_broadcast(device):
    state, gate, key = (torch.randn(shape, device=device) for shape in ((128, 128), 128, 128))
    decayed = state.double() * (-torch.nn.functional.softplus(gate.double()) * gate.double().sigmoid()).exp()[:, None]
    out = poisoned(128, torch.float32, device)
    decay_and_read[1](state, gate, key, out)
    assert relative_error(state, decayed) < 1e-6
    assert relative_error(out, (key.double() / key.double().norm() @ decayed).tanh()) < 1e-5
    compiled = fly.compile(decay_and_read, state, gate, key, out, target="sm_90")
    assert compiled.asm.count("ex2.approx") < 8  # a thread meets 16 rows and 4 columns
    assert "slow" not in compiled.report


@fly.kernel
def chain(x, y, out):
    i = fly.arange(64)
    total = fly.zeros((64, 64))
    for start in fly.range(0, x.shape[0], 64, stages=2):
        tile = x[start + i[:, None], i]
        scaled = (tile * y[start + i][:, None]).to(tile.dtype)
        gram = fly.dot(tile.T, scaled).to(tile.dtype)
        total = fly.dot(gram.T, gram, total)
    out[i[:, None], i] = total


def test_computed_and_transposed_operands_are_multiplied_by_wgmma(device):
    x = torch.randint(-1, 2, (192, 64), device=device).to(BF16)
    y = torch.randint(-2, 3, (192,), device=device).float()
    out = poisoned((64, 64), torch.float32, device)
    chain[1](x, y, out)
    tiles = x.double().view(3, 64, 64)
    grams = tiles.mT @ (tiles * y.view(3, 64, 1))
    assert torch.equal(out.double(), (grams.mT @ grams).sum(0))
    report = report_of(chain, x, y, out)
    assert report.count("multiplies by wgmma") == 2
    assert " 2 bytes" not in report and "slow" not in report


@pytest.mark.parametrize("by_dot", [False, True])
def test_a_staged_product_with_a_vector_keeps_its_wide_loads(device, by_dot):
    @fly.kernel
    def product(w, x, out):
        rows = fly.arange(16)
        total = fly.zeros(16)
        for start in fly.range(0, w.shape[1], 256, stages=3):
            depth = start + fly.arange(256)
            tile = w[rows[:, None], depth]
            total += fly.dot(tile, x[depth]) if by_dot else fly.sum(tile.to(fly.f32) * x[depth], axis=1)
        out[rows] = total

    w, x = (torch.randn(shape, device=device).to(BF16) for shape in ((16, 1000), 1000))
    out = poisoned(16, torch.float32, device)
    product[1](w, x, out)
    assert relative_error(out, w.double() @ x.double()) < 1e-5
    assert "loads 2 bytes" not in report_of(product, w, x, out)


def test_continue_leaves_what_it_does_not_change_out_of_the_loop():
    @fly.kernel
    def odd_rows(x, out):
        i = fly.arange(1024)
        for row in range(x.shape[0]):
            if row % 2 == 0:
                continue
            out[row, i] = x[row, i]

    report = report_of(odd_rows, torch.empty(4, 1024), torch.empty(4, 1024))
    assert "loads 16 bytes of x" in report and "stores 16 bytes of out" in report


def square(a, out, rows=64, threads=128, masked=lambda i, j: True):
    @fly.kernel(threads=threads)
    def kernel(a, out):
        i = fly.arange(rows)[:, None]
        j = fly.arange(64)
        total = fly.zeros((rows, 64))
        for start in fly.range(0, a.shape[1], 64, stages=2):
            total = fly.dot(a[i, start + j], fly.load(a, (j[:, None], start + j), mask=masked(j[:, None], j)), total)
        out[i, j] = total

    return report_of(kernel, a, out)


@pytest.mark.parametrize(
    ("dtype", "change", "advice"),
    [
        (BF16, {}, None),
        (BF16, {"threads": 64}, "not wgmma, which needs a multiple of 128 threads"),
        (BF16, {"rows": 48}, None),  # whose transpose has 64 rows
        (torch.float32, {}, 'precision="tf32"'),
        (BF16, {"masked": lambda i, j: (i < 50) & (j > 3)}, None),
        (BF16, {"masked": lambda i, j: i < j}, "its mask keeps the copy engine"),
    ],
)
def test_the_report_says_what_keeps_a_product_from_the_fastest_units(dtype, change, advice):
    found = re.findall("slow: (.*)", square(torch.empty(64, 256, dtype=dtype), torch.empty(64, 64), **change))
    assert any(advice in each for each in found) if advice else not found


def test_the_report_names_narrow_accesses_wide_integers_and_repeated_work():
    @fly.kernel
    def convert(x, out):
        i = fly.arange(8192)
        out[2 * i] = x[i].to(fly.bf16)

    @fly.kernel
    def repeat(x):
        i = fly.arange(128)
        x[i] = fly.with_layout(fly.with_layout(fly.with_layout(x[i], "r128") * 3 + 1, "r128") * 5 + 2, "r128")

    report = report_of(convert, torch.empty(8192, dtype=torch.int32), torch.empty(16384, dtype=BF16))
    assert "slow: these integers reach bf16 by way of f32" in report
    assert "slow: each thread takes 64 elements of out one by one" in report
    assert "slow: many threads repeat the work" in report_of(repeat, torch.empty(128))


def test_a_strided_vector_that_scales_both_ways_is_loaded_once(device):
    @fly.kernel
    def scaled(a, scales, out):
        i = fly.arange(64)
        scale = scales[i, 0]
        out[i[:, None], i] = fly.dot(a[i[:, None], i], a[i[:, None], i]) * scale[:, None] * scale

    a, scales = torch.randn(64, 64, dtype=BF16, device=device), torch.randn(64, 3, device=device)
    out = poisoned((64, 64), torch.float32, device)
    scaled[1](a, scales, out)
    assert relative_error(out, a.double() @ a.double() * scales[:, :1] * scales[:, 0]) < 1e-6
    assert "2 × loads 4 bytes of scales" in report_of(scaled, a, scales, out)


def test_decoded_keys_that_are_also_the_values_are_copied_once_for_wgmma(device):
    @fly.kernel
    def attend(codes, q, out):
        dims, heads = fly.arange(128), fly.arange(16)
        queries = q[heads[:, None], dims]
        sums = fly.zeros((128, 16))
        for start in range(0, codes.shape[0], 64):
            rows = codes[start + fly.arange(64)[:, None], dims].to(fly.f16)
            sums = fly.dot(rows.T, fly.dot(rows, queries.T).to(fly.f16), sums)
        out[dims[:, None], heads] = sums

    codes = torch.randint(-3, 4, (150, 128), dtype=torch.int8, device=device)
    q = torch.randint(-2, 3, (16, 128), device=device).half()
    out = poisoned((128, 16), torch.float32, device)
    attend[1](codes, q, out)
    assert torch.equal(out.double(), codes.double().T @ (codes.double() @ q.double().T))
    report = report_of(attend, codes, q, out)
    assert (
        "2 × multiplies by wgmma.m64n16, with A in shared memory" in report and report.count("copies f16[64, 128]") == 1
    )


@pytest.mark.parametrize(
    ("registers", "spills", "is_asked"), [(168, 0, False), (170, 0, True), (170, 8, False), (200, 0, False)]
)
def test_another_block_is_asked_for_if_it_nearly_fits(cache, monkeypatch, registers, spills, is_asked):
    @fly.kernel
    def gram(a, out):
        i = fly.arange(64)
        out[i[:, None], i] = fly.dot(a[i[:, None], i], a[i[:, None], i])

    def resources(assembly, target):
        return Resources(168, spills, ()) if "minnctapersm" in assembly else Resources(registers, 0, ())

    monkeypatch.setattr(assembler, "resources", resources)
    compiled = fly.compile(gram, torch.empty(64, 64, dtype=BF16), torch.empty(64, 64), target="sm_90")
    assert (".minnctapersm 3" in compiled.asm) == is_asked
