"""Loops with `stages`: every way that a tile reaches shared memory, and the matrix instructions that read it there."""

import re

import bank_conflicts
import numpy as np
import pytest
import torch
from harness import emulate_without, huge, poisoned, relative_error, to_device
from references.kimi_k3 import dequantize

import flydsl as fly
from flydsl.runtime.emulator.machine import Blocks
from flydsl.runtime.emulator.program import READS

FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


@fly.kernel
def matmul(a, b, out, tile: fly.Constexpr, stages: fly.Constexpr[int]):
    m, n, k = tile
    rows = fly.block_id(0) * m + fly.arange(m)[:, None]
    columns = fly.block_id(1) * n + fly.arange(n)
    total = fly.full((m, n), 1.0)
    for start in fly.range(0, a.shape[1], k, stages=stages):
        depth = start + fly.arange(k)
        total = fly.dot(a[rows, depth], b[depth[:, None], columns], total)
    out[rows, columns] = total


@pytest.mark.parametrize(("stages", "ahead"), [(5, 5), (6, 2), (4, 1)])
@pytest.mark.parametrize("strided", [False, True])
def test_a_short_loop_gets_a_slot_for_each_iteration(most_devices, stages, ahead, strided):
    @fly.kernel
    def running_sums(x, out):
        total = fly.zeros(1024)
        cols = fly.arange(1024)
        for repeat in range(out.shape[0]):
            for row in fly.range(5, stages=stages, ahead=ahead):
                total = total * 2 + x[repeat + row, cols]
            out[repeat, cols] = total

    x = torch.randint(-9, 9, (6, 1024 << strided), device=most_devices).float()[:, :: 1 + strided]
    out = poisoned((2, 1024), torch.float32, most_devices)
    running_sums[1](x, out)
    first, second = (sum(x[start + row] * 2 ** (4 - row) for row in range(5)) for start in (0, 1))
    assert torch.equal(out, torch.stack([first, first * 32 + second]))


def test_scalars_are_staged_with_the_tiles(most_devices):
    @fly.kernel
    def weighted(x, picks, weights, out):
        total = fly.zeros(200)
        cols = fly.arange(200)
        for step in fly.range(picks.shape[0], stages=3):
            pick = picks[step]  # both an address and a value
            total += x[pick, cols] * weights[pick] + pick
        out[cols] = total

    x, weights = (torch.randint(-9, 9, shape, device=most_devices) for shape in ((6, 200), (6,)))
    picks = torch.randint(6, (7,), device=most_devices)
    out = poisoned(200, torch.float32, most_devices)
    weighted[1](x.float(), picks, weights.half(), out)
    assert torch.equal(out.long(), (x[picks] * weights[picks, None] + picks[:, None]).sum(0))
    if not out.is_cuda:  # a report needs ptxas, and a GPU host's own may be too new for sm_70
        assert "stages 8 bytes of picks" in fly.compile(weighted, x.float(), picks, weights.half(), out).report


def matrix(rows, columns, dtype, device, transposed=False):
    made = to_device(torch.randn((columns, rows) if transposed else (rows, columns)).to(dtype), device)
    return made.T if transposed else made


def check_product(a, b, tile, stages, threads=128):
    out = poisoned((len(a), b.shape[1]), torch.float32, a.device)
    grid = fly.cdiv(len(a), tile[0]), fly.cdiv(b.shape[1], tile[1])
    matmul.options(threads=threads)[grid](a, b, out, tile, stages)
    # Hopper sums FP8 products with about 14 bits.
    assert relative_error(out, a.double() @ b.double() + 1) < (5e-4 if a.itemsize == b.itemsize == 1 else 2e-6)


