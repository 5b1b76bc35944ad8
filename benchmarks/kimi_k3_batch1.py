"""Kimi-K3 at one token: route-sort, and the handoff from logits to output, beside their baselines."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from figures import optional, record
from timing import Call, fastest, microseconds, read_floor, relative_error

from flydsl import kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import kimi_k3 as reference

EXPERTS = 896
TOPK = 16
WIDTH = 3584
INNER = 384
CALLS = 64  # each with its own logits, so that a replay reads far more weights than L2 holds


def random_mxfp4(rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
    options = {"dtype": torch.uint8, "device": "cuda"}
    return (
        torch.randint(0, 256, (EXPERTS, rows, depth // 2), **options),
        torch.randint(118, 123, (EXPERTS, rows, depth // 32), **options),
    )


def with_or_without_overlap(call_with: Callable[[bool], Call]) -> Call:
    return call_with(fastest((False, True), call_with))


def torch_route_sort(logits: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scores = logits[0].sigmoid()
    ids = (scores + bias).topk(TOPK).indices
    picked = scores[ids]
    weights = picked / picked.sum()
    experts, slots = ids.sort()
    entries = torch.full((TOPK, 32), TOPK << 24 | 1, dtype=torch.int32, device="cuda")
    entry_weights = torch.zeros(TOPK, 32, device="cuda")
    entries[:, 0] = slots << 24
    entry_weights[:, 0] = weights[slots]
    return weights, ids.int(), entries, entry_weights, experts.int()


def main() -> None:
    torch.manual_seed(0)
    w1, s1 = random_mxfp4(2 * INNER, WIDTH)
    w2, s2 = random_mxfp4(WIDTH, INNER)
    x = torch.randn(1, WIDTH).bfloat16().cuda()
    logits = torch.randn(CALLS, 1, EXPERTS).cuda()
    bias = (torch.randn(EXPERTS) / 100).bfloat16().cuda()
    shuffled = [kernels.shuffle_weight(w.view(torch.float4_e2m1fn_x2)) for w in (w1, w2)]
    shuffled += [kernels.e8m0_shuffle(s.flatten(0, 1)).view(torch.float8_e8m0fnu) for s in (s1, s2)]

    shares, ids = reference.route(logits[-1, 0], bias)
    expected = reference.experts(x[0], shares, w1[ids], s1[ids], w2[ids], s2[ids])
    routing = shares, ids, *torch_route_sort(logits[-1], bias)[2:]

    def fused(i: int) -> torch.Tensor:
        request = kernels.KimiK3MXFP4ExpertRequest(x, logits[i], bias, *shuffled)
        return kernels.kimi_k3_mxfp4_expert_handoff(request).expert_output

    def unfused(i: int) -> torch.Tensor:
        weights, ids, *_ = torch_route_sort(logits[i], bias)
        return kernels.kimi_k3_mxfp4_expert_stages(x, weights[None], ids[None], *shuffled)

    def time_routing(name: str, call: Call) -> None:
        time, outputs = microseconds(call, CALLS)
        for actual, wanted in zip(outputs, routing):
            tolerance = 1e-5 if wanted.is_floating_point() else 0
            assert torch.allclose(actual.flatten().double(), wanted.flatten().double(), tolerance, 0), name
        record("One token", "Route-sort", name, time)

    def time_handoff(name: str, call: Call) -> None:
        time, out = microseconds(call, CALLS)
        assert (error := relative_error(out[0], expected)) < 4e-3, (name, error)
        record("One token", "Handoff", name, time)

    time_routing("flydsl", lambda i: kernels.kimi_k3_b1_route_sort(logits[i], bias, model_dim=WIDTH))
    time_handoff("flydsl", fused)
    with optional("Triton"):
        from baselines import experts
        from baselines.routing import WARPS, route_sort

        warps = fastest(WARPS, lambda warps: lambda i: route_sort(logits[i], bias, warps))
        layer = experts.prepare(("mxfp4", 2, w1, s1), ("mxfp4", 1, w2, s2), "situ")

        def routed(i: int, overlap: bool = False) -> tuple[torch.Tensor, ...]:
            weights, ids, *_ = route_sort(logits[i], bias, warps, overlap)
            return x, weights[None], ids[None]

        experts.precompile(layer, [routed(0)])
        setting = experts.best_setting([(layer, routed(i)) for i in range(CALLS)])
        time_routing("Triton", with_or_without_overlap(lambda on: lambda i: route_sort(logits[i], bias, warps, on)))
        time_handoff("Triton", lambda i: experts.experts(layer, setting, routed(i, setting.overlap)))
    with optional("torch routing"):
        time_routing("torch routing", lambda i: torch_route_sort(logits[i], bias))
        time_handoff("torch routing", unfused)
    size = sum(tensor[:TOPK].numel() for tensor in (w1, s1, w2, s2))
    record("One token", "Handoff", "Reading the weights", read_floor(size, CALLS))


if __name__ == "__main__":
    main()
