"""Generates from a small Kimi-K3 with random weights, for two sequences at once, on a GPU or the emulator."""

import torch

from flydsl import kernels

MOE = kernels.KimiK3MoEConfig(
    hidden_dim=192, latent_dim=128, num_experts=2, topk=2, intermediate_dim=64, shared_intermediate_dim=64
)
CONFIG = kernels.KimiK3Config(
    moe=MOE, vocab_size=80, num_layers=2, num_heads=2, q_lora_rank=64, dense_intermediate_dim=64
)
PAGE = 2  # rows
NEW_TOKENS = 2


def random_decoder(device: str) -> kernels.KimiK3Decoder:
    """A real one would call `load_state_dict` on its checkpoint."""
    decoder = kernels.KimiK3Decoder(CONFIG, device=device)
    for name, weights in decoder.named_buffers():
        if weights.is_floating_point():
            weights.normal_(std=weights.shape[-1] ** -0.5)
        elif weights.dtype is torch.uint8:
            weights.random_(120, 123) if name.endswith("scale") else weights.random_()
    return decoder


def generate(decoder: kernels.KimiK3Decoder, prompts: torch.Tensor) -> torch.Tensor:
    """Takes the likeliest token each time. The prompts have one length."""
    batch, prompt_length = prompts.shape
    length = prompt_length + NEW_TOKENS
    pages = -(-length // PAGE)  # for each sequence
    caches = decoder.new_caches(batch, batch * pages, PAGE)
    slots = torch.arange(batch, dtype=torch.int32, device=prompts.device)
    block_table = torch.arange(batch * pages, dtype=torch.int32, device=prompts.device).view(batch, pages)
    tokens = list(prompts.T.contiguous())
    for seen in range(1, length):
        logits = decoder(tokens[seen - 1], caches, slots, block_table, torch.full_like(slots, seen))
        if seen >= prompt_length:
            tokens.append(logits.argmax(1))
    return torch.stack(tokens, 1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    decoder = random_decoder(device)
    prompts = torch.tensor([[3, 14], [15, 9]], device=device)
    generated = generate(decoder, prompts)
    print(f"generated {generated.tolist()} on {device}")
    assert torch.equal(generate(decoder, prompts.flip(0)), generated.flip(0))  # whatever their places in the caches