@pytest.mark.sampled
@pytest.mark.parametrize("orders", [(False, False), (False, True), (True, False)], ids=["rr", "rc", "cr"])
@pytest.mark.parametrize(
    ("tile", "stages", "threads"),
    [((64, 64, 64), 3, 128), ((128, 32, 32), 2, 128), ((64, 48, 16), 4, 256), ((16, 128, 128), 5, 256)],
    ids=str,
)
def test_products_in_every_order_of_memory(most_devices, orders, tile, stages, threads):
    a = matrix(136, 328, BF16, most_devices, orders[0])
    b = matrix(328, 72, BF16, most_devices, orders[1])
    check_product(a, b, tile, stages, threads)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.float16, torch.float16),
        (FP8, FP8),
        (torch.float8_e5m2, FP8),
        (torch.float8_e4m3fnuz, torch.float8_e4m3fnuz),
        (FP8, BF16),
        (BF16, FP8),
        (torch.float32, torch.float32),
    ],
)
def test_products_of_every_type(any_device, left, right):
    is_scalar = left is torch.float32 or (fly.target_of(any_device) == "sm_70" and left is not torch.float16)
    depth = 16 if is_scalar else 256
    whole = 2 * depth + 16  # a turn more than the ring has stages
    check_product(matrix(70, whole, left, any_device), matrix(whole, 64, right, any_device, True), (64, 64, depth), 2)


@pytest.mark.parametrize("depth", [0, 16, 64, 130, 131, 132])
def test_short_loops_and_rows_that_are_not_aligned(device, depth):
    check_product(matrix(70, depth, BF16, device), matrix(depth, 40, BF16, device, True), (64, 40, 32), 4)


def test_tiles_too_ragged_for_any_asynchronous_copy(device):
    check_product(matrix(20, 131, BF16, device), matrix(131, 9, BF16, device, True), (16, 8, 32), 3)


def test_a_broadcast_operand_and_a_tile_of_odd_sides(device):
    check_product(matrix(1, 128, BF16, device).expand(64, 128), matrix(128, 64, BF16, device), (64, 64, 32), 3)
    check_product(matrix(70, 128, BF16, device), matrix(128, 64, BF16, device), (35, 24, 40), 3, 96)


