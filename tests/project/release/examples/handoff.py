"""Kimi-K3's routed experts for one token, at full size, checked against float64. `make demo` runs this."""

import logging
import sys
import time

import torch

import flydsl as fly
from flydsl import kernels

EXPERTS, TOPK, WIDTH, INNER = 896, 16, 3584, 384
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_matrices(ids: torch.Tensor, rows: int, depth: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Preshuffled weights and scales for every expert, and the values of those in `ids`, the only ones filled."""
    codes = torch.randint(0, 256, (TOPK, rows, depth // 2), dtype=torch.uint8, device=ids.device)
    exponents = torch.randint(118, 123, (TOPK, rows, depth // 32), dtype=torch.uint8, device=ids.device)
    shuffled_scales = kernels.shuffle_scale_a16w4(exponents.flatten(0, 1), TOPK).view(TOPK, rows, -1)
    weights, scales = codes.new_empty(EXPERTS, *codes.shape[1:]), codes.new_empty(EXPERTS, *shuffled_scales.shape[1:])
    weights[ids], scales[ids] = kernels.shuffle_weight(codes), shuffled_scales

    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    values = torch.tensor(FP4_VALUES, device=ids.device)[nibbles.int()].unflatten(-1, (-1, 32))
    values = (values * torch.exp2(exponents - 127.0)[..., None]).flatten(-2)
    return weights.view(torch.float4_e2m1fn_x2), scales.flatten(0, 1).view(torch.float8_e8m0fnu), values


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU, emulated"
    print(f"Target {fly.target_of(device)}, on {place}")

    torch.manual_seed(0)
    x, logits = torch.randn(1, WIDTH, device=device).bfloat16(), torch.randn(1, EXPERTS, device=device)
    bias = (torch.randn(EXPERTS, device=device) / 100).bfloat16()
    scores = logits[0].double().sigmoid()
    ids = (scores + bias).topk(TOPK).indices
    w1, w1_scale, w1_values = random_matrices(ids, 2 * INNER, WIDTH)
    w2, w2_scale, w2_values = random_matrices(ids, WIDTH, INNER)

    layout = kernels.KimiK3MXFP4W13Layout.GATE_UP_SEPARATED_PRESHUFFLED
    request = kernels.KimiK3MXFP4ExpertRequest(x, logits, bias, w1, w2, w1_scale, w2_scale, w13_layout=layout)
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("flydsl").setLevel(logging.DEBUG)  # each compilation, and each hit in the cache
    print("First call:")
    start = time.perf_counter()
    result = kernels.kimi_k3_mxfp4_expert_handoff(request)
    print(f"  {time.perf_counter() - start:.2f} s in all")

    gate, up = (w1_values.double() @ x[0].double()).chunk(2, -1)
    hidden = (4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()).bfloat16().double()
    expected = scores[ids] / scores[ids].sum() @ (w2_values.double() @ hidden[..., None])[..., 0]
    error = ((result.expert_output[0] - expected).norm() / expected.norm()).item()
    print(f"Experts {result.expert_ids[0].tolist()}")
    print(f"Relative error against float64: {error:.1e}")
    if not (error < 4e-3 and torch.equal(result.expert_ids[0].long(), ids)):
        sys.exit("The result is wrong.")


if __name__ == "__main__":
    main()
