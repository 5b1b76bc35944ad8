"""A small Kimi-K3 layer, shared by tensor and then by expert parallelism, against the same layer on one rank.

    torchrun --standalone --nproc-per-node 2 examples/kimi_k3_layer.py

Each rank takes a GPU if there are enough, and the emulator otherwise. With plain `python` there is one rank.
"""

import os

import torch
import torch.distributed as dist

from flydsl import kernels

HIDDEN, LATENT, EXPERTS, INNER, SHARED = 192, 128, 8, 256, 64
CONFIG = kernels.KimiK3MoEConfig(
    hidden_dim=HIDDEN,
    latent_dim=LATENT,
    num_experts=EXPERTS,
    topk=2,
    intermediate_dim=INNER,
    shared_intermediate_dim=SHARED,
)


def random_checkpoint() -> dict[str, torch.Tensor]:
    def matrix(rows: int, depth: int) -> torch.Tensor:
        return (torch.randn(rows, depth) / depth**0.5).bfloat16()

    state = {
        "gate.weight": matrix(EXPERTS, HIDDEN),
        "gate.e_score_correction_bias": torch.randn(EXPERTS) / 20,
        "routed_expert_down_proj.weight": matrix(LATENT, HIDDEN),
        "routed_expert_norm.weight": (torch.rand(LATENT) + 0.5).bfloat16(),
        "routed_expert_up_proj.weight": matrix(HIDDEN, LATENT),
        "shared_experts.gate_proj.weight": matrix(SHARED, HIDDEN),
        "shared_experts.up_proj.weight": matrix(SHARED, HIDDEN),
        "shared_experts.down_proj.weight": matrix(HIDDEN, SHARED),
    }
    for expert in range(EXPERTS):
        for name, rows, depth in (("w1", INNER, LATENT), ("w3", INNER, LATENT), ("w2", LATENT, INNER)):
            state[f"experts.{expert}.{name}.weight_packed"] = torch.randint(0, 256, (rows, depth // 2)).byte()
            state[f"experts.{expert}.{name}.weight_scale"] = torch.randint(120, 123, (rows, depth // 32)).byte()
    return state


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)  # every rank makes the same checkpoint, and the same inputs
    state, inputs = random_checkpoint(), torch.randn(2, 3, HIDDEN).bfloat16().to(device)

    whole = kernels.KimiK3MoE(CONFIG, device=device)
    whole.load_state_dict(state)
    expected = whole(*inputs).float()
    for parallel in ("tensor", "expert"):
        layer = kernels.KimiK3MoE(CONFIG, group=dist.group.WORLD, parallel=parallel, device=device)
        layer.load_state_dict(state)
        error = (layer(*inputs) - expected).norm() / expected.norm()
        print(f"rank {layer.rank} of {layer.ranks}, by {parallel}: differs from one rank by {error:.1e}")
        assert error < 1e-2
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
