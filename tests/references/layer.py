"""A random checkpoint of Kimi-K3's layer, and the layer in float64."""

import torch

from references import kimi_k3 as reference


def random_checkpoint(config, device="cpu"):
    hidden = config.hidden_dim
    latent = config.latent_dim
    inner = config.intermediate_dim

    def dense(rows, depth):
        return (torch.randn(rows, depth, device=device) / depth**0.5).bfloat16()

    state = {
        "gate.weight": dense(config.num_experts, hidden),
        "gate.e_score_correction_bias": torch.randn(config.num_experts, device=device) / config.num_experts,
        "routed_expert_down_proj.weight": dense(latent, hidden),
        "routed_expert_norm.weight": (torch.rand(latent, device=device) + 0.5).bfloat16(),
        "routed_expert_up_proj.weight": dense(hidden, latent),
        "shared_experts.gate_proj.weight": dense(config.shared_intermediate_dim, hidden),
        "shared_experts.up_proj.weight": dense(config.shared_intermediate_dim, hidden),
        "shared_experts.down_proj.weight": dense(hidden, config.shared_intermediate_dim),
    }
    for name, rows, depth in (("w1", inner, latent), ("w3", inner, latent), ("w2", latent, inner)):
        least = 124 - depth.bit_length() // 2
        options = {"dtype": torch.uint8, "device": device}
        packed = torch.randint(0, 256, (config.num_experts, rows, depth // 2), **options)
        scales = torch.randint(least, least + 3, (config.num_experts, rows, depth // 32), **options)
        for expert, pair in enumerate(zip(packed, scales)):
            state[f"experts.{expert}.{name}.weight_packed"], state[f"experts.{expert}.{name}.weight_scale"] = pair
    return state


def layer(config, state, hidden_states, residual):
    def linear(name, x):
        if f"{name}.weight" in state:
            return x @ state[f"{name}.weight"].double().T
        return x @ reference.dequantize(state[f"{name}.weight_packed"], state[f"{name}.weight_scale"]).T

    def mlp(x, gate, up, down):
        return linear(down, reference.situ(linear(gate, x), linear(up, x), config.situ_beta, config.situ_linear_beta))

    h = hidden_states.double()
    weights, ids = reference.route(linear("gate", h), state["gate.e_score_correction_bias"], config.topk)
    x = linear("routed_expert_down_proj", h)
    routed = torch.zeros_like(x)
    for token, picks in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token] * config.routed_scale, picks):
            routed[token] += weight * mlp(x[token], *(f"experts.{expert}.{name}" for name in ("w1", "w3", "w2")))
    normalised = routed * (routed.square().mean(-1, keepdim=True) + config.eps).rsqrt()
    shared = mlp(h, *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")))
    return residual + linear("routed_expert_up_proj", normalised * state["routed_expert_norm.weight"]) + shared
