"""Producer waves, products that overlap other work, the copy engine's stores, and clusters."""

import math

import pytest
import torch
from harness import emulate_without, poisoned, relative_error, to_device

import flydsl as fly

BF16 = torch.bfloat16


def matrix(rows, columns, device="cpu"):
    return torch.randn(rows, columns, device=device).to(BF16)


@fly.kernel(threads=128, blocks_per_sm=1)
def persistent(a, b, out, stages: fly.Constexpr, cluster: fly.Constexpr = 1):
    """The blocks of a cluster lie one above the other."""
    across = fly.cdiv(out.shape[1], 128)
    tiles = fly.cdiv(out.shape[0], 64 * cluster) * across
    for tile in range(fly.block_id(0) // cluster, tiles, fly.num_blocks(0) // cluster):
        rows = (tile // across * cluster + fly.block_id(0) % cluster) * 64 + fly.arange(64)[:, None]
        columns = tile % across * 128 + fly.arange(128)
        total = fly.zeros((64, 128))
        for start in fly.range(0, a.shape[1], 32, stages=stages):
            depth = start + fly.arange(32)
            total = fly.dot(a[rows, depth], b[depth[:, None], columns], total)
        out[rows, columns] = total.to(out.dtype)


def report_of(kernel, *arguments):
    return fly.compile(kernel, *arguments, target="sm_90").report


@pytest.mark.parametrize(("stages", "cluster", "depth"), [(2, 1, 104), (3, 1, 0), (3, 2, 136), (4, 4, 24)])
def test_a_ring_runs_on_from_tile_to_tile(device, stages, cluster, depth):
    a, b = matrix(330, 136, device)[:, :depth], matrix(136, 264, device)[:depth]
    out = poisoned((330, 264), BF16, device)
    persistent.options(cluster=cluster)[2 * cluster](a, b, out, stages, cluster)
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=2**-8, atol=1e-4)


def test_the_report_shows_the_producer_the_shared_tile_and_the_store():
    report = report_of(persistent.options(cluster=2), matrix(64, 64), matrix(64, 128), matrix(64, 128), 3, 2)
    assert "has a producer wave" in report
    assert "of a by TMA\n" in report
    assert "of b by TMA, for 2 blocks at once" in report
    assert "of out by TMA" in report
    assert "slow" not in report and "warning" not in report


def test_blocks_that_go_their_own_ways_share_nothing(device):
    tensors = matrix(130, 72, device), matrix(72, 128, device), poisoned((130, 128), BF16, device)
    kernel = persistent.options(cluster=2)
    kernel[2](*tensors, 3)
    assert relative_error(tensors[2], tensors[0].double() @ tensors[1].double()) < 3e-3
    assert "share nothing" in report_of(kernel, *tensors, 3)


def test_mistakes_with_clusters():
    with pytest.raises(ValueError, match="multiple of that, got 3"):
        persistent.options(cluster=2)[3](matrix(64, 64), matrix(64, 128), matrix(64, 128), 3, 2)
    with pytest.raises(ValueError, match="cluster must be one of"):
        persistent.options(cluster=3)
    with pytest.raises(ValueError, match="cooperative kernel cannot have clusters"):
        persistent.options(cluster=2, cooperative=True)


@pytest.mark.parametrize("feature", ["producer_waves", "tma_stores"])
def test_each_can_be_rolled_back(device, feature, monkeypatch):
    monkeypatch.setenv("FLYDSL_DISABLE", feature)
    tensors = matrix(70, 104, device), matrix(104, 136, device), poisoned((70, 136), BF16, device)
    persistent[1](*tensors, 3)
    assert relative_error(tensors[2], tensors[0].double() @ tensors[1].double()) < 3e-3
    report = report_of(persistent, *tensors, 3)
    assert ("producer" in report) + ("of out by TMA" in report) == 1


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("nv.mbarrier_arrive", "a stage that is never released"),
        ("nv.wgmma_wait", "a matrix instruction may be reading"),
        ("nv.bulk_wait", "may be reading"),
    ],
)
def test_the_emulator_catches_a_missing_step(removed, message):
    tensors = {"a": matrix(128, 128), "b": matrix(128, 128), "out": matrix(128, 128)}
    with pytest.raises(fly.KernelError, match=message):
        emulate_without(removed, fly.compile(persistent, *tensors.values(), 3, target="sm_90"), tensors)


def test_a_dependent_kernel_with_scales_in_its_loop_has_a_producer(device):
    @fly.kernel(blocks_per_sm=1, dependent_launch=True)
    def scaled(a, b, scales, out):
        fly.release_dependents()
        i = fly.arange(64)
        total = fly.zeros((64, 64))
        for group in fly.range(scales.shape[1], stages=3):
            depth = group * 64 + i
            total += fly.dot(a[i[:, None], depth], b[depth[:, None], i]) * scales[i, group][:, None]
        out[i[:, None], i] = total

    a, b, scales = matrix(64, 320, device), matrix(320, 64, device), torch.randn(64, 5, device=device)
    out = poisoned((64, 64), torch.float32, device)
    scaled[1](a, b, scales, out)
    assert relative_error(out, a.double() * scales.repeat_interleave(64, 1) @ b.double()) < 1e-5
    assert "has a producer wave" in report_of(scaled, a, b, scales, out)


