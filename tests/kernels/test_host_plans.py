"""Each operator serves a new token count from a plan, which launches what its host code would."""

import subprocess
import sys

import pytest
import torch
from harness import with_helpers

import flydsl as fly
from flydsl import kernels
from flydsl.runtime.calls import dry_run

EXPERTS, TOPK, WIDTH, INNER = 32, 4, 256, 128
# A plan may be for odd or even counts only, so each stretch is long enough to need few for its length.
COUNTS = [*range(700, 740), *range(2100, 2140)]


def random_experts(form, device="cpu"):
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    w1, w2 = (torch.randn(shape, device=device) / 16 for shape in shapes)
    if form == "bf16":
        return kernels.prepare_experts(w1.bfloat16(), w2.bfloat16())
    if form == "fp8":
        scales = [torch.ones(EXPERTS, rows // 128, depth // 128, device=device) for _, rows, depth in shapes]
        return kernels.prepare_experts(w1.to(torch.float8_e4m3fn), w2.to(torch.float8_e4m3fn), *scales)
    (w1, w1_scale), (w2, w2_scale) = map(kernels.mxfp4_quantize, (w1, w2))
    return kernels.prepare_experts(w1, w2, w1_scale, w2_scale)


def routed(tokens, device="cpu"):
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOPK)
    return torch.randn(tokens, WIDTH, device=device).bfloat16(), weights, ids.int()


def calls():
    """For each operator, a function from a token count to the call."""

    def moe(experts, options=lambda x, weights, ids: {}):
        def call(tokens):
            x, weights, ids = routed(tokens)
            return kernels.fused_moe, (x, experts, weights, ids), {"activation": "silu", **options(x, weights, ids)}

        return call

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    def integers(*shape):
        return torch.empty(shape, dtype=torch.int32)

    def presorted(x, weights, ids):
        return {"sorting": kernels.moe_sorting(ids, weights, EXPERTS, WIDTH, x.dtype), "block_size": 32}

    bf16, fp8, mxfp4 = map(random_experts, ("bf16", "fp8", "mxfp4"))
    expert_map = integers(2 * EXPERTS)
    cache = torch.empty(4, 64, 584, dtype=torch.uint8)
    weight = half(512, WIDTH)
    config = kernels.KimiK3MoEConfig(
        hidden_dim=256, latent_dim=128, num_experts=16, topk=4, intermediate_dim=64, shared_intermediate_dim=64
    )
    layer = kernels.KimiK3MoE(config)
    return {
        "fp8": moe(fp8),
        "mxfp4 with a map": moe(mxfp4, lambda x, *_: {"expert_map": expert_map, "out": torch.empty_like(x)}),
        "bf16 in place": moe(bf16, lambda x, *_: {"out": x}),
        "bf16 presorted": moe(bf16, presorted),
        "moe_route": lambda n: (kernels.moe_route, (half(n, EXPERTS),), {"topk": TOPK}),
        "moe_route_sort": lambda n: (kernels.moe_route_sort, (half(n, EXPERTS),), {"topk": TOPK}),
        "moe_sorting": lambda n: (kernels.moe_sorting, (*routed(n)[:0:-1], EXPERTS, WIDTH, torch.bfloat16), {}),
        "mxfp4_quantize": lambda n: (kernels.mxfp4_quantize, (half(n, WIDTH),), {}),
        "latent projection": lambda n: (
            kernels.kimi3_latent_projection_add3,
            (half(n, WIDTH), weight, half(n, 512), half(n, 512)),
            {"norm_weight": half(WIDTH), "eps": 1e-5},
        ),
        "sparse_mla_decode": lambda n: (
            kernels.sparse_mla_decode,
            (half(n, 2, 512), cache, integers(n, 1, 128), integers(n), 1.0, torch.empty(2), half(n, 2, 512)),
            {},
        ),
        "qnorm_rope_kv_insert": lambda n: (
            kernels.qnorm_rope_kv_insert,
            (half(n, 2, 512), half(n, 512), cache, integers(n), integers(n), torch.empty(9, 64), 1e-6, 64),
            {},
        ),
        "layer": lambda n: (layer, (half(1, n, 256), half(1, n, 256)), {}),
    }


def check_every_operator():
    from noted_gpu import NotedGpu

    gpu = NotedGpu(pytest.MonkeyPatch())
    for name, make in calls().items():
        served = []
        for tokens in [1, 1, 1, 2, 3, 3, 4, *COUNTS]:
            function, args, kwargs = make(tokens)
            served.append(gpu.check(function, *args, **kwargs))
        assert served[2] and sum(served[-len(COUNTS) :]) >= 0.85 * len(COUNTS), (name, served)


def test_plans_serve_new_token_counts():
    """In a process of its own, as the kernels would remember the stand-in GPU."""
    subprocess.run([sys.executable, __file__], env=with_helpers(FLYDSL_LOG="1"), check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bf16", "fp8", "mxfp4"])
def test_a_plan_gives_the_host_codes_bits(form):
    experts = random_experts(form, "cuda")
    for tokens in [1, 1, 1, *range(40, 50), *range(2100, 2110), 44]:
        x, weights, ids = routed(tokens, "cuda")
        options = {"activation": "silu", "reduction": "ordered"}
        replayed = kernels.fused_moe(x, experts, weights, ids, **options)
        with dry_run.taking_notes(fly.Kernel._launch_slowly):
            assert torch.equal(replayed, kernels.fused_moe(x, experts, weights, ids, **options))


if __name__ == "__main__":
    check_every_operator()