@pytest.mark.parametrize("disabled", ["tma", "wgmma", "tma,async_copy"])
def test_each_unit_can_be_rolled_back(device, disabled, monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", disabled)
    a = matrix(128, 256, BF16, device)
    b = matrix(256, 64, BF16, device)
    check_product(a, b, (64, 64, 64), 3)
    asm = fly.compile(matmul, a, b, a.float(), (64, 64, 64), 3).asm
    names = {"tma": "cp.async.bulk", "wgmma": "wgmma.", "async_copy": "cp.async"}
    assert not any(names[name] in asm for name in disabled.split(","))


@pytest.mark.parametrize("columns", [8, 64])
def test_mxfp4_weights(bf16_device, columns):
    @fly.kernel
    def scaled(w, scales, x, out, n: fly.Constexpr[int]):
        total = fly.zeros((64, n))
        for start in fly.range(0, 512, 128, stages=3):
            depth = start + fly.arange(128)
            groups = start // 32 + fly.arange(4)
            total = fly.dot(w[:64, depth], x[:n, depth].T, total, a_scale=scales[:64, groups])
        out[:64, :n] = total

    w = torch.randint(0, 256, (64, 256)).byte()
    scales = torch.randint(110, 140, (64, 16)).byte()
    x = matrix(columns, 512, BF16, bf16_device)
    out = poisoned((64, columns), torch.float32, bf16_device)
    typed = w.to(bf16_device).view(torch.float4_e2m1fn_x2), scales.to(bf16_device).view(torch.float8_e8m0fnu)
    scaled[1](*typed, x, out, columns)
    assert relative_error(out, dequantize(w, scales) @ x.cpu().double().T) < 2e-6


def test_pages_masks_and_loops_of_different_lengths_one_inside_another(any_device):
    @fly.kernel
    def paged(cache, pages, lengths, out):
        length = lengths[fly.block_id(0)]
        for turn in range(2):
            total = fly.zeros((16, 64))
            for page in fly.range(length, stages=3):
                rows = pages[fly.block_id(0), page] * 16 + fly.arange(16)[:, None]
                if page % 3 == 1:
                    continue
                total += cache[rows, fly.arange(64)] * (turn + 1)
            for page in fly.range(length, stages=3):
                rows = pages[fly.block_id(0), page] * 16 + fly.arange(16)[:, None]
                total += cache[rows, fly.arange(64)] + fly.load(cache, (rows, 0), mask=rows % 2 == 0, other=5)
            out[fly.block_id(0), turn, :16, :64] = total

    cache = torch.randn(9, 16, 64)
    pages = torch.randint(0, 9, (4, 7))
    lengths = torch.tensor([7, 0, 1, 4])
    out = poisoned((4, 2, 16, 64), torch.float32, any_device)
    paged[4](cache.flatten(0, 1).to(any_device), pages.to(any_device), lengths.to(any_device), out)
    for block, turn in np.ndindex(4, 2):
        own = cache[pages[block, : lengths[block]]].double()
        first = own[torch.arange(len(own)) % 3 != 1].sum(0) * (turn + 1)
        second = (own + torch.where(torch.arange(16)[:, None] % 2 == 0, own[..., :1], 5)).sum(0)
        torch.testing.assert_close(out[block, turn].cpu().double(), first + second, rtol=1e-5, atol=1e-5)


def test_what_the_loop_writes_is_not_fetched_ahead(device):
    @fly.kernel
    def running_sum(x, steps):
        for row in fly.range(1, 9, stages=4):
            x[row, :512] = x[row - 1, :512] + steps[row, :512]

    x = torch.zeros(9, 512, device=device)
    steps = torch.randint(0, 9, (9, 512), device=device).float()
    running_sum[1](x, steps)
    assert torch.equal(x[1:], steps[1:].cumsum(0))


def test_stages_shrink_to_fit_shared_memory():
    a = torch.empty(512, 512, dtype=BF16, device="meta")
    for target, slots in (("sm_90", 7), ("sm_80", 5), ("gfx950", 4), ("gfx942", 1)):
        compiled = fly.compile(matmul, a, a, a.float(), (128, 128, 64), 16, target=target)
        assert compiled.shared_bytes // (32 << 10) == slots


def test_stages_leave_room_for_what_else_the_loop_needs(monkeypatch):
    @fly.kernel(threads=256)
    def column_sums(x, out):
        for turn in fly.range(x.shape[0], stages=16):
            out[turn, :64, :128] = fly.cumsum(x[turn, :128, :64], axis=0).T

    monkeypatch.setenv("FLYDSL_TARGET", "gfx942")
    x = torch.randint(0, 9, (3, 128, 64)).half()
    out = poisoned((3, 64, 128), torch.float32)
    column_sums[1](x, out)
    assert torch.equal(out, x.float().cumsum(1).mT)
    assert 128 << 10 < fly.compile(column_sums, x, out, target="sm_80").shared_bytes <= 163 << 10


def test_streamed_tiles_are_prefetched_before_the_wait_and_copied_after_it():
    @fly.kernel(dependent_launch=True)
    def total(x, out):
        sums = fly.zeros((16, 64))
        for start in fly.range(0, 128, 16, stages=3):
            sums += fly.load(x, (start + fly.arange(16)[:, None], fly.arange(64)), cache="stream")
        out[:16, :64] = sums

    x = torch.randint(0, 9, (128, 64)).float()
    out = poisoned((16, 64), torch.float32)
    total[1](x, out)
    assert torch.equal(out, x.view(8, 16, 64).sum(0))
    events = re.findall(r"tensor_prefetch|wait_for_producer|tensor_copy", fly.compile(total, x, out).mlir)
    assert events[:4] == ["tensor_prefetch", "tensor_prefetch", "wait_for_producer", "tensor_copy"]


def test_hopper_uses_tma_and_wgmma_and_ampere_cp_async():
    a = torch.empty(512, 512, dtype=BF16, device="meta")
    hopper, ampere = (fly.compile(matmul, a, a, a.float(), (64, 64, 64), 4, target=t).asm for t in ("sm_90", "sm_80"))
    assert "cp.async.bulk.tensor" in hopper and hopper.count("wgmma.mma_async") == 4 and "ld.shared" not in hopper
    assert re.search(r"wgmma.wait_group.sync.aligned\s+1;", hopper)
    assert "cp.async.cg.shared.global" in ampere and "ldmatrix" in ampere and "ld.global" not in ampere


def test_the_copy_engine_serves_a_tensor_of_over_4_gib(device):
    @fly.kernel
    def add_pages(pool, table, out):
        rows, columns = fly.arange(64)[:, None], fly.arange(256)
        total = fly.zeros((64, 256), fly.i32)
        for index in fly.range(table.shape[0], stages=2):
            total += pool[table[index], rows, columns].to(fly.i32)
        out[rows, columns] = total

    pool = huge(5 << 30, device).view(-1, 64, 256)
    table = torch.tensor([len(pool) - 1, 3, len(pool), 1 << 32, len(pool) // 2], device=device)
    pages = torch.randint(256, (3, 64, 256), dtype=torch.uint8, device=device)
    pool[table[[0, 1, 4]]] = pages
    out = poisoned((64, 256), torch.int32, device)
    add_pages[1](pool, table, out)
    assert torch.equal(out, pages.sum(0))
    too_long = torch.empty(1, 64, 1 << 31, dtype=torch.uint8, device="meta")
    usual, long = (fly.compile(add_pages, each, table, out, target="sm_90").asm for each in (pool, too_long))
    assert "cp.async.bulk.tensor" in usual and "cp.async.bulk.tensor" not in long


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx950"])
@pytest.mark.parametrize(("dtype", "transposed"), [(BF16, True), (FP8, True), (BF16, False)])
def test_staged_tiles_are_read_without_bank_conflicts(target, dtype, transposed, monkeypatch):
    """The reads of the lanes that are served together must fall in different banks, or on one word."""

    def recorded(self, op, pointer, *rest):
        enabled, positions = original(self, op, pointer, *rest)
        if pointer.block_stride and op.name in READS and op.attrs["site"] == 0:
            size = max(op.attrs["bytes"], 4)
            ways.extend(bank_conflicts.ways(positions, size, target))
        return enabled, positions

    ways = []
    original = Blocks.positions
    monkeypatch.setattr(Blocks, "positions", recorded)
    monkeypatch.setenv("FLYDSL_TARGET", target)
    check_product(matrix(32, 128, dtype, "cpu"), matrix(128, 32, dtype, "cpu", transposed), (32, 32, 128), 2)
    assert set(ways) == {1}


@pytest.mark.parametrize(
    ("disabled", "removed", "message"),
    [
        ("", "nv.mbarrier_wait", "reads shared memory whose copy has not been waited for"),
        ("tma", "nv.copy_wait", "reads shared memory whose copy has not been waited for"),
        ("tma wgmma", "nv.copy_wait", "reads shared memory whose copy has not been waited for"),
        ("tma wgmma", "gpu.barrier", "a race: this reads shared memory that another thread wrote"),
        ("tma", "nv.fence_proxy", "was not fenced"),
        ("", "nv.wgmma_wait", "overwrites shared memory that a matrix instruction may be reading"),
        ("", "gpu.barrier", "a race"),
        ("wgmma", "nv.fence_proxy", "overwrites shared memory that threads used, with no fence"),
        ("", "nv.tensor_copy", "would hang"),
    ],
)
def test_the_emulator_catches_a_missing_step(disabled, removed, message, monkeypatch):
    """The compiler never makes these mistakes, so they are made for it."""
    monkeypatch.setenv("FLYDSL_DISABLE", disabled)
    tensors = {"a": matrix(64, 512, BF16, "cpu"), "b": matrix(512, 64, BF16, "cpu"), "out": torch.empty(64, 64)}
    with pytest.raises(fly.KernelError, match=message):
        emulate_without(removed, fly.compile(matmul, *tensors.values(), (64, 64, 64), 3, target="sm_90"), tensors)


def test_shared_memory_that_threads_used_is_fenced_before_the_copy_engine_fills_it(device):
    @fly.kernel
    def twice(x, out):
        columns = fly.arange(4096)
        for repeat in range(2):
            total = fly.zeros(4096)
            for row in fly.range(2, stages=2):
                total += x[repeat + row, columns]
            out[repeat, columns] = total

    tensors = {"x": torch.randn(3, 4096, device=device), "out": poisoned((2, 4096), torch.float32, device)}
    twice[1](**tensors)
    assert torch.equal(tensors["out"], tensors["x"][:2] + tensors["x"][1:])


def test_the_copy_engine_refills_with_no_fence_only_what_no_thread_reads():
    tensors = {"a": matrix(64, 512, BF16, "cpu"), "b": matrix(512, 64, BF16, "cpu"), "out": torch.empty(64, 64)}
    compiled = fly.compile(matmul, *tensors.values(), (64, 64, 64), 3, target="sm_90")
    assert "nv.wgmma" in compiled.mlir and compiled.mlir.count("nv.fence_proxy") == 1  # for its barriers


@fly.kernel
def sum_of_tiles(x, out, depth: int):
    total = fly.zeros((64, 64))
    i = fly.arange(64)
    for start in fly.range(0, depth, 64, stages=2):
        tile = x[(0,) * (x.ndim - 2) + (i[:, None], start + i)]
        total = fly.dot(tile, tile.T, total)
    out[i[:, None], i] = total


@pytest.mark.parametrize("shape", [(0, 128), (64, 0), (0, 0), (0, 64, 128)])
def test_a_staged_load_from_an_empty_tensor_gives_zeros(most_devices, shape):
    x = torch.empty_strided(shape, (8192, 128, 1)[-len(shape) :], dtype=BF16, device=most_devices)
    sum_of_tiles[1](x, out := poisoned((64, 64), torch.float32, most_devices), 256)
    assert not out.any()


def test_mistakes_with_stages():
    @fly.kernel
    def leaves(x):
        for i in fly.range(9, stages=2):
            if x[i] > 0:
                break

    @fly.kernel
    def none(x):
        for i in fly.range(9, stages=0):
            x[i] = 0

    @fly.kernel
    def listed(x):
        x[0] = sum(x[i] for i in fly.range(9))

    for kernel, message in ((leaves, "cannot `break`"), (none, "stages must be from 1"), (listed, "`for` statement")):
        with pytest.raises(fly.CompileError, match=message):
            fly.compile(kernel, torch.zeros(9))


def test_a_tile_that_only_gives_a_scalar_its_address_is_waited_for(device):
    @fly.kernel
    def look_up(indices, table, out):
        total = 0.0
        for i in fly.range(indices.shape[0], stages=3):
            total += table[fly.max(indices[i, fly.arange(16)[:, None], fly.arange(64)])]
        out[0] = total

    indices = torch.randint(100, (8, 16, 64), dtype=torch.int32) % torch.arange(10, 90, 10)[:, None, None].int()
    table = torch.randn(100)
    out = poisoned((1,), torch.float32, device)
    look_up[1](indices.to(device), table.to(device), out)
    torch.testing.assert_close(out.cpu()[0], table[indices.flatten(1).amax(1)].sum())


def test_a_loop_of_one_trip_gives_up_its_ring_if_that_does_not_fit():
    @fly.kernel(threads=256)
    def turn(x, out):
        rows = fly.arange(128)[:, None]
        columns = fly.arange(256)
        for i in fly.range(1, stages=2):
            tile = fly.with_layout(x[i, rows, columns], "r128, t256@1")
            out[i, rows, columns] = fly.with_layout(tile + 1, "t128@1, t2@128 r128")

    x = torch.empty(1, 128, 256, device="meta")
    assert "a ring" not in fly.compile(turn, x, x.clone(), target="sm_90").schedule


def test_a_trip_count_that_grows_late_is_not_taken_for_a_constant():
    @fly.kernel
    def late(x, out, n):
        total = fly.zeros(128)
        for i in range(n):
            for j in fly.range(1 + i // 2**21, stages=4):
                total += x[j, fly.arange(128)]
        out[fly.arange(128)] = total

    assert "has 4 stages" in fly.compile(late, torch.ones(4, 128), torch.ones(128), 5, target="sm_90").schedule
