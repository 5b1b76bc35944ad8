"""Routing and sorting from 1 token to 16,384, for Kimi-K3 and MiniMax-M2.5, beside the same steps in torch."""

import torch
from figures import optional, record
from timing import Call, microseconds

from flydsl import kernels

MODELS = {"Kimi-K3": (896, 16), "MiniMax-M2.5": (256, 8)}  # experts, and picks for each token
TOKENS = 1, 4, 16, 64, 256, 512, 1024, 4096, 16384
BLOCK = 32
Tensors = tuple[torch.Tensor, ...]


def torch_route(logits: torch.Tensor, bias: torch.Tensor, topk: int) -> Tensors:
    scores = logits.sigmoid()
    ids = (scores + bias).topk(topk).indices
    picked = scores.gather(1, ids)
    return picked / picked.sum(1, keepdim=True), ids.int()


def torch_sort(weights: torch.Tensor, ids: torch.Tensor, experts: int) -> Tensors:
    tokens, topk = ids.shape
    rows = ids.numel() + experts * BLOCK
    owners, routes = ids.flatten().sort(stable=True)
    counts = ids.new_zeros(experts).index_add_(0, owners, torch.ones_like(owners))
    padding = -counts % BLOCK
    ends = (counts + padding).cumsum(0)
    places = torch.arange(len(routes), device=ids.device) + (padding.cumsum(0) - padding)[owners]
    entries = ids.new_full((rows,), topk << 24 | tokens)
    entry_weights = weights.new_zeros(rows)
    entries[places] = (routes % topk << 24 | routes // topk).int()
    entry_weights[places] = weights.flatten()[routes]
    block_experts = torch.searchsorted(ends, torch.arange(0, rows, BLOCK, device=ids.device), right=True)
    return entries, entry_weights, block_experts.int(), ends[-1:]


def check_route(outputs: Tensors, logits: torch.Tensor, bias: torch.Tensor) -> None:
    weights = outputs[0]
    ids = outputs[1].long()
    scores = logits.double().sigmoid()
    merit = scores + bias
    picked = scores.gather(1, ids)
    torch.testing.assert_close(merit.gather(1, ids), merit.topk(ids.shape[1]).values, rtol=1e-6, atol=0)
    torch.testing.assert_close(weights.double(), picked / picked.sum(1, keepdim=True), rtol=1e-5, atol=0)


def check_sort(outputs: Tensors, weights: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    expected = torch_sort(weights, ids, experts)
    rows = int(expected[3])
    for actual, wanted, length in zip(outputs, expected, (rows, rows, rows // BLOCK, 1)):
        assert actual[:length].tolist() == wanted[:length].tolist()


def measure(tokens: int, experts: int, topk: int) -> dict[str, float]:
    calls = 64 if tokens <= 1024 else 16
    logits = torch.randn(calls, tokens, experts, device="cuda")
    bias = (torch.randn(experts) / 100).bfloat16().cuda()
    weights, ids = zip(*(torch_route(batch, bias, topk) for batch in logits))
    times = {}

    times["`moe_route`"], outputs = microseconds(lambda i: kernels.moe_route(logits[i], bias, topk=topk), calls)
    check_route(outputs, logits[-1], bias)

    for name, routes in {"`moe_sorting`": ids, "`moe_sorting`, skewed": [x[:1].repeat(tokens, 1) for x in ids]}.items():

        def sort(i: int, routes: Tensors = routes) -> Tensors:
            return kernels.moe_sorting(routes[i], weights[i], experts, 0, torch.bfloat16, BLOCK, accumulate=False)

        times[name], outputs = microseconds(sort, calls)
        check_sort(outputs, weights[-1], routes[-1], experts)

    def fused(i: int) -> Tensors:
        return kernels.moe_route_sort(logits[i], bias, topk=topk, block_size=BLOCK)

    def in_torch(i: int) -> Tensors:
        routing = torch_route(logits[i], bias, topk)
        return *routing, *torch_sort(*routing, experts)

    def timed(name: str, call: Call, replays: int) -> None:
        times[name], outputs = microseconds(call, calls, replays)
        check_route(outputs, logits[-1], bias)
        check_sort(outputs[2:], *outputs[:2], experts)

    timed("`moe_route_sort`", fused, 31)
    with optional("torch"):
        timed("The same in torch", in_torch, 5)
    return times


def main() -> None:
    torch.manual_seed(0)
    for model, (experts, topk) in MODELS.items():
        for tokens in TOKENS:
            for name, time in measure(tokens, experts, topk).items():
                record(f"{model}, {topk} of {experts}: tokens", name, tokens, time)


if __name__ == "__main__":
    main()
