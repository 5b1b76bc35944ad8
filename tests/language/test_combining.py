"""`fly.reduce` and `fly.associative_scan`."""

import itertools
import re

import numpy as np
import pytest
import torch
from harness import check, indices, poisoned, run

import flydsl as fly


def compose(a, b, c, d):
    """x -> a x + b, and then x -> c x + d. On integers that wrap it is exactly associative, and does not commute."""
    return a * c, b * c + d


def in_series(combine, tiles, axis, reverse=False):
    """The scan, one position after another."""
    step = -1 if reverse else 1
    columns = zip(*(np.moveaxis(tile.numpy(), axis, 0)[::step, None] for tile in tiles))
    prefixes = list(itertools.accumulate(columns, lambda left, right: combine(*left, *right)))[::step]
    return [torch.from_numpy(np.moveaxis(np.concatenate(each), 0, axis)) for each in zip(*prefixes)]


@fly.kernel
def three_ways(a, b, forward, backward, totals, SHAPE: fly.Constexpr, AXIS: fly.Constexpr, LAYOUT: fly.Constexpr):
    everywhere = indices(SHAPE)
    tiles = [fly.load(x, everywhere, other=5) for x in (a, b)]
    if LAYOUT:
        tiles = [fly.with_layout(tile, LAYOUT) for tile in tiles]
    forward[everywhere] = fly.associative_scan(tiles, AXIS, compose)[1]
    backward[everywhere] = fly.associative_scan(tiles, AXIS, compose, reverse=True)[1]
    totals[everywhere] = fly.reduce(tiles, AXIS, compose, keepdims=True)[1]  # so from every thread


CASES = [
    ((1,), 0, 64, None),
    ((7,), 0, 64, None),
    ((2048,), 0, 128, None),
    ((1000,), 0, 192, None),
    ((1031,), 0, 1024, None),
    ((2500,), 0, 256, None),
    ((5, 100), 1, 128, None),
    ((37, 12), 0, 256, None),
    ((3, 9, 5), 1, 128, None),
    ((300,), 0, 128, "r3 t32@1 t4@32"),
    ((250,), 0, 256, "t2@128 r2 t4@1 t2@64 t4@8 r3"),
    ((70,), 0, 256, "t4@64 t64@1 r2"),
    ((6, 45), 1, 256, "r2 t4@2, t2@1 r3 t4@64 t2@16"),
    ((9, 64), 0, 256, "r3 t4@64, t64@1"),
]


@pytest.mark.parametrize(("shape", "axis", "threads", "layout"), CASES)
def test_elements_are_combined_in_order(device, shape, axis, threads, layout):
    a = torch.randint(-99, 99, shape, dtype=torch.int32) | 1
    b = torch.randint(-99, 99, shape, dtype=torch.int32)
    outputs = [poisoned(shape, torch.int32, device) for _ in range(3)]
    three_ways.options(threads=threads)[1](a.to(device), b.to(device), *outputs, shape, axis, layout)
    forward, backward, totals = (out.cpu() for out in outputs)
    expected = in_series(compose, (a, b), axis)[1]
    assert torch.equal(forward, expected)
    assert torch.equal(backward, in_series(compose, (a, b), axis, reverse=True)[1])
    assert torch.equal(totals, expected.narrow(axis, -1, 1).expand(shape))


@fly.kernel
def recurrence(a, b, out, N: fly.Constexpr[int]):
    row = fly.block_id(0)
    i = fly.arange(N)
    out[row, i] = fly.associative_scan((a[row, i], b[row, i]), 0, compose)[1]


def test_a_linear_recurrence_agrees_with_f64(any_device):
    a = torch.rand(3, 2048)
    b = torch.randn(3, 2048)
    out = poisoned((3, 2048), torch.float32, any_device)
    recurrence[3](a.to(any_device), b.to(any_device), out, 2048)
    expected = in_series(compose, (a.double(), b.double()), 1)[1]
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=2e-6)


def test_pythons_min_and_max_combine(device):
    x = torch.randn(50)
    expected = x.cummax(0).values - x.min()
    check(lambda v: fly.associative_scan(v, 0, max) - fly.reduce(v, 0, min), x, expected=expected, device=device)


def test_a_scan_of_a_tuple_has_wide_accesses_and_one_barrier():
    asm = fly.compile(recurrence, *torch.empty(3, 8, 2048), 2048, target="sm_90").asm
    assert len(re.findall(r"ld\.global", asm)) == len(re.findall(r"ld\.global\.v(4\.b32|2\.b64)", asm)) == 8
    assert len(re.findall(r"bar\.sync", asm)) == 1
    assert asm.count("shfl.sync") <= 64


