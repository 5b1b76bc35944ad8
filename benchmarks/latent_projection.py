"""Kimi-K3's latent projection, 3584 → 7168, beside torch and the read floor. Any arguments are token counts."""

import sys
from pathlib import Path

import torch
from figures import optional, record
from timing import microseconds, read_floor, relative_error

from flydsl.kernels import kimi3_latent_projection_add3

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import kimi_k3 as reference

WIDTH = 3584
COLUMNS = 7168
EPS = 1e-5
COPIES = 16  # of the weights, taken in turn so that they come from HBM
TOKENS = 1, 2, 4, 8, 16, 64, 256, 4096
TABLE = "3584 → 7168: tokens"
COMPILED = {"`torch.compile`": "default", "`torch.compile`, autotuned": "max-autotune-no-cudagraphs"}


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def in_torch(x, weight, prefix, shared, gamma):
    return torch.nn.functional.rms_norm(x, [WIDTH], gamma, EPS) @ weight.T + prefix + shared


def measure(weights, gamma, tokens):
    x = random(tokens, WIDTH)
    prefix = random(tokens, COLUMNS)
    shared = random(tokens, COLUMNS)
    expected = reference.latent_projection(x[-16:], weights[-1], prefix[-16:], shared[-16:], gamma, EPS)

    def ours(solution):
        return lambda w: kimi3_latent_projection_add3(
            x, w, prefix, shared, norm_weight=gamma, eps=EPS, solution=solution
        )

    def theirs(function):
        return lambda w: function(x, w, prefix, shared, gamma)

    def timed(row, function):
        time, out = microseconds(lambda i: function(weights[i % COPIES]), COPIES * (4 if tokens <= 64 else 1), 15)
        error = relative_error(out[-16:], expected)
        assert error < 4e-3, f"an error of {error}"
        record(TABLE, row, tokens, time)

    for path in ("auto", "fused", "composed") if tokens <= 16 else ("auto",):
        timed(f'`"{path}"`', ours(path))
    timed("torch: `rms_norm`, a product and two adds", theirs(in_torch))
    for row, mode in COMPILED.items():
        with optional(row):
            torch.compiler.reset()  # or it would stop compiling after eight token counts and modes
            timed(row, theirs(torch.compile(in_torch, mode=mode, dynamic=False, fullgraph=True)))


def main(counts):
    weights = [random(COLUMNS, WIDTH) / WIDTH**0.5 for _ in range(COPIES)]
    gamma = random(WIDTH)
    for tokens in counts:
        measure(weights, gamma, tokens)
    record(TABLE, "Reading the weights", 1, read_floor(weights[0].nbytes, 64))


if __name__ == "__main__":
    main(map(int, sys.argv[1:] or TOKENS))
