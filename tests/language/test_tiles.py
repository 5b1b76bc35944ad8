"""Rearranging, reducing and scanning tiles of awkward sizes."""

import math

import numpy as np
import pytest
import torch
from harness import check, run

import flydsl as fly

SHAPES = [((1009,), 128), ((4099,), 256), ((3584,), 896), ((7, 33), 96), ((64, 48), 256), ((3, 5, 17), 64), ((1,), 32)]


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "threads"), SHAPES, ids=str)
def test_reductions_along_each_axis(device, shape, threads):
    x = torch.randint(-50, 50, shape).float()  # whole numbers, so that sums are exact and maxima tie
    for axis in [None, *range(len(shape))][: 1 if len(shape) == 1 else None]:
        names = ["sum", "max", "min", "argmax", "argmin"]
        expected = [getattr(x.numpy(), name)(axis) for name in names]
        expected += [(x > 0).numpy().sum(axis), (x > 48).numpy().any(axis), (x < 49).numpy().all(axis)]

        def reductions(x, axis=axis, names=names):
            results = [getattr(fly, name)(x, axis) for name in names]
            results += [fly.sum(x > 0, axis), fly.any(x > 48, axis), fly.all(x < 49, axis)]
            return fly.stack([result.to(fly.f32) for result in results])

        expected = torch.stack([torch.from_numpy(np.array(value, np.float32)) for value in expected])
        check(reductions, x, expected=expected, device=device, threads=threads)


@pytest.mark.parametrize(("shape", "threads"), SHAPES, ids=str)
def test_scans_along_each_axis(device, shape, threads):
    x = torch.randint(-50, 50, shape, dtype=torch.int32)
    for axis in range(len(shape)):
        expected = torch.stack([x.cumsum(axis).int(), x.cummax(axis).values, x.cumsum(axis).int()])

        def scans(x, axis=axis):
            return fly.stack([fly.cumsum(x, axis), fly.cummax(x, axis), fly.cumsum(x.to(fly.f32), axis).to(fly.i32)])

        check(scans, x, expected=expected, device=device, threads=threads)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.bool])
def test_reductions_of_each_type(device, dtype):
    x = (torch.randint(-120, 120, (6, 300)) << (40 if dtype is torch.int64 else 0)).to(dtype)
    total = x.double().sum(1)
    check(lambda x: fly.sum(x, 1).to(fly.i64), x, expected=total.long(), device=device)
    check(
        lambda x: fly.stack([fly.max(x, -1), fly.min(x, -1)]),
        x,
        expected=torch.stack([x.amax(1), x.amin(1)]),
        device=device,
    )


def test_products_keepdims_and_several_axes(device):
    x = torch.rand(3, 10, 6) + 0.5
    expected = x.double().prod(0).prod(1).float()[None, :, None]
    check(lambda x: fly.prod(x, (0, 2), keepdims=True), x, expected=expected, device=device, tolerance=1e-5)
    check(
        lambda x: fly.cumprod(x, 1) + fly.cummin(x, 2),
        x,
        expected=x.cumprod(1) + x.cummin(2).values,
        device=device,
        tolerance=1e-5,
    )


def test_nan_wins_a_maximum(device):
    x = torch.randn(2, 700)
    x[1, [333, 500]] = math.nan
    check(lambda x: fly.max(x, 1), x, expected=x.amax(1), device=device)
    check(lambda x: fly.argmin(x, 1), x, expected=torch.tensor([x[0].argmin(), 333]).int(), device=device)


