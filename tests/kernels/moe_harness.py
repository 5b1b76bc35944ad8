"""What the tests of `fused_moe` share: random experts and routes, and a call that is checked against float64."""

import pytest
import torch
from harness import poisoned, relative_error, to_device
from references import kimi_k3 as reference

from flydsl.kernels import fused_moe, prepare_experts

FP8 = torch.float8_e4m3fn


def case(*values, sweep_unless_on):
    return pytest.param(*values, marks=pytest.mark.sweep_unless_on(*sweep_unless_on))


def checkpoint(form, experts=5, width=256, inner=128, biases=False):
    made = {}
    for name, rows, depth in (("w1", 2 * inner, width), ("w2", width, inner)):
        if form == "mxfp4":
            made[name] = torch.randint(0, 256, (experts, rows, depth // 2), dtype=torch.uint8)
            made[f"{name}_scale"] = torch.randint(120, 124, (experts, rows, depth // 32), dtype=torch.uint8)
        elif form == "fp8":
            made[name] = (torch.randn(experts, rows, depth) * 60).clamp(-448, 448).to(FP8)
            made[f"{name}_scale"] = (torch.rand(experts, rows // 128, depth // 128) + 0.5) / 60 / depth**0.5
        else:
            made[name] = (torch.randn(experts, rows, depth) / depth**0.5).bfloat16()
        if biases:
            made[f"{name}_bias"] = torch.randn(experts, rows).bfloat16()
    return made


def routing(tokens, experts=5, topk=2):
    return torch.rand(tokens, topk) + 0.1, torch.rand(tokens, experts).topk(topk).indices.int()


def prepared(weights, device="cpu", **options):
    return prepare_experts(**{name: to_device(tensor, device) for name, tensor in weights.items()}, **options)


def fp8_tolerance(device):
    """An activation on the edge between two FP8 values may round either way, and Hopper's short sums move more over it.

    Leaving the quantisation out altogether would differ by 4e-2.
    """
    return 1.2e-2 if device.type == "cuda" else 8e-3


def check(experts, weights, x, route_weights, ids, activation="silu", formula=reference.silu, local=None, **options):
    device = experts.w1.device
    narrow = experts.w1.dtype if experts.format == "fp8" else None
    expected = reference.moe(x, route_weights, ids if local is None else local, formula, **weights, fp8=narrow)
    out = poisoned(x.shape, x.dtype, device)
    given = to_device(x, device), experts, to_device(route_weights, device), to_device(ids, device)
    assert fused_moe(*given, activation=activation, out=out, **options) is out
    assert relative_error(out, expected) < (fp8_tolerance(device) if narrow else 4e-3)
    return out
