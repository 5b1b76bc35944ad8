"""What an eager call of an operator costs the host: when it is warm, and at a token count that it has not seen."""

import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from unittest import mock

import checkpoints
import torch
from experts import prepared, random_inputs
from figures import record
from models import MODELS

import flydsl as fly
from flydsl import kernels

TABLE = "Host time of an eager call, µs"
MAX_TOKENS = 4096
WARM = 1, 16, 256, MAX_TOKENS
NEW_COUNTS = 200
BATCH = 20  # calls, which do not fill the GPU's queue

Call = Callable[[], object]
AtCount = Callable[[int], Call]  # takes the tensors' views, so that the call itself does not


def host_microseconds(calls: Sequence[Call]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls) * 1e6


def warm(name: str, at_count: AtCount) -> None:
    for tokens in WARM:
        calls = [at_count(tokens)] * BATCH
        record(TABLE, name, f"Warm, {tokens:,}", statistics.median(host_microseconds(calls) for _ in range(31)))


def first_sights(name: str, column: str, at_count: AtCount) -> None:
    counts = random.Random(0).sample([count for count in range(2, MAX_TOKENS) if count not in WARM], NEW_COUNTS)
    calls = list(map(at_count, counts))
    record(TABLE, name, column, statistics.median(host_microseconds([call]) for call in calls))


def measure(name: str, at_count: AtCount) -> None:
    start = time.perf_counter()
    compiled = fly.precompile(lambda tokens: at_count(tokens)(), MAX_TOKENS, progress=False)
    print(f"{name}: {compiled} kernels precompiled in {time.perf_counter() - start:.1f} s", flush=True)
    warm(name, at_count)
    first_sights(name, "A new count", at_count)
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, FLYDSL_TABLES=empty):  # no plan serves
        first_sights(name, "The same, with no plan beforehand", at_count)


def experts(name: str) -> None:
    model = MODELS[name]
    with torch.device("cuda"):
        layer = prepared(model, checkpoints.random_layer(model))
        x, weights, ids = random_inputs(model, MAX_TOKENS, skewed=False)
    moe = functools.partial(kernels.fused_moe, activation=model.activation)
    measure(f"`fused_moe`, {name}", lambda n: functools.partial(moe, x[:n], layer, weights[:n], ids[:n]))


def routing() -> None:
    logits = torch.randn(MAX_TOKENS, 256, device="cuda")
    bias = torch.randn(256, device="cuda")
    measure("`moe_route`", lambda n: functools.partial(kernels.moe_route, logits[:n], bias, topk=8))


def attention() -> None:
    with torch.device("cuda"):
        q, out = torch.randn(2, MAX_TOKENS, 16, 512, dtype=torch.float16)
        cache = torch.zeros(64, 64, 584, dtype=torch.uint8)
        indices = torch.randint(64 * 64, (MAX_TOKENS, 128), dtype=torch.int32)
        lengths = torch.full((MAX_TOKENS,), 128, dtype=torch.int32)
        sink = torch.zeros(16)

    def at_count(n: int) -> Call:
        return functools.partial(kernels.sparse_mla_decode, q[:n], cache, indices[:n], lengths[:n], 0.1, sink, out[:n])

    measure("`sparse_mla_decode`", at_count)


@fly.kernel
def add_rows(a: fly.Tensor, b: fly.Tensor, out: fly.Tensor) -> None:
    row = fly.block_id(0)
    out[row, 0:64] = a[row, 0:64] + b[0, 0:64]


def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    add_rows[a.shape[0]](a, b, out)


def one_kernel() -> None:
    a = torch.randn(MAX_TOKENS, 64, dtype=torch.bfloat16, device="cuda")
    b = torch.randn(64, 64, dtype=torch.bfloat16, device="cuda")
    signature = "(a: bf16[M, 64], b: bf16[64, 64]) -> (out: bf16[M, 64])"
    for replayed, name in ((False, "A one-kernel op"), (True, "The same, with `replayed=True`")):
        op = fly.op("benchmark::add_rows", signature, replayed=replayed)(launch)
        measure(name, lambda n, op=op: functools.partial(op, a[:n], b))
        assert torch.equal(op(a[:77], b), a[:77] + b[0])
    warm("`torch.mm`", lambda n: functools.partial(torch.mm, a[:n], b))


if __name__ == "__main__":
    one_kernel()
    routing()
    attention()
    for each in ("Kimi-K3 MXFP4", "MiniMax-M2.5 FP8"):
        experts(each)
