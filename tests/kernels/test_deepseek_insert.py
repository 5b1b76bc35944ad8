import numpy as np
import pytest
import torch
from references import deepseek as reference
from references.deepseek import as_cache, blank_cache

import flydsl as fly
from flydsl.kernels import qnorm_rope_kv_insert
from flydsl.kernels.deepseek.tuning import insert_reference

TABLE = reference.rotation_table(50)
EPS = 1e-6


def random_tokens(tokens, heads, dtype=torch.float16):
    """Each group of a row has a magnitude of its own."""
    kv = torch.randn(tokens, 8, 64) * 2.0 ** torch.randint(-16, 12, (tokens, 8, 1))
    return (3 * torch.randn(tokens, heads, 512)).to(dtype), kv.flatten(1).to(dtype), torch.randint(50, (tokens,))


def inserted(device, q, kv, storage, size, slots, positions, table=TABLE, eps=EPS):
    q, kv, storage, *rest = (x.clone().to(device) for x in (q, kv, storage, slots, positions, table))
    assert qnorm_rope_kv_insert(q, kv, as_cache(storage, size), *rest, eps, size) is q
    return q.cpu(), storage.cpu()


def assert_within_one_place(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=torch.finfo(actual.dtype).eps, atol=1e-6)


def check(device, q, kv, storage, size, slots, positions):
    actual, written = inserted(device, q, kv, storage, size, slots, positions)
    assert_within_one_place(actual, reference.insert(q, kv, storage, size, slots, positions, TABLE, EPS))
    assert torch.equal(written, storage)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_queries_and_every_byte_of_the_cache(any_device, dtype):
    q, kv, positions = random_tokens(6, 16, dtype)
    q[0, 3] = 0
    kv[0, :64] = -0.0
    kv[1, 64:128] = torch.linspace(-1.75, 1, 64)
    kv[1, 128:192] = kv[1, 64:128] * (1 + torch.finfo(dtype).eps)
    kv[2, 0] = torch.finfo(dtype).max
    check(any_device, q, kv, blank_cache(3, 64), 64, torch.tensor([0, 191, 64, 63, 7, 130]), positions)


@pytest.mark.parametrize(("tokens", "heads"), [(2, 1), (38, 7), (2, 64)])
def test_any_count_of_tokens_and_heads(device, tokens, heads):
    q, kv, positions = random_tokens(tokens, heads)
    check(device, q, kv, blank_cache(3, 64), 64, torch.randperm(192)[:tokens], positions)


@pytest.mark.parametrize("slots", [[-1, 192, 5, -7, 2**32 + 1, 2**62], [4, 9], [1, 2, 3, 4, 5, 6, 7, 8], []], ids=str)
def test_a_token_without_a_slot_in_the_cache_only_has_its_queries_transformed(device, slots):
    q, kv, positions = random_tokens(6, 16)
    check(device, q, kv, blank_cache(3, 64), 64, torch.tensor(slots, dtype=torch.int64), positions)


def test_blocks_need_no_padding_or_alignment(device):
    q, kv, positions = random_tokens(6, 2)
    check(device, q, kv, blank_cache(4, 3, 3 * 584), 3, torch.randperm(12)[:6].int(), positions.int())


def test_no_tokens(device):
    q, kv, positions = random_tokens(0, 16)
    assert (inserted(device, q, kv, blank_cache(3, 64), 64, torch.tensor([1, 2]), positions)[1] == 0xFF).all()


def test_the_rollback_takes_two_launches_and_gives_the_same_bits(device, monkeypatch):
    q, kv, positions = random_tokens(6, 16)
    arguments = device, q, kv, blank_cache(3, 64), 64, torch.randperm(192)[:6], positions
    results = []
    for disabled, path in ("", "fused"), ("fused_kv_insert", "two_launches"):
        monkeypatch.setenv("FLYDSL_DISABLE", disabled)
        assert [decision.variants for decision in fly.explain(inserted, *arguments)] == [{"path": path}]
        results.append([x.view(torch.uint8) for x in inserted(*arguments)])
    assert all(map(torch.equal, *results))