def restarting(count, flag, peak, later_count, later_flag, later_peak):
    """A count and a maximum that start again at each flag."""
    return (
        fly.where(later_flag, later_count, count + later_count),
        flag | later_flag,
        fly.where(later_flag, later_peak, fly.maximum(peak, later_peak)),
    )


@pytest.mark.parametrize("which", [0, 1, 2])
def test_a_tuple_may_mix_types(device, which):
    counts = torch.randint(-(2**40), 2**40, (700,))
    flags = torch.rand(700) < 0.01
    peaks = torch.randn(700).bfloat16()
    expected = [counts.clone(), flags.cummax(0).values, peaks.clone()]
    for i in range(1, 700):
        if not flags[i]:
            expected[0][i] += expected[0][i - 1]
            expected[2][i] = max(expected[2][i - 1], peaks[i])

    def scan(*tiles):
        return fly.associative_scan(tiles, 0, restarting)[which]

    check(scan, counts, flags, peaks, expected=expected[which], device=device)


@fly.func
def first_largest(value, position, later_value, later_position):
    if later_value > value:
        return later_value, later_position
    return value, position


def test_combine_may_branch_and_its_tiles_broadcast(device):
    x = torch.randint(-9, 9, (6, 333), dtype=torch.int8)
    expected = x.argmax(1).int()
    check(lambda x: fly.reduce((x, fly.arange(333)), -1, first_largest)[1], x, expected=expected, device=device)


def test_combine_may_use_the_kernels_scalars(device):
    x = torch.randint(0, 50, (5, 40), dtype=torch.int32)

    def total(x, modulus):
        m = modulus[0]
        return fly.reduce(x, None, lambda a, b: (a + b) % (m + fly.num_blocks(0).to(fly.i32)))

    check(total, x, torch.tensor([100], dtype=torch.int32), expected=(x.sum() % 101).int(), device=device)


def test_a_float_argument_keeps_its_bits_where_combine_gives_it_to_an_f64():
    @fly.kernel(threads=32)
    def at_least(x, floor):
        x[0] = fly.reduce(x[0:2], 0, lambda a, b: fly.maximum(fly.maximum(a, b), floor))

    at_least[1](x := torch.zeros(2, dtype=torch.float64), 0.1)
    assert x[0].item() == 0.1


def test_a_result_may_be_either_side_as_it_is(device):
    x = torch.randn(3, 200).half()
    check(lambda x: fly.reduce(x, 1, lambda left, right: right), x, expected=x[:, -1], device=device)
    first = x[:, :1].expand(3, 200)
    check(lambda x: fly.associative_scan(x, 1, lambda left, right: left), x, expected=first, device=device)


def test_a_scan_in_a_pipelined_loop_carries_its_total(device):
    @fly.kernel
    def running(x, out):
        carry = 0
        for start in fly.range(0, x.shape[0], 512, stages=3):
            i = start + fly.arange(512)
            v = x[i]
            out[i] = fly.associative_scan(v, 0, lambda a, b: a ^ b) ^ carry
            carry ^= fly.reduce(v, 0, lambda a, b: a ^ b)

    x = torch.randint(0, 2**31, (1900,), dtype=torch.int32)
    out = poisoned(1900, torch.int32, device)
    running[1](x.to(device), out)
    assert out.tolist() == np.bitwise_xor.accumulate(x.numpy()).tolist()


@fly.func
def looping(a, b):
    for _ in range(3):
        a += b
    return a


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: fly.reduce((x, x), 0, lambda a, b: a + b), "called with 4 elements"),
        (lambda x: fly.reduce((x, x), 0, lambda a, b, c, d: a), "one value for each tile, which is 2, not 1"),
        (lambda x: fly.reduce(x, 0, lambda a, b: None), "returns nothing"),
        (lambda x: fly.reduce(x, 0, "add"), "must be a function"),
        (lambda x: fly.reduce(x, 1, fly.maximum), "there is no axis 1"),
        (lambda x: fly.reduce((), 0, fly.maximum), "no tiles"),
        (lambda x: fly.reduce((x, x[:3]), 0, compose), "do not broadcast"),
        (lambda x: fly.reduce(x, 0, lambda a, b: a + b + x), r"cannot use a tile of shape \(8,\)"),
        (lambda x: fly.reduce(x, 0, lambda a, b: a + b + fly.sum(x)), "only do arithmetic on single elements"),
        (lambda x: fly.reduce(x, 0, looping), "loop at run time"),
        (lambda x: fly.reduce(x.to(fly.i32), 0, lambda a, b: a / b), r"holds i32.*\.to\(fly\.i32\)"),
        (lambda x: fly.associative_scan(x, 0, fly.maximum, x[0] > 0), "reverse must be True or False"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(fly.CompileError, match=message):
        run(function, torch.ones(8), like=torch.ones(()))
