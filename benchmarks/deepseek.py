"""DeepSeek-V4's insert and attention with 16 heads in fp16, beside their baselines."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
import triton_deepseek as baseline
from timing import fastest, microseconds, relative_error

from flydsl import kernels
from flydsl.kernels import dsv4_tuning

HEADS, WINDOW, TOKENS, CALLS = 16, 128, (1, 16, 64), 32
# The compressed list's length, its width, and its cache's block size.
LAYERS = {"C4": (320, 512, 64), "C128": (10, 32, 2), "SWA": None, "C128, 256K context": (2048, 2048, 2)}
GPU = torch.device("cuda")


def listed_rows(tokens: int, length: int, width: int, block_size: int) -> list[tuple[torch.Tensor, ...]]:
    """For each call a cache, indices and lengths. Each token of each call has its own run of slots."""
    cache = dsv4_tuning.random_cache(GPU, CALLS * tokens * length, block_size)
    slots = torch.arange(CALLS * tokens * length, dtype=torch.int32, device=GPU).view(CALLS, tokens, length)
    lengths = torch.full((CALLS, tokens), length, dtype=torch.int32, device=GPU)
    indices = torch.nn.functional.pad(slots, (0, width - length), value=-1)
    return [(cache, a.clone(), b.clone()) for a, b in zip(indices, lengths)]


def attention_inputs(tokens: int, extra: tuple[int, int, int] | None) -> list[tuple]:
    others = listed_rows(tokens, *extra) if extra else [(None, None, None)] * CALLS
    queries, sink = torch.randn(CALLS, tokens, HEADS, 512, device=GPU).half(), torch.randn(HEADS, device=GPU)
    lists = zip(queries, listed_rows(tokens, WINDOW, WINDOW, 256), others)
    return [(q, *main, 512**-0.5, sink, torch.empty_like(q), *other) for q, main, other in lists]


def in_triton(function, inputs, overlap):
    return lambda setting: lambda i: function(*inputs[i % len(inputs)], setting, overlap)


def compare(name: str, ours, theirs, settings, inputs, check) -> None:
    """`check` takes a function that runs the call, having first spoilt its outputs."""
    makers = [in_triton(theirs, inputs, overlap) for overlap in (False, True)]
    with ThreadPoolExecutor(16) as pool:  # compiles them side by side
        list(pool.map(lambda call: call(0), [make(setting) for setting in settings for make in makers]))
    best = [fastest(settings, make, CALLS, cold=True) for make in makers]
    calls = [lambda i: ours(*inputs[i % len(inputs)]), *(make(setting) for make, setting in zip(makers, best))]
    times = [check(call, functools.partial(microseconds, call, CALLS, cold=True)) for call in calls]
    row = "".join(f"{time:9.2f}" for time in [microseconds(calls[0], CALLS)[0], *times])
    print(f"{name:20}{len(inputs[0][0]):7}{row}   {' '.join(str(tuple(each)) for each in best)}", flush=True)


def insert(tokens: int) -> None:
    inputs = dsv4_tuning.insert_examples(GPU, tokens, heads=HEADS, dtype="float16")
    q, kv, cache, *rest = inputs[0]

    def check(call, measure) -> float:
        time = measure()[0]
        q.normal_()  # replays have normalised it many times over
        expected = q.clone(), kv, cache.fill_(0xFF).clone()
        dsv4_tuning.insert_reference(*expected, *rest)
        assert relative_error(call(0), expected[0]) < 1e-3 and torch.equal(cache, expected[2])
        return time

    def ours(*arguments):
        return kernels.qnorm_rope_kv_insert(*arguments, cache.shape[1])

    compare("insert", ours, baseline.insert, baseline.INSERT_SETTINGS, inputs, check)


def attention(name: str, tokens: int) -> None:
    inputs = attention_inputs(tokens, LAYERS[name])
    last, expected = inputs[-1], torch.empty(tokens, HEADS, 512, device=GPU)
    dsv4_tuning.decode_reference(*last[:6], expected, *last[7:])

    def check(call, measure) -> float:
        last[6].fill_(torch.nan)
        time, out = measure()
        assert relative_error(out, expected) < 1e-3, name
        return time

    def work(config: baseline.Config) -> tuple:
        splits = baseline.count_splits(last[0], last[2], last[8], config)
        return *config[:3], splits, splits > 1 and config.merged

    distinct = list({work(config): config for config in baseline.CONFIGS}.values())
    compare(name, kernels.sparse_mla_decode, baseline.attend, distinct, inputs, check)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, in us. Inputs come from HBM, except in the warm column.")
    print(f"{'':20} tokens     warm   flydsl   Triton  overlap   Triton's best settings")
    for tokens in TOKENS:
        insert(tokens)
    for name in LAYERS:
        for tokens in TOKENS:
            attention(name, tokens)


if __name__ == "__main__":
    main()