REARRANGEMENTS = {
    "transpose": lambda x: x.T if isinstance(x, fly.Tile) else x.permute(2, 1, 0),
    "permute": lambda x: x.permute(1, 2, 0),
    "flatten": lambda x: x.reshape(-1),
    "regroup": lambda x: x.reshape(35, 4, 6).permute(2, 0, 1).reshape(10, 84),
    "row": lambda x: x[3],
    "column": lambda x: x[..., -1],
    "even": lambda x: x[:, :, ::2],
    "odd window": lambda x: x[1:4, None, 2:, 5:19:3],
    "element": lambda x: x[2, 3, 4],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", REARRANGEMENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int64])
def test_rearrangements(device, name, dtype):
    x = torch.randint(-128, 128, (5, 7, 24)).to(dtype)
    check(REARRANGEMENTS[name], x, expected=REARRANGEMENTS[name](x).contiguous(), device=device)


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearrangements_of_index_tiles(name):
    expected = REARRANGEMENTS[name](torch.arange(840, dtype=torch.int32).reshape(5, 7, 24)).contiguous()
    check(lambda: REARRANGEMENTS[name](fly.arange(840).reshape(5, 7, 24)), expected=expected)


def test_reversing_joining_and_unpacking(device):
    a, b = torch.randn(2, 37), torch.randn(2, 100)

    def shuffle(a, b):
        top, bottom = fly.concatenate([a[:, ::-1], b, a], axis=1)
        return fly.stack([bottom, top], axis=1)

    check(shuffle, a, b, expected=torch.cat([a.flip(1), b, a], 1).flip(0).T.contiguous(), device=device)


def test_bools_and_fp4_change_layout(device):
    flags, raw = torch.rand(40, 64) > 0.5, torch.randint(0, 256, (32, 24), dtype=torch.uint8)
    check(lambda x: x.T, flags, expected=flags.T.contiguous(), device=device)
    codes = torch.stack([raw & 15, raw >> 4], -1).flatten(1).T
    expected = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()
    check(lambda x: x.view(fly.f4e2m1).T.view(fly.u8), raw, expected=expected, device=device)


def test_run_time_indices_into_a_tile(device):
    x, picks = torch.randn(9, 50), torch.randint(0, 50, (9, 4), dtype=torch.int32)
    check(lambda x, i: fly.take_along_axis(x, i), x, picks, expected=x.gather(1, picks.long()), device=device)
    check(lambda x, i: x[:, i[0]], x, picks, expected=x[:, picks[0].long()], device=device)
    check(lambda x, i: x[i[0, 0] % 9], x, picks, expected=x[picks[0, 0] % 9], device=device)


LAYOUTS = ["r24, r40", "t32, t4 r10", "r6 t4@32, t32@1 r2", "t2@1 r12, r5 t8@16", "r3 t8@4, r5 t4@1 r2", "r24, t128"]


@pytest.mark.sampled
@pytest.mark.parametrize("first", LAYOUTS)
def test_explicit_layouts_convert_to_one_another(device, first):
    x = torch.randint(-50, 50, (24, 40)).bfloat16()

    def tour(x):
        results = []
        for second in LAYOUTS[1:]:
            moved = fly.with_layout(fly.with_layout(x, first), second)
            results.append(fly.cumsum(moved, 1) + fly.sum(moved, 0))
        return fly.stack(results)

    check(tour, x, expected=(x.float().cumsum(1) + x.float().sum(0)).expand(5, -1, -1), device=device)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "k", "threads"),
    [
        ((896,), 16, 448),
        ((1009,), 5, 128),
        pytest.param((4099,), 40, 256, marks=pytest.mark.sweep),
        ((6, 64), 8, 64),
        ((9,), 9, 32),
        ((300,), 200, 128),
        ((3, 500), 7, 64),
    ],
    ids=str,
)
def test_topk_orders_ties_by_position_and_nan_last(device, shape, k, threads):
    size = shape[-1]
    spoiled = torch.where(torch.rand(shape) < 0.5, torch.randint(-1, 2, shape) * -0.0, math.nan)
    spoiled[..., 1], spoiled[..., size // 2] = -math.inf, math.inf
    ordered, tied = torch.randn(shape).sort().values, torch.randint(0, 9, shape).float()
    for x in (torch.randn(shape), ordered, tied, spoiled, torch.full(shape, math.nan)):
        keys = torch.where(x.isnan(), -math.inf, x.double().clamp(min=-1e300))
        order = keys.sort(descending=True, stable=True).indices[..., :k]

        def both(x):
            values, positions = fly.topk(x, k)
            return fly.stack([values, positions.to(fly.f32)])

        check(both, x, expected=torch.stack([x.gather(-1, order), order.float()]), device=device, threads=threads)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.uint8, torch.float16])
def test_topk_of_other_types_along_the_first_axis(dtype):
    x = torch.randint(-100, 100, (70, 3)).to(dtype)
    expected = x.sort(dim=0, descending=True, stable=True).indices[:4].int()
    assert torch.equal(run(lambda x: fly.topk(x, 4, axis=0)[1], x, like=expected), expected)


@pytest.mark.parametrize(("rows", "size", "k"), [(1, 5, 5), (2, 100, 1), (4, 1024, 16)])
def test_topk_with_a_row_for_every_32_threads(device, rows, size, k):
    x = torch.randint(-3, 4, (rows, size)).half()
    x[:, 1], x[:, 2], x[:, 3], x[-1, 4:] = math.nan, -0.0, -math.inf, 0
    x[0, 4::128] = x[0, 5::128] = x[0, 8::128] = x[0, 9::128] = x[0, 12::128] = 9  # in few threads
    order = (-x.double()).sort(stable=True).indices[:, :k].int()
    check(lambda tile: fly.topk(tile, k)[1], x, expected=order, device=device, threads=32 * rows)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_position_of_an_extreme_among_the_edges_of_f32(device, name):
    edges = torch.tensor([0.0, 1e-45, 1.0, 1.0000001, 3.4028235e38, float("inf"), float("nan")])
    edges = torch.cat([edges, -edges])
    x = torch.cartesian_prod(edges, edges, edges)
    check(lambda x: getattr(fly, name)(x, 1), x, expected=getattr(torch, name)(x, 1).int(), device=device)
