"""Runs every shipped kernel under compute-sanitizer's memcheck and racecheck: `python tests/sanitize.py`."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import flydsl as fly
from flydsl import kernels
from flydsl.kernels.deepseek.decode import run_decode
from flydsl.kernels.deepseek.lists import RowList
from flydsl.kernels.deepseek.tuning import random_cache

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


def name_of(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"


SHIPPED = {
    name_of(value)
    for name, module in list(sys.modules.items())
    if name.startswith("flydsl.kernels.")
    for value in vars(module).values()
    if isinstance(value, fly.Kernel)
}


def codes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def handoff():
    weights = codes(896, 768, 1792).view(FP4), codes(896, 3584, 192).view(FP4)
    scales = [codes(*shape, low=118, high=123).view(E8M0) for shape in ((896 * 768, 112), (896 * 3584, 16))]
    logits = torch.randn(1, 896)
    bias = normal(896) / 100
    logits[0, [0, -1]] = 9
    for a8w4, reduction in (("0", "ordered"), ("0", "atomic"), ("1", "ordered")):
        os.environ["AITER_SITUV2_A8W4"] = a8w4
        layout = kernels.kimi_k3_mxfp4_expert_mode().w13_layout
        request = kernels.KimiK3MXFP4ExpertRequest(normal(1, 3584), logits, bias, *weights, *scales, w13_layout=layout)
        kernels.kimi_k3_mxfp4_expert_handoff(request, reduction=reduction)
    for row in (logits, logits * torch.nan):
        kernels.kimi_k3_b1_route_sort(row, bias, model_dim=3584)


def routing():
    for tokens, (experts, topk) in itertools.product((1, 7, 300, 2100), ((896, 16), (256, 8))):
        logits = torch.randn(tokens, experts)
        bias = normal(experts)
        logits[tokens // 2 :: 5] = torch.nan
        weights, ids = kernels.moe_route(logits, bias, topk=topk)
        kernels.moe_route_sort(logits, bias, topk=topk, block_size=16)
        kernels.moe_sorting(torch.where(ids % 5 == 0, -1, ids), weights, experts, 64, BF16, 32)
    kernels.moe_sorting(ids, weights, experts, 64, BF16, 32, expert_mask=torch.randint(2, (experts,)).int())
    kernels.moe_sorting(ids.repeat(8, 1), weights.repeat(8, 1), experts, 64, BF16, 32)  # whose counts are summed apart


def experts():
    def matrices(form, rows, depth):
        if form == "mxfp4":
            return kernels.mxfp4_quantize(normal(24, rows, depth) / 16)
        values = normal(24, rows, depth, dtype=FP8 if form == "fp8" else BF16)
        return values, torch.rand(24, rows // 128, depth // 128) if form == "fp8" else None

    for form in ("mxfp4", "fp8", "bf16"):
        w1, w1_scale = matrices(form, 256, 1024)
        w2, w2_scale = matrices(form, 1024, 128)
        prepared = kernels.prepare_experts(w1, w2, w1_scale, w2_scale)
        for tokens, reduction in ((1, "ordered"), (9, "atomic"), (700, "ordered")):
            x = normal(tokens, 1024)
            weights = torch.rand(tokens, 2)
            ids = torch.randint(-1, 25, (tokens, 2)).int()
            kernels.fused_moe(x, prepared, weights, ids, activation="silu", reduction=reduction)
        sorting = kernels.moe_sorting(ids, weights, 24, 1024, BF16, 32)
        kernels.fused_moe(x, prepared, weights, ids, activation="silu", sorting=sorting, block_size=32)
        counts = torch.randint(-1, 50, (24,)).int()
        kernels.batched_moe(normal(24, 40, 1024), prepared, counts, activation="silu")
    kernels.mxfp4_dequantize(*matrices("mxfp4", 33, 96))
    kernels.shuffle_weight(codes(3, 48, 416))
    kernels.e8m0_shuffle(codes(96, 43))


def sorted_rows():
    """Wide MXFP4 experts have their tokens gathered by a launch, and narrow FP8 tiles their activations quantised."""
    x = normal(200, 256)
    weights = torch.rand(200, 2)
    ids = torch.randint(-1, 3, (200, 2)).int()
    shapes = (2, 4096, 256), (2, 256, 2048)
    scales = (codes(2, rows, depth // 32, low=118, high=123) for _, rows, depth in shapes)
    prepared = kernels.prepare_experts(*(codes(2, rows, depth // 2) for _, rows, depth in shapes), *scales)
    kernels.fused_moe(x, prepared, weights, ids, activation="silu")

    matrices = normal(2, 384, 256, dtype=FP8), normal(2, 256, 192, dtype=FP8)
    prepared = kernels.prepare_experts(*matrices, torch.rand(2, 4, 2), torch.rand(2, 2, 2))
    kernels.fused_moe(x[:20], prepared, weights[:20], ids[:20], activation="silu")


def layer():
    sizes = {"hidden_dim": 136, "latent_dim": 96, "intermediate_dim": 64, "shared_intermediate_dim": 40}
    config = kernels.KimiK3MoEConfig(num_experts=12, topk=3, **sizes)
    module = kernels.KimiK3MoE(config, device=torch.get_default_device())
    weight = normal(1000, 3584)
    for tokens in (1, 13, 70):
        module(normal(tokens, 136), normal(tokens, 136))
        for solution in ("fused", "composed")[tokens > 16 :]:
            inputs = normal(tokens, 3584), weight, normal(tokens, 1000), normal(tokens, 1000)
            kernels.kimi3_latent_projection_add3(*inputs, norm_weight=normal(3584), eps=1e-5, solution=solution)


def deepseek():
    cache = random_cache(torch.get_default_device(), 640, 64)
    for tokens, heads in ((1, 16), (5, 7), (70, 16)):
        q = normal(tokens, heads, 512, dtype=torch.half)
        slots = torch.randint(-2, 700, (tokens,))
        kv = normal(tokens, 512, dtype=torch.half)
        kernels.qnorm_rope_kv_insert(q, kv, cache, slots, slots, torch.rand(600, 64), 1e-6, 64)
        lists = [
            (cache, torch.randint(-2, 700, (tokens, width)).int(), torch.randint(width + 9, (tokens,)).int())
            for width in (128, 512)
        ]
        out = torch.empty_like(q)
        kernels.sparse_mla_decode(q, *lists[0], 0.04, torch.randn(heads), out, *lists[1])
        if tokens == 1:  # no table or heuristic picks these variants here
            for tiling in ("d_split", "64x1") if "wgmma" in fly.properties(q.device).features else ("d_split",):
                run_decode(q, RowList(*lists[0]), RowList(*lists[1]), 0.04, torch.randn(heads), out, tiling=tiling)


def decoder():
    """With KDA, MLA and the mix of residuals."""
    sizes = {"hidden_dim": 192, "latent_dim": 128, "intermediate_dim": 64, "shared_intermediate_dim": 64}
    moe = kernels.KimiK3MoEConfig(num_experts=4, topk=2, **sizes)
    config = kernels.KimiK3Config(
        moe=moe, vocab_size=80, num_layers=2, num_heads=2, q_lora_rank=64, dense_intermediate_dim=64
    )
    model = kernels.KimiK3Decoder(config, device=torch.get_default_device())
    for sequences in (1, 20):  # MLA plans the larger batch in a launch of its own
        caches = model.new_caches(sequences, 3 * sequences, 64)
        slots = torch.arange(sequences, dtype=torch.int32)
        block_table = torch.randperm(3 * sequences, dtype=torch.int32).view(sequences, 3)
        lengths = torch.randint(1, 3 * 64, (sequences,), dtype=torch.int32)
        model(torch.randint(80, (sequences,)), caches, slots, block_table, lengths)


GROUPS = {group.__name__: group for group in (handoff, routing, experts, sorted_rows, layer, deepseek, decoder)}


def check(tool, group):
    """Returns the kernels that were launched, or None if anything was found."""
    command = ["compute-sanitizer", f"--tool={tool}", "--kernel-name", "kns=fly_"]
    command += ["--error-exitcode=1", "--print-limit=5"]
    apart = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that memcheck knows where each tensor ends
    done = subprocess.run([*command, sys.executable, __file__, group], capture_output=True, text=True, env=apart)
    said = done.stdout + done.stderr if done.returncode else done.stdout.splitlines()[-1]
    print(f"{tool}, {group}: {said}", flush=True)
    return None if done.returncode else set(done.stdout.split())


def main():
    jobs = list(itertools.product(("memcheck", "racecheck"), GROUPS))
    with ThreadPoolExecutor(len(jobs)) as pool:
        launched = list(pool.map(check, *zip(*jobs)))
    if None in launched:
        sys.exit("not clean")
    if missed := SHIPPED - set().union(*launched):
        sys.exit(f"never launched: {', '.join(sorted(missed))}")
    print(f"all {len(SHIPPED)} kernels are clean")


def launch(group, device):
    launched = set()
    usual = fly.Kernel.__getitem__
    fly.Kernel.__getitem__ = lambda kernel, grid: launched.add(name_of(kernel)) or usual(kernel, grid)
    torch.set_default_device(device)
    GROUPS[group]()
    return launched


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*launch(sys.argv[1], "cuda"))
        torch.cuda.synchronize()
    else:
        main()
