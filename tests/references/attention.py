"""KDA, MLA and the mix of residuals, in float64."""

import torch
from torch.nn import functional


def rms_norm(x, weight, eps=1e-5):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()


def kda(qkv, conv_weight, window, f_a, f_b_weight, beta, a_log, dt_bias, state, *, lower_bound=-5.0):
    """`window` and `state` have a slot for each token. Returns the result before its norm, and what they become."""
    tokens, heads, dim, _ = state.shape
    window = torch.cat([window, qkv[..., None].to(window.dtype)], -1)
    q, k, v = functional.silu((window.double() * conv_weight).sum(-1)).view(tokens, 3, heads, dim).unbind(1)
    q = q / (dim * (q.square().sum(-1, keepdim=True) + 1e-6)).sqrt()
    k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    forget = (f_a.double() @ f_b_weight.double().T + dt_bias).view(tokens, heads, dim)
    rate = a_log[:heads, None].double().exp()
    decay = -rate * functional.softplus(forget) if lower_bound is None else lower_bound * (rate * forget).sigmoid()
    state = state.double() * decay.exp()[:, :, None]
    error = v - torch.einsum("thij,thj->thi", state, k)
    state = state + torch.einsum("th,thi,thj->thij", beta.double().sigmoid(), error, k)
    return torch.einsum("thij,thj->thi", state, q), window[..., 1:], state


def gated_norm(x, gate, weight):
    return rms_norm(x, weight) * gate.double().view(x.shape).sigmoid()


def mla(q, cache, block_table, lengths, scale):
    outputs = []
    for query, pages, length in zip(q.double(), block_table, lengths.tolist()):
        rows = cache[pages[: -(-max(length, 0) // cache.shape[1])]].flatten(0, 1)[:length].double()
        outputs.append((query @ rows.T * scale).softmax(-1) @ rows[:, :512])
    return torch.stack(outputs)


def mix(candidates, res_weight, rms_weight):
    """Of [n, tokens, width]."""
    scores = (rms_norm(candidates, rms_weight) * res_weight.double()).sum(-1, keepdim=True)
    return (scores.softmax(0) * candidates.double()).sum(0)
