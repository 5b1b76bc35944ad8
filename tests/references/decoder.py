"""A random checkpoint of Kimi-K3's decoder, and a plain model of it in float64, which folds no matrix into another."""

import torch

from references import attention, kimi_k3, layer as moe

DIM = 128


def _matrix(rows, depth, device):
    return (torch.randn(rows, depth, device=device) / depth**0.5).bfloat16()


def _gamma(size, device):
    return (torch.rand(size, device=device) + 0.5).bfloat16()


def random_attention(config, has_mla, device="cpu"):
    hidden = config.moe.hidden_dim
    heads = config.num_heads
    width = heads * DIM
    rank = config.q_lora_rank
    shapes = {"g_proj": (width, hidden), "o_proj": (hidden, width)}
    if has_mla:
        shapes |= {"q_a_proj": (rank, hidden), "q_b_proj": (heads * 192, rank)}
        shapes |= {"kv_a_proj_with_mqa": (576, hidden), "kv_b_proj": (2 * width, 512)}
        state = {"q_a_layernorm.weight": _gamma(rank, device), "kv_a_layernorm.weight": _gamma(512, device)}
    else:
        shapes |= {f"{name}_proj": (width, hidden) for name in "qkv"}
        shapes |= {"f_a_proj": (DIM, hidden), "f_b_proj": (width, DIM), "b_proj": (heads, hidden)}
        state = {f"{name}_conv1d.weight": _matrix(width, 4, device)[:, None] for name in "qkv"}
        state["A_log"] = torch.randn(DIM, device=device) / 2
        state["dt_bias"] = torch.randn(width, device=device) - 3
        state["o_norm.weight"] = _gamma(DIM, device)
    return state | {f"{name}.weight": _matrix(*shape, device) for name, shape in shapes.items()}


def _random_mix(stem, norm, hidden, device):
    weights = _matrix(1, hidden, device), _gamma(hidden, device), _gamma(hidden, device)
    return dict(zip((f"{stem}_res_proj.weight", f"{stem}_res_norm.weight", f"{norm}.weight"), weights))


def random_checkpoint(config, device="cpu", experts=None):
    """`experts` is one mixture-of-experts layer's checkpoint, for all the layers to share."""
    hidden = config.moe.hidden_dim
    inner = config.dense_intermediate_dim
    state = _random_mix("model.output_attn", "model.norm", hidden, device)
    state["model.embed_tokens.weight"] = _matrix(config.vocab_size, hidden, device) * hidden**0.5
    state["lm_head.weight"] = _matrix(config.vocab_size, hidden, device)
    for index in range(config.num_layers):
        own = _random_mix("self_attention", "input_layernorm", hidden, device)
        own |= _random_mix("mlp", "post_attention_layernorm", hidden, device)
        own |= _under("self_attn.", random_attention(config, config.has_mla(index), device))
        if index:
            own |= _under("block_sparse_moe.", experts or moe.random_checkpoint(config.moe, device))
        else:
            own |= {f"mlp.{name}_proj.weight": _matrix(inner, hidden, device) for name in ("gate", "up")}
            own["mlp.down_proj.weight"] = _matrix(hidden, inner, device)
        state |= _under(f"model.layers.{index}.", own)
    return state


def _under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def within(prefix, state):
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _linear(state, name, x):
    return x @ state[f"{name}.weight"].double().T


def delta_attention(config, state, x, cache):
    """`cache` is a dict, which starts empty."""
    heads = config.num_heads
    cache.setdefault("window", x.new_zeros(len(x), 3 * heads * DIM, 3))
    cache.setdefault("state", x.new_zeros(len(x), heads, DIM, DIM))
    qkv = torch.cat([_linear(state, f"{name}_proj", x) for name in "qkv"], 1)
    taps = torch.cat([state[f"{name}_conv1d.weight"][:, 0] for name in "qkv"])
    forgetting = _linear(state, "f_a_proj", x), state["f_b_proj.weight"], _linear(state, "b_proj", x)
    rest = state["A_log"], state["dt_bias"], cache["state"]
    core, cache["window"], cache["state"] = attention.kda(
        qkv, taps, cache["window"], *forgetting, *rest, lower_bound=config.gate_lower_bound
    )
    gated = attention.gated_norm(core, _linear(state, "g_proj", x), state["o_norm.weight"])
    return _linear(state, "o_proj", gated.flatten(1))


def latent_attention(config, state, x, cache):
    heads = config.num_heads
    q_a = attention.rms_norm(_linear(state, "q_a_proj", x), state["q_a_layernorm.weight"])
    q = _linear(state, "q_b_proj", q_a).view(len(x), heads, 192)
    latent, rest = _linear(state, "kv_a_proj_with_mqa", x).split([512, 64], 1)
    row = torch.cat([attention.rms_norm(latent, state["kv_a_layernorm.weight"]), rest], 1)[:, None]
    rows = cache["rows"] = torch.cat([cache.get("rows", row[:, :0]), row], 1)
    keys, values = _linear(state, "kv_b_proj", rows[..., :512]).unflatten(2, (heads, 2, DIM)).unbind(3)
    keys = torch.cat([keys, rows[:, :, None, 512:].expand(-1, -1, heads, -1)], -1)
    weights = (torch.einsum("thd,tnhd->thn", q, keys) * 192**-0.5).softmax(-1)
    attended = torch.einsum("thn,tnhd->thd", weights, values).flatten(1)
    return _linear(state, "o_proj", attended * _linear(state, "g_proj", x).sigmoid())


def _mix(state, stem, norm, candidates):
    mixed = attention.mix(torch.stack(candidates), state[f"{stem}_res_proj.weight"], state[f"{stem}_res_norm.weight"])
    return attention.rms_norm(mixed, state[f"{norm}.weight"])


def step(config, state, tokens, caches):
    """The logits of sequences that all have one length. `caches` has a dict for each layer."""
    total = state["model.embed_tokens.weight"][tokens].double()
    snapshots = []
    for index, cache in enumerate(caches):
        own = within(f"model.layers.{index}.", state)
        x = _mix(own, "self_attention", "input_layernorm", [*snapshots, total])
        if index % config.snapshot_period == 0:
            snapshots.append(total)
            total = 0
        attend = latent_attention if config.has_mla(index) else delta_attention
        total = total + attend(config, within("self_attn.", own), x, cache)
        x = _mix(own, "mlp", "post_attention_layernorm", [*snapshots, total])
        if index:
            total = moe.layer(config.moe, within("block_sparse_moe.", own), x, total)
        else:
            betas = config.moe.situ_beta, config.moe.situ_linear_beta
            hidden = kimi_k3.situ(_linear(own, "mlp.gate_proj", x), _linear(own, "mlp.up_proj", x), *betas)
            total = total + _linear(own, "mlp.down_proj", hidden)
    return _linear(state, "lm_head", _mix(state, "model.output_attn", "model.norm", [*snapshots, total]))
