"""`fused_moe` from top-k ids, for three models. Arguments, if any, are the token counts."""

import functools
import sys
from pathlib import Path

import torch
from figures import optional, record
from timing import fastest, microseconds, read_floor, relative_error

from flydsl import kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import kimi_k3 as reference

SILU = kernels.SiLU(), reference.silu
SITU = kernels.SiTU(), reference.situ
LIMITED = kernels.SiLU(10), functools.partial(reference.silu, limit=10)
CURVE = 1, 4, 16, 64, 256, 512, 1024, 4096, 16384
# Experts, routes for each token, the two widths, the tokens' type, the activation and its formula, and token counts.
MODELS = {
    "Kimi-K3 MXFP4": (896, 16, 3584, 384, torch.bfloat16, SITU, CURVE),
    "MiniMax-M2.5 FP8": (256, 8, 3072, 768, torch.bfloat16, SILU, CURVE),
    "DeepSeek-V4 MXFP4, f16": (256, 6, 4096, 512, torch.float16, LIMITED, (1, 16, 64)),
    "DeepSeek-V4 MXFP4, bf16": (256, 6, 4096, 512, torch.bfloat16, LIMITED, (1, 16, 64)),
}
FP8 = torch.float8_e4m3fn


def random_weights(name):
    """w1, w2 and their scales, as a checkpoint has them."""
    experts, _, width, inner, *_ = MODELS[name]
    matrices = []
    scales = []
    for rows, depth in ((2 * inner, width), (width, inner)):
        if "FP8" in name:
            matrices.append(torch.stack([(torch.randn(rows, depth) * 60).to(FP8) for _ in range(experts)]))
            scales.append((torch.rand(experts, rows // 128, depth // 128) + 0.5) / 60 / depth**0.5)
        else:
            matrices.append(torch.randint(0, 256, (experts, rows, depth // 2), dtype=torch.uint8))
            scales.append(torch.randint(118, 123, (experts, rows, depth // 32), dtype=torch.uint8))
    return [*matrices, *scales]


def random_inputs(name, tokens):
    experts, topk, width, _, dtype, *_ = MODELS[name]
    ids = torch.rand(tokens, experts).topk(topk).indices.int()
    return torch.randn(tokens, width).to(dtype), torch.rand(tokens, topk), ids


def tuned_for_one_token(inputs, w1, w2, w1_scale, w2_scale):
    import triton_batch1

    def gate_up(x, _, ids, setting, overlap=False):
        return triton_batch1.gate_up(x, ids, w1, w1_scale, setting, overlap, limit=10.0)

    def down(hidden, weights, ids, setting, overlap=False):
        return triton_batch1.down(hidden, ids, weights, w2, w2_scale, setting, overlap)

    def both(x, *routes, overlap):
        return down(gate_up(x, *routes, first, overlap), *routes, second, overlap)

    first = fastest(triton_batch1.GATE_UP_SETTINGS, lambda setting: lambda i: gate_up(*inputs[i], setting))
    hidden = gate_up(*inputs[0], first)
    second = fastest(triton_batch1.DOWN_SETTINGS, lambda setting: lambda i: down(hidden, *inputs[i][1:], setting))
    overlap = fastest((False, True), lambda overlap: lambda i: both(*inputs[i], overlap=overlap))
    return functools.partial(both, overlap=overlap)


def measure(name, weights, experts, tokens):
    calls = 64 if tokens == 1 else 32 if tokens <= 64 else 4
    activation, formula = MODELS[name][5]
    inputs = [random_inputs(name, tokens) for _ in range(calls)]
    checked = [part[-4:] for part in inputs[-1]]
    is_fp8 = "FP8" in name
    expected = functools.cache(lambda fp8: reference.moe(*checked, formula, *weights, fp8=fp8 if is_fp8 else None))

    def timed(row, function, tolerance, fp8=FP8):
        time, out = microseconds(lambda i: function(*inputs[i]), calls, replays=9)
        error = relative_error(out[-4:], expected(fp8))
        assert error < tolerance, f"an error of {error}"
        record(f"{name}: tokens", row, tokens, time)

    def ours(row, reduction):
        options = {"activation": activation, "reduction": reduction}
        tolerance = 0.03 if is_fp8 else 0.01
        timed(row, lambda x, *routes: kernels.fused_moe(x, experts, *routes, **options), tolerance, experts.w1.dtype)

    touched = sum(len(ids.unique()) for *_, ids in inputs) / calls * sum(tensor[0].nbytes for tensor in weights)
    ours("flydsl", "auto")
    record(f"{name}: tokens", "Reading the weights", tokens, read_floor(int(touched), 4 if tokens > 4 else 32))
    for reduction in () if "DeepSeek" in name else ("ordered", "atomic"):
        ours(f'`reduction="{reduction}"`', reduction)
    with optional("Triton"):
        if tokens >= 4096:
            import triton_experts

            choice = triton_experts.tuned(inputs[0], weights)
            timed("Triton", lambda *given: triton_experts.experts(*given, weights, *choice), 0.05)
        elif tokens == 1 and "DeepSeek" in name:
            timed("Triton", tuned_for_one_token(inputs, *weights), 0.01)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for name in MODELS:
        weights = random_weights(name)
        experts = kernels.prepare_experts(*weights)
        for tokens in map(int, sys.argv[1:] or MODELS[name][6]):
            measure(name, weights, experts, tokens)
