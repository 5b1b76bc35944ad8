"""Float64 references, written from the operators' formulas with none of the compiler."""

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def fp4_values(packed):
    packed = packed.view(torch.uint8)
    return FP4.to(packed.device)[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def e8m0_values(scales):
    codes = scales.view(torch.uint8).double()
    return torch.where(codes == 255, torch.nan, torch.exp2(codes - 127))


def dequantize(packed, scales):
    return fp4_values(packed) * e8m0_values(scales).repeat_interleave(32, -1)


def layout_w(weights):
    """Moves byte (n, j) of each matrix to its offset in layout W."""
    rows, size = weights.shape[-2:]
    n, j = torch.arange(rows, device=weights.device)[:, None], torch.arange(size, device=weights.device)
    offsets = n // 16 * 16 * size + j // 16 * 256 + n % 16 * 16 + j % 16
    return weights.flatten(-2)[..., offsets.flatten().argsort()].view(weights.shape)


def layout_s(scales, padding=0xFF):
    """[..., rows, groups] in layout S, with the groups padded to a multiple of 8."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 8), value=padding)
    rows, size = padded.shape[-2:]
    r, c = torch.arange(rows, device=scales.device)[:, None], torch.arange(size, device=scales.device)
    offsets = r // 32 * 32 * size + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    return padded.flatten(-2)[..., offsets.flatten().argsort()].view(padded.shape)


def route(logits, bias, topk=16):
    scores = logits.double().sigmoid()
    ids = (scores + bias.double()).sort(descending=True, stable=True).indices[..., :topk]
    picked = scores.gather(-1, ids)
    return picked / picked.sum(-1, keepdim=True), ids


def situ(gate, up, beta=4.0, linear_beta=25.0):
    return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()


def experts(x, route_weights, w1, w1_scale, w2, w2_scale):
    """One token. The weights are plain, and already gathered: one expert for each route."""
    total = 0
    for index, weight in enumerate(route_weights.double()):
        hidden = situ(*(dequantize(w1[index], w1_scale[index]) @ x.double()).chunk(2)).bfloat16().double()
        total = total + weight * (dequantize(w2[index], w2_scale[index]) @ hidden)
    return total
