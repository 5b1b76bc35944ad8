"""Kimi-K3's decoder in torch, with the Triton experts. It takes the dense weights of flydsl's, stacked as they are."""

import torch
from references.kimi_k3 import situ
from torch.nn import functional

from baselines import experts as triton_experts

DIM = 128
EPS = 1e-5


def _norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), EPS)


def _mix(candidates: list[torch.Tensor], weights: torch.Tensor) -> torch.Tensor:
    query, query_norm, norm = weights
    stacked = torch.stack(candidates).float()
    scores = _norm(stacked, query_norm) @ query.float()
    return _norm((scores.softmax(0)[..., None] * stacked).sum(0).bfloat16(), norm)


def _delta_attention(layer, x: torch.Tensor, cache) -> torch.Tensor:
    """Sequence t has slot t."""
    inputs, state = cache
    heads = state.shape[1]
    projected = x @ layer.stacked.T
    qkv, gate, f_a, beta = projected[:, : heads * (4 * DIM + 1) + DIM].split(
        [3 * heads * DIM, heads * DIM, DIM, heads], 1
    )
    window = torch.cat([inputs, qkv[..., None]], -1)
    inputs.copy_(window[..., 1:])
    q, k, v = functional.silu((window.float() * layer.conv).sum(-1)).view(len(x), 3, heads, DIM, 1).unbind(1)
    q, k = (functional.normalize(each, dim=2) for each in (q, k))
    forget = (f_a @ layer.f_b.T + layer.forget_bias).view(len(x), heads, 1, DIM)
    state *= (layer.config.gate_lower_bound * (layer.a_log.exp()[:, None, None] * forget).sigmoid()).exp()
    state.addcmul_(beta.sigmoid()[..., None, None] * (v - state @ k), k.mT)
    out = _norm((state @ q)[..., 0] * DIM**-0.5, layer.norm).flatten(1) * gate.sigmoid()
    return out.bfloat16() @ layer.output.T


def _latent_attention(layer, x: torch.Tensor, cache) -> torch.Tensor:
    """Each sequence has an equal run of the pages, which it fills."""
    rows = cache[0].view(len(x), -1, 576)
    rank = layer.config.q_lora_rank
    heads = len(layer.kv_b)
    q_a, latent, rest, gate = (x @ layer.stacked.T).split([rank, 512, 64, heads * DIM], 1)
    rows[:, -1] = torch.cat([_norm(latent, layer.norms[rank:]), rest], 1)
    q = (_norm(q_a, layer.norms[:rank]) @ layer.q_b.T).view(len(x), heads, 192)
    q = torch.cat([torch.einsum("thd,hdl->thl", q[..., :DIM], layer.kv_b[:, 0]), q[..., DIM:]], -1)
    attended = (q @ rows.mT * 192**-0.5).softmax(-1) @ rows[..., :512]
    return (torch.einsum("thl,hdl->thd", attended, layer.kv_b[:, 1]).flatten(1) * gate.sigmoid()) @ layer.output.T


def _mlp(gate_up: torch.Tensor, down: torch.Tensor, config) -> torch.Tensor:
    return situ(gate_up[:, ::2], gate_up[:, 1::2], config.situ_beta, config.situ_linear_beta).bfloat16() @ down.T


def _moe(layer, x: torch.Tensor, experts) -> torch.Tensor:
    config = layer.config
    widths = [2 * config.shared_intermediate_dim, config.latent_dim, config.num_experts]
    gate_up, latent, logits = (x @ layer.stacked.T).split(widths, 1)
    scores = logits.float().sigmoid()
    ids = (scores + layer.router_bias).topk(config.topk).indices
    weights = functional.normalize(scores.gather(1, ids), p=1) * config.routed_scale
    routed = triton_experts.experts(*experts, (latent.contiguous(), weights, ids.int()))
    return torch.addmm(_mlp(gate_up, layer.shared_down, config), _norm(routed, layer.norm_weight), layer.latent_up.T)


def step(decoder, tokens: torch.Tensor, caches, experts) -> torch.Tensor:
    """`experts` is Triton's layer, which serves for all, and its setting."""
    config = decoder.config
    total = decoder.embeddings[tokens]
    snapshots = []
    for index, (layer, cache) in enumerate(zip(decoder.layers, caches.layers)):
        x = _mix([*snapshots, total], layer.attention_mix)
        if index % config.snapshot_period == 0:
            snapshots.append(total)
            total = 0
        attend = _latent_attention if config.has_mla(index) else _delta_attention
        total = total + attend(layer.self_attn, x, cache)
        x = _mix([*snapshots, total], layer.mlp_mix)
        if layer.mlp:
            total = total + _mlp(x @ layer.mlp.stacked.T, layer.mlp.down, config.moe)
        else:
            total = total + _moe(layer.block_sparse_moe, x, experts)
    return (_mix([*snapshots, total], decoder.output_mix) @ decoder.head.T).float()
