"""Kimi-K3 at one token: route-sort, and the handoff from logits to output, beside their baselines."""

import torch
from figures import optional, record
from timing import Call, fastest, microseconds, read_floor, relative_error

from flydsl import kernels

EXPERTS, TOPK, WIDTH, INNER = 896, 16, 3584, 384
CALLS = 64  # each with its own logits, so that a replay reads far more weights than L2 holds
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_mxfp4(rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
    options = {"dtype": torch.uint8, "device": "cuda"}
    return (
        torch.randint(0, 256, (EXPERTS, rows, depth // 2), **options),
        torch.randint(118, 123, (EXPERTS, rows, depth // 32), **options),
    )


def values_of(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    table = torch.tensor(FP4_VALUES, dtype=torch.float64, device="cuda")
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    return values * torch.exp2(scales.double() - 127).repeat_interleave(32, -1)


def torch_route_sort(logits: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, ...]:
    scores = logits[0].sigmoid()
    ids = (scores + bias).topk(TOPK).indices
    picked = scores[ids]
    weights = picked / picked.sum()
    experts, slots = ids.sort()
    entries = torch.full((TOPK, 32), TOPK << 24 | 1, dtype=torch.int32, device="cuda")
    entry_weights = torch.zeros(TOPK, 32, device="cuda")
    entries[:, 0], entry_weights[:, 0] = slots << 24, weights[slots]
    return weights, ids.int(), entries, entry_weights, experts.int()


def main() -> None:
    torch.manual_seed(0)
    (w1, s1), (w2, s2) = random_mxfp4(2 * INNER, WIDTH), random_mxfp4(WIDTH, INNER)
    x, logits = torch.randn(1, WIDTH).bfloat16().cuda(), torch.randn(CALLS, 1, EXPERTS).cuda()
    bias = (torch.randn(EXPERTS) / 100).bfloat16().cuda()
    shuffled = [kernels.shuffle_weight(w.view(torch.float4_e2m1fn_x2)) for w in (w1, w2)]
    shuffled += [kernels.e8m0_shuffle(s.flatten(0, 1)).view(torch.float8_e8m0fnu) for s in (s1, s2)]

    scores = logits[-1, 0].double().sigmoid()
    ids = (scores + bias).topk(TOPK).indices
    gate, up = (values_of(w1[ids], s1[ids]) @ x[0].double()).chunk(2, -1)
    hidden = (4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()).bfloat16()
    expected = scores[ids] / scores[ids].sum() @ (values_of(w2[ids], s2[ids]) @ hidden.double()[..., None])[..., 0]

    def fused(i: int) -> torch.Tensor:
        request = kernels.KimiK3MXFP4ExpertRequest(x, logits[i], bias, *shuffled)
        return kernels.kimi_k3_mxfp4_expert_handoff(request).expert_output

    def unfused(i: int) -> torch.Tensor:
        weights, ids, *_ = torch_route_sort(logits[i], bias)
        return kernels.kimi_k3_mxfp4_expert_stages(x, weights[None], ids[None], *shuffled)

    def time_routing(name: str, call: Call) -> None:
        time, outputs = microseconds(call, CALLS)
        assert torch.equal(outputs[1].flatten().long(), ids), name
        record("One token", "Route-sort", name, time)

    def time_handoff(name: str, call: Call) -> None:
        time, out = microseconds(call, CALLS)
        assert (error := relative_error(out[0], expected)) < 4e-3, (name, error)
        record("One token", "Handoff", name, time)

    time_routing("flydsl", lambda i: kernels.kimi_k3_b1_route_sort(logits[i], bias, model_dim=WIDTH))
    time_handoff("flydsl", fused)
    with optional("Triton"):
        import triton_batch1 as baseline

        warps = fastest(baseline.ROUTE_SETTINGS, lambda warps: lambda i: baseline.route_sort(logits[i], bias, warps))
        weights, routes = zip(*(baseline.route_sort(row, bias, warps) for row in logits))
        first = fastest(baseline.GATE_UP_SETTINGS, lambda s: lambda i: baseline.gate_up(x, routes[i], w1, s1, s))
        second = fastest(
            baseline.DOWN_SETTINGS, lambda s: lambda i: baseline.down(hidden, routes[i], weights[i], w2, s2, s)
        )

        def in_triton(i: int) -> torch.Tensor:
            weights, ids = baseline.route_sort(logits[i], bias, warps)
            return baseline.down(baseline.gate_up(x, ids, w1, s1, first), ids, weights, w2, s2, second)

        time_routing("Triton", lambda i: baseline.route_sort(logits[i], bias, warps))
        time_handoff("Triton", in_triton)
    time_routing("torch routing", lambda i: torch_route_sort(logits[i], bias))
    time_handoff("torch routing", unfused)
    size = sum(tensor[:TOPK].numel() for tensor in (w1, s1, w2, s2))
    record("One token", "Handoff", "Reading the weights", read_floor(size, CALLS))


if __name__ == "__main__":
    main()
