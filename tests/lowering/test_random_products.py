"""Products large enough for wgmma, in random mixes of all that the compiler schedules. Integers keep them exact."""

import random
from typing import NamedTuple

import pytest
import torch
from harness import poisoned, to_device

import flydsl as fly


class Form(NamedTuple):
    tile: tuple[int, int, int]
    stages: int
    cluster: int
    masked: str  # the operands that are, here and below
    computed: str
    is_scaled: bool
    is_chained: bool  # a second product takes the first one's result, with a reduction between them
    skips: bool  # every third row of tiles


@fly.kernel
def product(a, b, c, scales, out, limit: int, form: fly.Constexpr[Form]):
    m, n, k = form.tile
    fly.release_dependents()
    across = fly.cdiv(out.shape[1], n)
    tiles = fly.cdiv(out.shape[0], m * form.cluster) * across
    for tile in range(fly.block_id(0) // form.cluster, tiles, fly.num_blocks(0) // form.cluster):
        if form.skips and tile // across % 3 == 1:
            continue
        rows = (tile // across * form.cluster + fly.block_id(0) % form.cluster) * m + fly.arange(m)[:, None]
        columns = tile % across * n + fly.arange(n)
        inner = fly.arange(64) if form.is_chained else columns
        total = fly.zeros((m, n))
        for start in fly.range(0, a.shape[1], k, stages=form.stages):
            depth = start + fly.arange(k)
            left = fly.load(a, (rows, depth), mask=depth < limit if "a" in form.masked else None)
            right = fly.load(b, (depth[:, None], inner), mask=inner != 5 if "b" in form.masked else None)
            left = (left * 2 if "a" in form.computed else left).to(c.dtype)
            right = (-right if "b" in form.computed else right).to(c.dtype)
            if form.is_chained:
                first = fly.dot(left, right)
                left = fly.maximum(first - fly.max(first, axis=1, keepdims=True), -8).to(c.dtype)
                right = c[start // k, fly.arange(64)[:, None], columns]
            if form.is_scaled:
                total += fly.dot(left, right) * scales[rows, start // k]
            else:
                total = fly.dot(left, right, total)
        fly.prefetch(scales, (tile, 0), 4)
        out[rows, columns] = total.to(out.dtype)


def expected_of(form, a, b, c, scales, limit):
    a, b, c = a.double(), b.double(), c.double()
    a[:, limit:] *= "a" not in form.masked
    b[:, 5] *= "b" not in form.masked
    a *= 2 if "a" in form.computed else 1
    b *= -1 if "b" in form.computed else 1
    total = 0
    for step, (left, right) in enumerate(zip(a.split(form.tile[2], 1), b.split(form.tile[2]))):
        part = left @ right
        if form.is_chained:
            part = (part - part.amax(1, keepdim=True)).clamp(min=-8) @ c[step]
        total = total + part * (scales[:, step, None] if form.is_scaled else 1)
    return total


def check(seed, device):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    tile = pick([(64, 64, 64), (128, 64, 32), (64, 128, 32), (16, 128, 64), (128, 128, 32), (128, 32, 64)])
    sides = ["", "", "", "a", "b", "ab"]
    rarely = [False, False, True]
    form = Form(tile, pick([1, 2, 3, 4]), pick([1, 2]), pick(sides), pick(sides), *(pick(rarely) for _ in range(3)))
    rows, columns, depth = (size * pick([1, 2, 3]) + pick([0, 8, -8]) for size in tile)
    dtype = pick([torch.bfloat16, torch.float16])

    def matrix(shape, dtypes):
        values = torch.randint(-2, 3, shape).to(pick(dtypes))
        return pick([values, values.mT.contiguous().mT])

    steps = fly.cdiv(depth, tile[2])
    operands = [dtype, dtype, dtype, torch.int8]
    inputs = [matrix((rows, depth), operands), matrix((depth, 64 if form.is_chained else columns), operands)]
    inputs += [matrix((steps, 64, columns), [dtype]), matrix((rows, steps), [torch.float32])]
    out = poisoned(*pick([((rows, columns), dtype), ((rows, columns), torch.float32)]), device)
    expected = expected_of(form, *inputs, depth - 11).to(out.dtype)
    if form.skips:
        expected[torch.arange(rows) // (tile[0] * form.cluster) % 3 == 1] = torch.nan

    options = {"threads": pick([128, 256]), "blocks_per_sm": pick([1, 1, None]), "dependent_launch": pick(rarely)}
    launch = product.options(cluster=form.cluster, **options)[form.cluster * pick([1, 2])]
    launch(*(to_device(each, device) for each in inputs), out, depth - 11, form)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{form}: {text}")


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(4, 12))])
def test_a_random_product_is_exact(device, seed):
    check(seed, device)
