"""One rank's decode step through Kimi-K3's 92 MoE layers in one graph, with the fast paths on and rolled back.

The shapes are those of one rank in eight under tensor parallelism. Attention and the collectives are left out.
"""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
from figures import record
from timing import microseconds, relative_error

from flydsl import kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import layer as layer_reference

CONFIG = kernels.KimiK3MoEConfig(intermediate_dim=3072 // 8, shared_intermediate_dim=6144 // 8)
LAYERS = 92
TOKENS = 1, 2, 4, 8, 16
SPARE_BYTES = 4 << 30  # for activations, graphs and the reference
FAST_PATHS = "direct_experts,direct_order,atomic_reduction,fused_route_sort,fused_latent,tuning_tables,dependent_launch"


def as_many_as_fit(state):
    """Copies of one layer. Each call has inputs of its own, and so picks experts of its own."""
    layers = [kernels.KimiK3MoE(CONFIG, device="cuda")]
    layers[0].load_state_dict(state)
    torch.cuda.empty_cache()
    size = sum(buffer.nbytes for buffer in layers[0].buffers())
    count = min((torch.cuda.mem_get_info()[0] - SPARE_BYTES) // size, LAYERS - 1)
    return layers + [copy.deepcopy(layers[0]) for _ in range(count)]


def measure(state, layers, tokens):
    hidden_states = torch.randn(LAYERS, tokens, CONFIG.hidden_dim, device="cuda").bfloat16()
    # The residual is zero in the last layer, which is checked, so that it cannot hide that layer's error.
    zeros = torch.zeros_like(hidden_states[0])
    outputs = [zeros]

    def layer(index):
        residual = zeros if index == LAYERS - 1 else outputs[-1]
        outputs.append(layers[index % len(layers)](hidden_states[index], residual))
        return outputs[-1]

    time, out = microseconds(layer, LAYERS, replays=9)
    error = relative_error(out[-2:], layer_reference.layer(CONFIG, state, hidden_states[-1, -2:], zeros[-2:]))
    assert error < 1e-2, f"an error of {error}"
    rows = {"A layer": time, "A step": time * LAYERS, "A token": time * LAYERS / tokens}
    for row, value in ({"A token, rolled back": rows["A token"]} if os.environ.get("FLYDSL_DISABLE") else rows).items():
        record(f"{LAYERS} layers: tokens", row, tokens, value)


def main():
    torch.manual_seed(0)
    state = layer_reference.random_checkpoint(CONFIG, "cuda")
    layers = as_many_as_fit(state)
    print(f"{len(layers)} sets of weights")
    for tokens in TOKENS:
        measure(state, layers, tokens)


if __name__ == "__main__":
    if sys.argv[1:] == ["--once"]:
        main()
    else:  # a process reads FLYDSL_DISABLE as it first launches each kernel
        for names in ("", FAST_PATHS):
            subprocess.run([sys.executable, __file__, "--once"], env=os.environ | {"FLYDSL_DISABLE": names}, check=True)
