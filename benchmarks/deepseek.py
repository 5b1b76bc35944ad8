"""DeepSeek-V4's insert and attention with 16 heads in fp16, beside their baselines."""

import importlib

import torch
from figures import optional, record
from timing import fastest, microseconds, relative_error, replayed_once

from flydsl import kernels
from flydsl.kernels.deepseek import tuning
from flydsl.kernels.deepseek.lists import RowList

HEADS = 16
WINDOW = 128
TOKENS = 1, 16, 64
CALLS = 32
LEAST_SLOTS = 1 << 20  # in a cache, so that the rows that are read are seldom neighbours
# The compressed list's length, its width, and its cache's block size.
LAYERS = {"C4": (320, 512, 64), "C128": (10, 32, 2), "SWA": None, "C128 at 256K": (2048, 2048, 2)}
GPU = torch.device("cuda")


def listed_rows(tokens: int, length: int, width: int, block_size: int) -> list[tuple[torch.Tensor, ...]]:
    """For each call a cache, indices and lengths. The rows are scattered over the cache, and none is read twice."""
    wanted = CALLS * tokens * length
    size = max(wanted, LEAST_SLOTS)
    cache = tuning.random_cache(GPU, size, block_size)
    slots = torch.randperm(size, dtype=torch.int32, device=GPU)[:wanted].view(CALLS, tokens, length)
    lengths = torch.full((CALLS, tokens), length, dtype=torch.int32, device=GPU)
    indices = torch.nn.functional.pad(slots, (0, width - length), value=-1)
    return [(cache, a.clone(), b.clone()) for a, b in zip(indices, lengths)]


def attention_inputs(tokens: int, extra: tuple[int, int, int] | None) -> list[tuple]:
    others = listed_rows(tokens, *extra) if extra else [(None, None, None)] * CALLS
    queries = torch.randn(CALLS, tokens, HEADS, 512, device=GPU).half()
    sink = torch.randn(HEADS, device=GPU)
    lists = zip(queries, listed_rows(tokens, WINDOW, WINDOW, 256), others)
    return [(q, *main, 512**-0.5, sink, torch.empty_like(q), *other) for q, main, other in lists]


def in_triton(function, inputs, overlap):
    return lambda setting: lambda i: function(*inputs[i], setting, overlap)


def compare(name: str, ours, theirs, inputs, check) -> None:
    """`theirs` picks a function and its settings from the baselines. `check` takes a function that replays once."""
    tokens = len(inputs[0][0])
    row = f"{name}, {tokens} token{'s' * (tokens > 1)}"

    def timed(column: str, call) -> None:
        time = microseconds(call, CALLS, cold=True)[0]
        check(lambda: replayed_once(call, CALLS))
        record("DeepSeek-V4", row, column, time)

    timed("flydsl", lambda i: ours(*inputs[i]))
    for column, overlap in (("Triton", False), ("Triton with dependent launch", True)):
        with optional(column):
            function, settings = theirs(importlib.import_module("baselines.deepseek"))
            make = in_triton(function, inputs, overlap)
            timed(column, make(fastest(settings, make, CALLS, cold=True)))


def insert(tokens: int) -> None:
    inputs = [tuning.insert_examples(GPU, tokens, heads=HEADS, dtype="float16")[0] for _ in range(CALLS)]
    q, kv, cache, *rest = inputs[-1]

    def check(replay) -> None:
        q.normal_()  # replays have normalised it many times over
        expected = q.clone(), kv, cache.fill_(0xFF).clone()
        tuning.insert_reference(*expected, *rest)
        assert relative_error(replay(), expected[0]) < 1e-3 and torch.equal(cache, expected[2])

    def ours(*arguments):
        return kernels.qnorm_rope_kv_insert(*arguments, cache.shape[1])

    compare("Insert", ours, lambda baseline: (baseline.insert, baseline.INSERT_SETTINGS), inputs, check)


def attention(name: str, tokens: int) -> None:
    inputs = attention_inputs(tokens, LAYERS[name])
    last = inputs[-1]
    expected = torch.empty(tokens, HEADS, 512, device=GPU)
    extra = None if last[7] is None else RowList(*last[7:])
    tuning.decode_reference(last[0], RowList(*last[1:4]), extra, *last[4:6], expected)

    def check(replay) -> None:
        last[6].fill_(torch.nan)
        assert relative_error(replay(), expected) < 1e-3, name

    def theirs(baseline):
        def work(config) -> tuple:
            splits = baseline.count_splits(last[0], last[2], last[8], config)
            return *config[:3], splits, splits > 1 and config.merged

        return baseline.attend, list({work(config): config for config in baseline.CONFIGS}.values())

    compare(name, kernels.sparse_mla_decode, theirs, inputs, check)


def main() -> None:
    torch.manual_seed(0)
    for tokens in TOKENS:
        insert(tokens)
    for name in LAYERS:
        for tokens in TOKENS:
            attention(name, tokens)


if __name__ == "__main__":
    main()