@pytest.mark.sweep_unless_on("sm_90")
@pytest.mark.parametrize("name", ["tp4", "edges", "bf16"])
def test_upstream_outputs(device, golden_folder, name):
    given = {key: torch.from_numpy(x) for key, x in np.load(golden_folder / "dsv4" / f"insert_{name}.npz").items()}
    dtype = torch.bfloat16 if name == "bf16" else torch.float16
    q, kv, expected = (given[key].view(dtype) for key in ("q", "kv", "q_out"))
    storage = torch.full_like(given["cache_out"], given["cache_fill"].item())
    rest = given["slot_mapping"], given["positions"], given["cos_sin"], given["eps"].item()
    actual, written = inserted(device, q, kv, storage, given["block_size"].item(), *rest)
    assert_within_one_place(actual, expected)
    assert torch.equal(written, given["cache_out"])


def test_the_tuners_reference_agrees_with_float64():
    q, kv, positions = random_tokens(6, 2)
    slots = torch.tensor([5, -1, 70, 192])
    expected = reference.insert(q, kv, storage := blank_cache(3, 64), 64, slots, positions, TABLE, EPS)
    insert_reference(q, kv, as_cache(written := blank_cache(3, 64), 64), slots, positions, TABLE, EPS)
    assert_within_one_place(q, expected)
    assert torch.equal(written, storage)


def test_under_torch_compile():
    q, kv, positions = random_tokens(6, 16)
    slots = torch.randperm(192)[:6]
    storage = blank_cache(3, 64)
    expected = inserted("cpu", q, kv, storage, 64, slots, positions)
    compiled = torch.compile(qnorm_rope_kv_insert, fullgraph=True, backend="aot_eager")
    result = compiled(q, kv, as_cache(storage, 64), slots, positions, TABLE, EPS, 64)
    assert torch.equal(result, expected[0]) and torch.equal(q, expected[0]) and torch.equal(storage, expected[1])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_graphs_of_both_forms_agree_over_64_changes_of_inputs(monkeypatch, dtype):
    storage = blank_cache(3, 64)
    table = TABLE.cuda()
    forms = []
    for disabled in "", "fused_kv_insert":
        monkeypatch.setenv("FLYDSL_DISABLE", disabled)
        q, kv, positions, slots, written = (
            x.cuda() for x in (*random_tokens(1, 16, dtype), torch.tensor([0]), storage)
        )
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            qnorm_rope_kv_insert(q, kv, as_cache(written, 64), slots, positions, table, EPS, 64)
        forms.append((graph, (q, kv, positions, slots), written))
    for _ in range(65):
        q, kv, positions, slots = fresh = *random_tokens(1, 16, dtype), torch.randint(-8, 200, (1,))
        expected = reference.insert(q, kv, storage, 64, slots, positions, TABLE, EPS)
        for graph, inputs, written in forms:
            for held, new in zip(inputs, fresh):
                held.copy_(new)
            graph.replay()
            assert_within_one_place(inputs[0].cpu(), expected)
            assert torch.equal(written.cpu(), storage)
        assert torch.equal(*(inputs[0].view(torch.int16) for _, inputs, _ in forms))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.zeros(2, 4, 512)}, TypeError, "q must be torch.float16 or torch.bfloat16"),
        ({"kv": torch.zeros(2, 512).bfloat16()}, TypeError, "kv must be torch.float16, like q"),
        ({"positions": torch.zeros(1).long()}, ValueError, r"positions must have shape \[T\] with T = 2"),
        ({"block_size": 32}, ValueError, "cache must have shape .* block_size = 32"),
        ({"cache": torch.zeros(1, 64, 600).byte()[..., :584]}, ValueError, "each block of cache must be 37376 contig"),
        ({"cache": torch.zeros(1, 64, 584).byte().expand(2, -1, -1)}, ValueError, "bytes of its own"),
        ({"cache": torch.zeros(1, 0, 584).byte(), "block_size": 0}, ValueError, "at least one row"),
        ({"eps": -1e-6}, ValueError, "eps must be finite and not negative"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    q, kv, positions = random_tokens(2, 4)
    arguments = {"q": q, "kv": kv, "cache": as_cache(blank_cache(1, 64), 64), "slot_mapping": torch.arange(2)}
    arguments |= {"positions": positions, "cos_sin": TABLE, "eps": EPS, "block_size": 64}
    with pytest.raises(error, match=message):
        qnorm_rope_kv_insert(**arguments | changes)
