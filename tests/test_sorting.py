import pytest
import torch
from harness import poisoned

from flydsl.kernels import sorting


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_sorted(outputs, ids, weights, experts, block_size, local=None, live=None):
    """`local` is a dict from ids to local experts."""
    tokens, topk = ids.shape
    live = tokens if live is None else live
    runs = [[] for _ in range(experts)]
    for token, (row, row_weights) in enumerate(zip(ids[:live].tolist(), weights.tolist())):
        for slot, (expert, weight) in enumerate(zip(row, row_weights)):
            expert = expert if local is None else local.get(expert, -1)
            if 0 <= expert < experts:
                runs[expert].append((slot << 24 | token, weight))
    rows = [row for run in runs for row in run + [(topk << 24 | tokens, 0)] * (-len(run) % block_size)]
    owners = [expert for expert, run in enumerate(runs) for _ in run[::block_size]]
    entries, entry_weights, block_experts, valid = outputs[:4]
    assert entries.dtype == block_experts.dtype == valid.dtype == torch.int32 and entry_weights.dtype == torch.float32
    assert valid.tolist() == [len(rows), live]
    assert block_experts[: len(owners)].tolist() == owners
    assert entries[: len(rows)].tolist() == [entry for entry, _ in rows]
    expected = torch.tensor([weight for _, weight in rows], dtype=torch.float32)
    torch.testing.assert_close(entry_weights[: len(rows)].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_sort(device, ids, experts, block_size):
    weights = torch.rand(ids.shape)
    outputs = sorting.sort_routes(ids.to(device), weights.to(device), experts, block_size)
    assert_sorted(outputs, ids, weights, experts, block_size)
    return outputs


@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 65, 256, 257, 512, 513])
def test_sorts_on_both_sides_of_every_threshold(device, tokens):
    check_sort(device, torch.randint(896, (tokens, 16), dtype=torch.int32), 896, 16)


@pytest.mark.parametrize(
    ("tokens", "topk", "experts", "block_size"),
    [(5, 1, 1, 8), (37, 6, 7, 256), (3, 127, 2048, 64), (1500, 7, 130, 128), (9000, 1, 2047, 8)],
)
def test_sorts_any_shape(device, tokens, topk, experts, block_size):
    check_sort(device, torch.randint(experts, (tokens, topk), dtype=torch.int32), experts, block_size)


@pytest.mark.parametrize("tokens", [9, 600])
def test_maps_and_drops_strided_wide_ids_and_zeroes_a_matrix(device, tokens):
    choices = torch.tensor([*range(-2, 42), 2**32 + 1, -(2**32) + 2, 2**31, 2**63 - 1])
    ids, weights = choices[torch.randint(len(choices), (16, tokens))].T, torch.rand(tokens, 32).bfloat16()
    expert_map = torch.randint(-3, 12, (80,))
    expert_map[:4:2] = torch.tensor([2**32, 2**32 + 3])
    matrix = poisoned((tokens, 50), torch.bfloat16, device)
    inputs = ids.to(device), weights.to(device)[:, ::2], 10, 8
    outputs = sorting.sort_routes(*inputs, expert_map=expert_map.to(device)[::2], zeroed=matrix[:, 3:40])
    assert_sorted(outputs, ids, weights[:, ::2], 10, 8, dict(enumerate(expert_map[::2].tolist())))
    assert not matrix[:, 3:40].any() and matrix[:, :3].isnan().all() and matrix[:, 40:].isnan().all()
    assert_sorted(sorting.sort_routes(*inputs), ids, weights[:, ::2], 10, 8)
