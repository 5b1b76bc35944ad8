"""`kda_decode`, `mla_decode` and `attn_res`, beside the time to read what they must."""

import itertools
import sys
from pathlib import Path

import torch
from figures import record
from timing import microseconds, read_floor, relative_error, replayed_once

import flydsl as fly
from flydsl import kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import attention as reference

COLD_BYTES = 1 << 28  # among which the calls take turns
LEAST_CALLS = 16
MOST_CALLS = 64
HEADS = 12  # of one rank in eight
DIM = 128
WIDTH = 7168
PAGE = 64
SCALE = 192**-0.5


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def calls_for(size: int) -> int:
    return min(max(fly.cdiv(COLD_BYTES, size), LEAST_CALLS), MOST_CALLS)


def kda_inputs(tokens: int) -> list[torch.Tensor]:
    width = HEADS * DIM
    qkv, f_a, beta = normal(tokens, 3 * width + DIM + 16).split([3 * width, DIM, 16], 1)
    convolving = normal(3 * width, 4) / 2, normal(tokens, 3, 3 * width).mT
    forgetting = f_a, normal(width, DIM) / DIM**0.5, beta[:, :HEADS], torch.randn(HEADS) / 2, torch.randn(width) - 2
    return [qkv, *convolving, *forgetting, torch.randn(tokens, HEADS, DIM, DIM)]


def kda(tokens: int) -> None:
    moved = 2 * tokens * HEADS * DIM * DIM * 4
    inputs = [kda_inputs(tokens) for _ in range(calls_for(moved // 2))]
    slots = torch.arange(tokens, dtype=torch.int32)
    gate = normal(tokens, HEADS * DIM)
    gamma = normal(DIM)

    def call(index: int) -> torch.Tensor:
        return kernels.kda_decode(*inputs[index], slots, output_gate=gate, norm_weight=gamma)

    time, _ = microseconds(call, len(inputs), cold=True)
    expected = reference.gated_norm(reference.kda(*inputs[-1])[0], gate, gamma)
    assert relative_error(replayed_once(call, len(inputs)), expected) < 3e-3
    record("`kda_decode`, 12 heads: tokens", "flydsl", tokens, time)
    record("`kda_decode`, 12 heads: tokens", "Reading as many bytes", tokens, read_floor(moved))


def mla(heads: int, batch: int, rows: int) -> None:
    pages = batch * rows // PAGE
    size = batch * rows * 576 * 2
    calls = calls_for(size)
    turns = 1 if size > COLD_BYTES else calls
    cache = normal(turns * pages, PAGE, 576)
    tables = torch.randperm(turns * pages, dtype=torch.int32).view(turns, batch, -1)
    q = normal(batch, heads, 576)
    lengths = torch.full((batch,), rows, dtype=torch.int32)
    time, out = microseconds(lambda i: kernels.mla_decode(q, cache, tables[i % turns], lengths, SCALE), calls, 9, True)
    assert relative_error(out[-1:], reference.mla(q[-1:], cache, tables[-1, -1:], lengths[-1:], SCALE)) < 5e-3
    record("`mla_decode`: rows of each sequence", f"{heads} heads, {batch} of them", rows, time)


def mix(tokens: int) -> None:
    inputs = [normal(9, tokens, WIDTH) for _ in range(calls_for(9 * tokens * WIDTH * 2))]
    weights = normal(WIDTH) / WIDTH**0.5, normal(WIDTH)

    def call(index: int) -> torch.Tensor:
        return kernels.attn_res(inputs[index][8], inputs[index][:8], *weights, 1e-5, out_norm_weight=weights[1])

    time, out = microseconds(call, len(inputs), cold=True)
    assert relative_error(out, reference.rms_norm(reference.mix(inputs[-1], *weights), weights[1])) < 3e-3
    record("`attn_res`, 8 blocks: tokens", "flydsl", tokens, time)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for tokens in (1, 16, 64):
        kda(tokens)
        mix(tokens)
    for sizes in itertools.product((12, 128), (1, 16, 64), (1024, 8192, 65536)):
        mla(*sizes)
