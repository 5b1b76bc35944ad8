"""The examples of inference beside Triton. Name some, as in `inference.py kda int4`, to time only those."""

import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from comparing import chosen_cases, time_in_turn
from figures import optional
from timing import least, relative_error

import flydsl as fly

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import gumbel_sampling
import int4_matmul
import int8_matmul
import kda_decode
import linear_recurrence
import mla_decode

Function = Callable[..., torch.Tensor]

REPLAYS = 9
WARPS = {"num_warps": [2, 4, 8, 16]}
WORD = (1 << 32) - 1
UNIT = (1 - 2**-24) / 2**31  # so that the largest word stays below 1


class Case(NamedTuple):
    name: str
    ours: Function
    reference: Function
    inputs: Sequence[torch.Tensor]
    twin: str  # its module among the baselines, and its name
    settings: Mapping[str, Sequence[int]]  # of the twin, which takes the best of all their combinations
    tolerance: float = 4e-3


def kda_cases() -> Iterator[Case]:
    for tokens in (1, 64):
        inputs = kda_decode.random_inputs(tokens, 12, "cuda")
        name = f"KDA, batch {tokens}, 12 heads"
        yield Case(name, kda_decode.kda_decode, kda_decode.reference, inputs, "decoding.kda_decode", WARPS)


def mla_cases() -> Iterator[Case]:
    for heads, together, splits in ((16, [16], [4, 8, 16]), (128, [32, 64], [1, 2])):
        inputs = mla_decode.random_inputs([4096] * 32, heads, "cuda")
        name = f"MLA, 32 x 4096 rows, {heads} heads"
        settings = {
            "together": together,
            "splits": splits,
            "ROWS": [32, 64],
            "num_warps": [4, 8],
            "num_stages": [2, 3, 5],
        }
        yield Case(name, mla_decode.mla_decode, mla_decode.reference, inputs, "decoding.mla_decode", settings)


def int4_cases() -> Iterator[Case]:
    inputs = int4_matmul.random_inputs(16, 8192, 8192, "cuda")
    functions = int4_matmul.int4_matmul, int4_matmul.reference
    settings = {"splits": [2, 4, 8], "OUTPUTS": [32, 64, 128], "num_warps": [2, 4], "num_stages": [3, 4]}
    yield Case("int4 16x8192x8192", *functions, inputs, "quantized.int4_matmul", settings)


def int8_cases() -> Iterator[Case]:
    inputs = int8_matmul.random_inputs(4096, 4096, 4096, "cuda")
    functions = int8_matmul.int8_matmul, int8_matmul.reference
    settings = {"M": [128, 256], "N": [128, 256], "K": [128], "num_warps": [8], "num_stages": [2, 3, 4]}
    yield Case("int8 4096³", *functions, inputs, "quantized.int8_matmul", settings)


def recurrence_cases() -> Iterator[Case]:
    inputs = [torch.rand(8192, 2048, device="cuda"), torch.randn(8192, 2048, device="cuda")]
    functions = linear_recurrence.linear_recurrence, linear_recurrence.reference
    yield Case("recurrence 8192x2048", *functions, inputs, "decoding.linear_recurrence", WARPS, 1e-6)


def philox(seed: int, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Philox 4x32-10 in i64, whose products wrap around to the right bits. The last axis has the four words."""
    words = [*torch.broadcast_tensors(low, high), 0, 0]
    keys = [seed & WORD, seed >> 32]
    for _ in range(10):
        first = words[0] * 0xD2511F53
        second = words[2] * 0xCD9E8D57
        words = [(second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first]
        words = [word & WORD for word in words]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return torch.stack(words, -1)


def sampled(logits: torch.Tensor, temperatures: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    rows, vocabulary = logits.shape
    offsets = torch.arange(vocabulary // 4, device=logits.device)
    words = philox(int(seed), offsets, torch.arange(rows, device=logits.device)[:, None]).flatten(1)
    uniform = (torch.minimum(words, WORD - words).float() * UNIT).double()  # which is defined in f32
    return (logits.double() / temperatures[:, None] - (-uniform.log()).log()).argmax(1).double()


def sampling_cases() -> Iterator[Case]:
    logits = 4 * torch.randn(64, 163840, device="cuda")
    inputs = [logits, torch.rand(64, device="cuda") + 0.5, torch.tensor([7], device="cuda")]
    settings = {"part": [1024, 2048, 4096], **WARPS}
    yield Case("sampling 64x163840", gumbel_sampling.sample, sampled, inputs, "decoding.sample", settings, 0)


def twins_of(case: Case) -> list[Function]:
    module, name = case.twin.split(".")
    twin = getattr(importlib.import_module(f"baselines.{module}"), name)
    combinations = itertools.product(*case.settings.values())
    return [partial(twin, **dict(zip(case.settings, values))) for values in combinations]


def check(case: Case, function: Function) -> None:
    """Each has copies of the inputs, as some keep their state in those."""
    ours = [tensor.clone() for tensor in case.inputs]
    theirs = [tensor.clone() for tensor in case.inputs]
    error = relative_error(function(*ours), case.reference(*theirs))
    assert error <= case.tolerance, f"{case.name}: {function} has a relative error of {error:.1e}"
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


def time_of(case: Case, function: Function) -> float:
    return fly.bench(function, *case.inputs, replays=REPLAYS).microseconds


def compare(case: Case) -> None:
    check(case, case.ours)
    functions = {"flydsl": case.ours}
    with optional("Triton"):
        functions["Triton"] = least(twins_of(case), lambda twin: twin(*case.inputs), partial(time_of, case))
        check(case, functions["Triton"])
    time_in_turn("Example", case.name, functions, partial(time_of, case))


EXAMPLES = {
    "kda": kda_cases,
    "mla": mla_cases,
    "int4": int4_cases,
    "int8": int8_cases,
    "recurrence": recurrence_cases,
    "sampling": sampling_cases,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for case in chosen_cases(EXAMPLES):
        compare(case)
