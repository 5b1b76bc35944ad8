"""What sorted routes must be, worked out one route at a time."""

import torch


def assert_sorted(outputs, ids, weights, experts, block_size, local=None, live=None):
    """`local` is a dict from ids to local experts."""
    tokens, topk = ids.shape
    live = tokens if live is None else live
    runs = [[] for _ in range(experts)]
    for token, (row, row_weights) in enumerate(zip(ids[:live].tolist(), weights.tolist())):
        for choice, (expert, weight) in enumerate(zip(row, row_weights)):
            expert = expert if local is None else local.get(expert, -1)
            if 0 <= expert < experts:
                runs[expert].append((choice << 24 | token, weight))
    rows = [row for run in runs for row in run + [(topk << 24 | tokens, 0)] * (-len(run) % block_size)]
    owners = [expert for expert, run in enumerate(runs) for _ in run[::block_size]]
    entries, entry_weights, block_experts, valid = outputs[:4]
    assert entries.dtype == block_experts.dtype == valid.dtype == torch.int32 and entry_weights.dtype == torch.float32
    assert valid.tolist() == [len(rows), live]
    assert block_experts[: len(owners)].tolist() == owners
    assert entries[: len(rows)].tolist() == [entry for entry, _ in rows]
    expected = torch.tensor([weight for _, weight in rows], dtype=torch.float32)
    torch.testing.assert_close(entry_weights[: len(rows)].cpu(), expected, rtol=0, atol=0, equal_nan=True)