@fly.kernel(threads=128, blocks_per_sm=1)
def attend(q, k, v, lengths, out, stages: fly.Constexpr, masks_values: fly.Constexpr):
    rows = fly.arange(64)[:, None]
    dims = fly.arange(64)
    for sequence in range(q.shape[0]):
        queries = q[sequence, rows, dims]
        peak = fly.full((64, 1), -math.inf)
        total = fly.full((64, 1), 1e-30)
        sums = fly.zeros((64, 64))
        length = lengths[sequence]
        for start in fly.range(0, length, 64, stages=stages):
            keys = start + fly.arange(64)
            is_key = keys < length
            scores = fly.dot(queries, fly.load(k, (sequence, keys[:, None], dims), mask=is_key[:, None]).T)
            scores = fly.where(is_key, scores / 8, -math.inf)
            new_peak = fly.maximum(peak, fly.max(scores, axis=1, keepdims=True))
            weights = fly.exp(scores - new_peak)
            fade = fly.exp(peak - new_peak)
            peak = new_peak
            total = total * fade + fly.sum(weights, axis=1, keepdims=True)
            values = fly.load(v, (sequence, keys[:, None], dims), mask=is_key[:, None] if masks_values else True)
            sums = fly.dot(weights.to(v.dtype), values, sums * fade)
        out[sequence, rows, dims] = sums / fly.maximum(total, 1e-30)


@pytest.mark.parametrize(("stages", "masks_values"), [(2, False), (3, False), (2, True)])
def test_attention_in_loops_of_any_length_with_nan_behind_its_masks(device, stages, masks_values):
    lengths = [70, 0, 1, 256, 129]
    q, k, v = (torch.randn(5, rows, 64).to(BF16) for rows in (64, 256, 256))
    expected = torch.zeros(5, 64, 64, dtype=torch.float64)
    for sequence, length in enumerate(lengths):
        scores = q[sequence].double() @ k[sequence, :length].double().T / 8
        expected[sequence] = scores.softmax(-1) @ v[sequence, :length].double()
        k[sequence, length:] = math.nan
        v[sequence, length:] = math.nan if masks_values else 1
    tensors = [to_device(each, device) for each in (q, k, v, torch.tensor(lengths), poisoned(q.shape, torch.float32))]
    attend[1](*tensors, stages, masks_values)
    assert relative_error(tensors[-1], expected) < 3e-3
    report = report_of(attend, *tensors, stages, masks_values)
    assert "has a producer wave" in report and "of k by TMA" in report and "of v by TMA" in report
    assert masks_values or "2 × multiplies by wgmma" in report  # as a rotated loop's first iteration stands before it


def test_an_early_load_of_what_the_copy_engine_stores_is_reported(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "sm_90")

    @fly.kernel
    def square(a, out):
        fly.release_dependents()
        i = fly.arange(128)
        out[i[:, None], i] = fly.dot(a[i[:, None], i], a[i[:, None], i]).to(out.dtype)

    @fly.kernel(dependent_launch=True)
    def too_soon(x, out):
        out[0] = fly.load(x, (100, 100), early=True)

    a, out = matrix(128, 128), matrix(128, 128)
    assert "of out by TMA" in report_of(square, a, out)
    square[1](a, out)
    with pytest.raises(fly.KernelError, match="early load"):
        too_soon[1](out, torch.empty(1))


@fly.kernel(threads=256)
def softmax_of_scores(q, k, out, depth: fly.Constexpr[int], keys: fly.Constexpr[int]):
    rows = fly.arange(64)[:, None]
    queries = q[rows, fly.arange(depth)]
    for start in fly.range(0, k.shape[0], keys, stages=2):
        columns = start + fly.arange(keys)
        weights = fly.exp(fly.dot(queries, k[columns[:, None], fly.arange(depth)].T) / 16)
        out[rows, columns] = weights / fly.sum(weights, axis=1, keepdims=True)


@pytest.mark.parametrize(("depth", "instruction"), [(512, "m64n32"), (256, "m64n16")])
def test_one_warpgroup_takes_a_deep_product_with_a_small_result(device, depth, instruction):
    q, k = (torch.randn(rows, depth).to(BF16) for rows in (64, 96))
    tensors = [to_device(each, device) for each in (q, k, poisoned((64, 96), torch.float32))]
    softmax_of_scores[1](*tensors, depth, 32)
    expected = (q.double() @ k.double().T / 16).view(64, 3, 32).softmax(-1).flatten(1)
    assert relative_error(tensors[-1], expected) < 1e-4
    assert instruction in report_of(softmax_of_scores, *tensors, depth, 32)
