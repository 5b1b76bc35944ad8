"""Random MXFP4 experts, plain and as the kernels take them."""

import torch

from references import kimi_k3 as reference

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu


def random_experts(count, width=3584, inner=384, device="cpu"):
    """Plain w1, its scales, w2 and its scales."""
    shapes = [(2 * inner, width // 2), (2 * inner, width // 32), (width, inner // 2), (width, inner // 32)]
    ranges = [(0, 256), (118, 123)] * 2
    return [
        torch.randint(*span, (count, *shape), dtype=torch.uint8, device=device) for span, shape in zip(ranges, shapes)
    ]


def preshuffled(plain):
    w1, w1_scale, w2, w2_scale = plain
    return reference.layout_w(w1), reference.layout_w(w2), reference.layout_s(w1_scale), reference.layout_s(w2_scale)


def typed(w1, w2, w1_scale, w2_scale):
    return w1.view(FP4), w2.view(FP4), w1_scale.flatten(0, 1).view(E8M0), w2_scale.flatten(0, 1).view(E8M0)
