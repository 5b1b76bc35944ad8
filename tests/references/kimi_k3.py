"""Float64 references, written from the operators' formulas with none of the compiler."""

import torch

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP4_PAIRS = torch.stack([FP4.repeat(16), FP4.repeat_interleave(16)], -1)  # of each byte: its low nibble, then its high


def fp4_values(packed):
    codes = packed.view(torch.uint8).int()
    return torch.nn.functional.embedding(codes, FP4_PAIRS.to(packed.device)).flatten(-2)


def e8m0_values(scales):
    codes = scales.view(torch.uint8).double()
    return torch.where(codes == 255, torch.nan, torch.exp2(codes - 127))


def dequantize(packed, scales):
    groups = fp4_values(packed).unflatten(-1, (-1, 32))
    return groups.mul_(e8m0_values(scales)[..., None]).flatten(-2)


def layout_w(weights):
    """Moves byte (n, j) of each matrix to its offset in layout W."""
    rows, size = weights.shape[-2:]
    n = torch.arange(rows, device=weights.device)[:, None]
    j = torch.arange(size, device=weights.device)
    offsets = n // 16 * 16 * size + j // 16 * 256 + n % 16 * 16 + j % 16
    return weights.flatten(-2)[..., offsets.flatten().argsort()].view(weights.shape)


def layout_s(scales, padding=0xFF):
    """[..., rows, groups] in layout S, with the groups padded to a multiple of 8."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 8), value=padding)
    rows, size = padded.shape[-2:]
    r = torch.arange(rows, device=scales.device)[:, None]
    c = torch.arange(size, device=scales.device)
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


def experts_in_mxfp8(x, route_weights, w1, w1_scale, w2, w2_scale, dtype):
    """The same, with the inputs of both projections quantised."""
    x = through_mxfp8(x, dtype, "fit")
    total = 0
    for index, weight in enumerate(route_weights.double()):
        hidden = situ(*(dequantize(w1[index], w1_scale[index]) @ x).chunk(2))
        total = total + weight * (dequantize(w2[index], w2_scale[index]) @ through_mxfp8(hidden, dtype, "nearest"))
    return total


def silu(gate, up, limit=torch.inf):
    gate = gate.clamp(max=limit)
    return gate * gate.sigmoid() * up.clamp(-limit, limit)


def swiglu(gate, up, alpha=1.702, limit=7.0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def through_fp8_blocks(x, dtype):
    """Each 128 along a row, quantised with an f32 scale and expanded again."""
    blocks = x.float().unflatten(-1, (-1, 128))
    largest = torch.finfo(dtype).max
    scales = (blocks.abs().amax(-1, keepdim=True).double() / largest).float()
    scales = torch.where(scales == 0, 1, scales)
    return ((blocks / scales).clamp(-largest, largest).to(dtype).double() * scales).flatten(-2)


def through_mxfp8(x, dtype, rule):
    """Each 32 along a row, quantised with a power of two by aiter's rule "fit" or "nearest" and expanded again."""
    groups = x.double().unflatten(-1, (-1, 32))
    largest = torch.finfo(dtype).max
    top = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    if rule == "fit":
        scales = (top / largest).log2().ceil().exp2()
    else:
        scales = ((top / 1.5).log2().floor() + 1 - (8 if largest == 448 else 7)).exp2()
    return ((groups / scales).clamp(-largest, largest).float().to(dtype).double() * scales).flatten(-2)


def expert_matrix(weights, scales):
    """One expert's plain weights in any format."""
    if scales is None:
        return weights.double()
    if weights.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        return weights.double() * scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return dequantize(weights, scales)


def moe(x, weights, ids, activation, w1, w2, w1_scale=None, w2_scale=None, w1_bias=None, w2_bias=None, fp8=None):
    """`fp8` is the type to which the inputs of both products are quantised."""

    def product(inputs, matrices, scales, bias, expert):
        inputs = through_fp8_blocks(inputs, fp8) if fp8 else inputs.double()
        result = inputs @ expert_matrix(matrices[expert], None if scales is None else scales[expert]).T
        return result if bias is None else result + bias[expert].double()

    total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in (number for number in ids.unique().tolist() if 0 <= number < len(w1)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        hidden = activation(*product(x[tokens], w1, w1_scale, w1_bias, expert).chunk(2, -1)).to(x.dtype)
        total.index_add_(0, tokens, product(hidden, w2, w2_scale, w2_bias, expert) * weights[tokens, choices, None])
    return total


def latent_projection(x, weight, prefix, shared, gamma=None, eps=None):
    y = x.double()
    if gamma is not None:
        y = (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * gamma.double()).to(x.dtype).double()
    return (y @ weight.double().T).to(x.dtype).double() + prefix.double() + shared.double()
