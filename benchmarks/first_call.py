"""Prints the seconds from after `import torch` to the first handoff's result, and the process's peak memory in GB."""

import resource
import sys
import time

import torch

LAYOUT = "gate_up_separated_preshuffled"


def handoff_tensors(device: str) -> list[torch.Tensor]:
    """On the CPU the weights stay untouched, and so take no memory."""

    def random(dtype: torch.dtype, low: int, high: int, *shape: int) -> torch.Tensor:
        raw = torch.empty(shape, dtype=torch.uint8, device=device)
        return (raw if device == "cpu" else raw.random_(low, high)).view(dtype)

    inputs = torch.randn(1, 3584).bfloat16(), torch.randn(1, 896), torch.zeros(896).bfloat16()
    weights = (random(torch.float4_e2m1fn_x2, 0, 256, 896, *shape) for shape in ((768, 1792), (3584, 192)))
    scales = (random(torch.float8_e8m0fnu, 118, 123, *shape) for shape in ((688128, 112), (3211264, 16)))
    tensors = [*(tensor.to(device) for tensor in inputs), *weights, *scales]
    if device != "cpu":
        torch.cuda.synchronize()
    return tensors


if __name__ == "__main__":
    tensors = handoff_tensors(sys.argv[1])
    start = time.perf_counter()
    from flydsl import kernels

    request = kernels.KimiK3MXFP4ExpertRequest(*tensors, w13_layout=LAYOUT)
    kernels.kimi_k3_mxfp4_expert_handoff(request).expert_output.cpu()
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
