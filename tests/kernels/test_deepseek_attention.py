import functools
import math

import numpy as np
import pytest
import torch
from harness import only_on, poisoned
from references import deepseek as reference
from references.deepseek import as_cache, blank_cache

import flydsl as fly
from flydsl.kernels import sparse_mla_decode
from flydsl.kernels.deepseek.decode import run_decode
from flydsl.kernels.deepseek.lists import RowList
from flydsl.kernels.deepseek.tuning import decode_reference

SCALE = 512**-0.5
TOLERANCES = {torch.float16: {"atol": 1e-3, "rtol": 1e-3}, torch.bfloat16: {"atol": 8e-3, "rtol": 2**-7}}


@functools.cache
def filled(blocks, size, pitch=None):
    """A storage whose odd slots hold rows. The others, which no list may reach, hold NaN."""
    storage = blank_cache(blocks, size, pitch)
    generator = torch.Generator().manual_seed(size)
    for slot in range(1, blocks * size, 2):
        values = torch.randn(8, 64, generator=generator) * 2.0 ** torch.randint(-4, 1, (8, 1), generator=generator)
        reference.write_row(storage, size, slot, values.flatten().half())
    return storage


def random_list(blocks, size, width, lengths, pitch=None):
    """With repeats, holes, slots beyond the cache, and stale entries past each length."""
    count = blocks * size
    lengths = torch.as_tensor(lengths, dtype=torch.int32)
    indices = 2 * torch.randint(count // 2, (len(lengths), width), dtype=torch.int32) + 1
    outside = torch.tensor([-1, -1, count, 2**31 - 1, -(2**31)], dtype=torch.int32)[torch.randint(5, indices.shape)]
    indices = torch.where(torch.rand(indices.shape) < 0.15, outside, indices)
    return filled(blocks, size, pitch), size, indices.masked_fill(torch.arange(width) >= lengths[:, None], 2), lengths


def arguments(device, q, sink, main, extra=None, scale=SCALE):
    def moved(storage, size, indices, lengths):
        return as_cache(storage.to(device), size), indices.to(device), lengths.to(device)

    out = poisoned(q.shape, q.dtype, device)
    return q.to(device), *moved(*main), scale, sink.to(device), out, *(moved(*extra) if extra else [None] * 3)


def grouped(q, cache, indices, lengths, scale, sink, out, *extra):
    """The operator's arguments, as its tuned function takes them."""
    return q, RowList(cache, indices, lengths), None if extra[0] is None else RowList(*extra), scale, sink, out


def check(device, q, sink, *lists, **variants):
    given = arguments(device, q, sink, *lists)
    if variants:
        run_decode(*grouped(*given), **variants)
    else:
        assert sparse_mla_decode(*given) is given[6]
    assert_matches(given[6], q, sink, *lists)


def assert_matches(out, q, sink, *lists):
    torch.testing.assert_close(out.cpu().double(), reference.attend(q, SCALE, sink, *lists), **TOLERANCES[q.dtype])


def problem(heads=16, dtype=torch.float16):
    """Four tokens: with both lists, with only one or the other, and with no rows."""
    sink = torch.randn(heads) + 2
    sink[::5] = -math.inf
    lists = random_list(2, 64, 48, [48, 0, 33, 0]), random_list(20, 2, 80, [70, 5, 0, 0])
    return (4 * torch.randn(4, heads, 512)).to(dtype), sink, *lists


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_both_lists_with_holes_stale_entries_and_sinks(any_device, dtype):
    check(any_device, *problem(dtype=dtype))


@pytest.mark.sweep_unless_on("gfx950")
@pytest.mark.parametrize("heads", [1, 8, 17, 64])
def test_any_count_of_heads(device, heads):
    check(device, *problem(heads))


@pytest.mark.parametrize(("tiling", "blocks"), [("16x8", "256"), ("32x4", "unsplit"), ("d_split", "unsplit")])
def test_each_variant(device, tiling, blocks):
    check(device, *problem(20), tiling=tiling, blocks=blocks)


@only_on("sm_90", "gpu")
@pytest.mark.parametrize(("dtype", "blocks"), [(torch.float16, "256"), (torch.bfloat16, "unsplit")], ids=str)
def test_the_variant_for_long_lists(device, dtype, blocks):
    if "wgmma" not in fly.properties(device).features:
        pytest.skip("this GPU has no wgmma")
    check(device, *problem(20, dtype), tiling="64x1", blocks=blocks)


@pytest.mark.parametrize("tiling", ["16x8", "32x8", "32x4", "d_split"])
def test_each_variant_fits_the_least_shared_memory(monkeypatch, tiling):
    monkeypatch.setenv("FLYDSL_TARGET", "gfx942")
    check("cpu", *problem(2, torch.bfloat16), tiling=tiling, blocks="unsplit")


@pytest.mark.sweep_unless_on("sm_90")
def test_more_chunks_than_splits(device):
    lists = random_list(2, 64, 48, [48, 1, 20, 48]), random_list(20, 2, 1200, [1200, 1030, 400, 0])
    check(device, 4 * torch.randn(4, 2, 512).half(), torch.randn(2), *lists)


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize(("width", "tiling"), [(32, "d_split"), (33, "32x8"), (2100, "16x8")])
def test_the_fewest_and_the_most_splits(device, width, tiling):
    check(device, 4 * torch.randn(1, 2, 512).half(), torch.randn(2), random_list(2, 64, width, [width]), tiling=tiling)


@pytest.mark.sweep_unless_on("sm_90")
def test_blocks_need_no_padding_or_alignment(device):
    check(device, 4 * torch.randn(1, 2, 512).half(), torch.randn(2), random_list(6, 3, 37, [37], pitch=3 * 584))


@pytest.mark.sweep_unless_on("gfx950")
def test_many_tokens_with_a_window_alone(device):
    check(device, 4 * torch.randn(67, 2, 512).half(), torch.randn(2), random_list(2, 64, 40, torch.randint(41, (67,))))


def test_lengths_are_clamped_and_extreme_scores_and_sinks_stay_finite(device):
    q, sink, main, extra = problem()
    q[0, :8] = 50 * q[0, :8]
    sink[1:4] = torch.tensor([math.inf, 1e4, -1e4])
    main[3][0] = 2**31 - 1
    extra[3][3] = -5
    check(device, q, sink, main, extra)


def test_no_tokens_and_no_entries(device):
    q, sink, main, _ = problem()
    assert sparse_mla_decode(*arguments(device, q[:0], sink, (*main[:2], main[2][:0], main[3][:0]))).shape[0] == 0
    check(device, q, sink, (*main[:2], main[2][:, :0], main[3]))


def test_indices_may_have_an_axis_for_the_kv_head_and_out_may_be_q(device):
    q, *rest = problem()
    given = list(arguments(device, q.clone(), *rest))
    given[2], given[8], given[6] = given[2][:, None], given[8][:, None], given[0]
    assert_matches(sparse_mla_decode(*given), q, *rest)


def test_splitting_can_be_rolled_back(monkeypatch):
    given = arguments("cpu", *problem())
    assert fly.explain(sparse_mla_decode, *given)[0].variants["blocks"] != "unsplit"
    monkeypatch.setenv("FLYDSL_DISABLE", "split_attention")
    assert fly.explain(sparse_mla_decode, *given)[0].variants["blocks"] == "unsplit"


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("name", ["c4", "c128", "swa"])
def test_upstream_outputs(device, golden_folder, name):
    given = {key: torch.from_numpy(x) for key, x in np.load(golden_folder / "dsv4" / f"decode_{name}.npz").items()}
    lists = [
        (given[f"{kind}_cache"], given[f"{kind}_block_size"].item(), given[f"{kind}_indices"], given[f"{kind}_lengths"])
        for kind in ("main", "extra")
        if f"{kind}_cache" in given
    ]
    q = given["q"].view(torch.float16)
    scale = given["scale"].item()
    out = sparse_mla_decode(*arguments(device, q, given["attn_sink"], *lists, scale=scale)).cpu().float()
    torch.testing.assert_close(out, given["out_f16"].view(torch.float16).float(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(out, given["out_bf16"].view(torch.bfloat16).float(), atol=1e-3, rtol=2**-7)


def test_the_tuners_reference_agrees_with_float64():
    given = arguments("cpu", *(inputs := problem()))
    decode_reference(*grouped(*given))
    assert_matches(given[6], *inputs)


def test_under_torch_compile():
    given = arguments("cpu", *(inputs := problem()))
    assert_matches(torch.compile(sparse_mla_decode, fullgraph=True, backend="aot_eager")(*given), *inputs)


@pytest.mark.gpu
def test_a_graph_follows_64_changes_of_queries_indices_and_lengths():
    def fresh():
        main = random_list(2, 64, 48, torch.randint(49, (4,)))
        extra = random_list(20, 2, 80, torch.randint(81, (4,)))
        return 4 * torch.randn(4, 16, 512).half(), torch.randn(16), main, extra

    held = arguments("cuda", *fresh())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sparse_mla_decode(*held)
    for _ in range(65):
        for old, new in zip(held, arguments("cpu", *(inputs := fresh()))):
            if torch.is_tensor(old):
                old.copy_(new)
        graph.replay()
        assert_matches(held[6], *inputs)


@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (2, torch.Tensor.long, TypeError, "main_indices must be torch.int32"),
        (2, lambda x: torch.stack([x, x], 1), ValueError, "main_indices must have shape"),
        (4, lambda x: math.nan, ValueError, "scale must be finite"),
        (5, lambda x: x[:8], ValueError, r"attn_sink must have shape \[H\] with H = 16"),
        (6, torch.Tensor.bfloat16, TypeError, "out must be torch.float16, like q"),
        (7, lambda x: x.transpose(0, 1), ValueError, "each block of extra_cache must be"),
        (8, lambda x: x[:, :1].expand(-1, 2**30), ValueError, "a token may list up to"),
        (9, lambda x: None, ValueError, "must be given together"),
    ],
)
def test_bad_arguments_are_named(place, spoil, error, message):
    given = list(arguments("cpu", *problem()))
    given[place] = spoil(given[place])
    with pytest.raises(error, match=message):
        sparse_mla_decode(*given)
