"""One rank in eight of a whole Kimi-K3 decode step, in one graph, with 8,192 tokens of context and no collectives.

Each layer has dense weights of its own. All share one set of routed experts, as 92 would not fit, but pick their own.
"""

import collections
import copy
import dataclasses
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from figures import TIMELINE, optional, record
from timing import microseconds, read_floor, relative_error

from flydsl import kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from references import decoder as reference, layer as layer_reference

RANKS = 8
MOE = kernels.KimiK3MoEConfig(intermediate_dim=3072 // RANKS, shared_intermediate_dim=6144 // RANKS)
CONFIG = kernels.KimiK3Config(
    moe=MOE, vocab_size=163840 // RANKS, num_heads=96 // RANKS, dense_intermediate_dim=33792 // RANKS
)
SHORT = dataclasses.replace(CONFIG, num_layers=4)  # whose layers are of every kind
CONTEXT = 8192
PAGE = 64
BATCHES = 1, 4, 16
ROUTED = "w1", "w2", "w1_scale", "w2_scale"
TOLERANCE = 0.05
# What each launch of the kernel `project` makes, in a layer of either kind.
PRODUCTS = {
    "KDA": ["q, k, v and gates", "o_proj", "shared down", "latent up"],
    "MLA": ["q_a, kv_a and gate", "q_b", "o_proj", "shared down", "latent up"],
}
TABLE = "A step: sequences"


def lengthened(short: kernels.KimiK3Decoder) -> kernels.KimiK3Decoder:
    """With a copy of one of its layers for each of the whole model's, and a router of its own."""
    state = {name: tensor for name, tensor in short.state_dict().items() if not name.startswith("model.layers.")}
    routed = short.layers[1].block_sparse_moe.state_dict()
    for index in range(CONFIG.num_layers):
        own = short.layers[3 if CONFIG.has_mla(index) else min(index, 1)].state_dict()
        for name, tensor in own.items():
            last = name.rpartition(".")[2]
            state[f"model.layers.{index}.{name}"] = routed[last] if last in ROUTED else tensor.clone()
        if index:
            router = state[f"model.layers.{index}.block_sparse_moe.stacked"][-MOE.num_experts :]
            router.normal_(std=MOE.hidden_dim**-0.5)
            state[f"model.layers.{index}.block_sparse_moe.router_bias"].zero_()
    decoder = kernels.KimiK3Decoder(CONFIG, device="meta")
    decoder.load_state_dict(state, assign=True)
    return decoder


def random_call(decoder: kernels.KimiK3Decoder, batch: int, length: int) -> list:
    pages = -(-length // PAGE)
    caches = decoder.new_caches(batch, batch * pages, PAGE)
    for pool in itertools.chain(*caches.layers) if length > 1 else ():
        pool.normal_()
    slots = torch.arange(batch, dtype=torch.int32)
    table = torch.arange(batch * pages, dtype=torch.int32).view(batch, pages)
    return [torch.randperm(CONFIG.vocab_size)[:batch], caches, slots, table, torch.full_like(slots, length)]


def check(short: kernels.KimiK3Decoder, state: dict) -> None:
    tokens, *rest = random_call(short, 2, 1)
    expected = reference.step(SHORT, state, tokens, [{} for _ in short.layers])
    assert (error := relative_error(short(tokens, *rest), expected)) < TOLERANCE, f"an error of {error}"


def bytes_read(decoder: kernels.KimiK3Decoder, caches: kernels.KimiK3Caches, batch: int) -> int:
    """With as many experts as the tokens are expected to pick."""
    picked = 1 - (1 - MOE.topk / MOE.num_experts) ** batch
    shares = dict.fromkeys(ROUTED, picked) | {"embeddings": 0}
    weights = (each.nbytes * shares.get(name.rpartition(".")[2], 1) for name, each in decoder.state_dict().items())
    return int(sum(weights)) + sum(pool.nbytes for pool in itertools.chain(*caches.layers))


def time_of_step(step: Callable[[], torch.Tensor], caches: kernels.KimiK3Caches) -> float:
    """The graph must give what an eager step gives from the same states, unless atomics reorder the experts' sums."""
    pools = [pool for layer in caches.layers if len(layer) > 1 for pool in layer]
    time, _ = microseconds(lambda _: step(), 1, replays=9)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    before = [pool.clone() for pool in pools]
    graph.replay()
    for pool, saved in zip(pools, before):
        pool.copy_(saved)
    assert logits.isfinite().all() and (len(logits) > 1 or torch.equal(logits, step()))
    return time


def record_layers(step: Callable[[], torch.Tensor]) -> None:
    """When each kernel starts and ends, from the end of the layer before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = sorted((each for each in profile.events() if each.name[:4] == "fly_"), key=lambda e: e.time_range.start)
    firsts = [index for index, each in enumerate(events) if each.name == "fly_mix"][::2]
    spans = collections.defaultdict(list)
    for first, last in itertools.pairwise(firsts[1:]):  # layer 0 has no experts
        names = [each.name.removeprefix("fly_") for each in events[first:last]]
        kind = "MLA" if "attend" in names else "KDA"
        products = iter(PRODUCTS[kind])
        origin = events[first - 1].time_range.end
        for number, (name, event) in enumerate(zip(names, events[first:last]), 1):
            row = f"{number}. {next(products) if name == 'project' else name}"
            spans[kind, row].append((event.time_range.start - origin, event.time_range.end - origin))
    for (kind, row), times in spans.items():
        for column, each in zip(("Starts", "Ends"), zip(*times)):
            record(f"{TIMELINE}{kind}", row, column, statistics.mean(each))


def triton_layer(state: dict):
    from baselines import experts as baseline

    def stacked(names: list[str], kind: str) -> torch.Tensor:
        experts = range(MOE.num_experts)
        return torch.stack([torch.cat([state[f"experts.{each}.{name}.{kind}"] for name in names]) for each in experts])

    gate_up, down = (
        ("mxfp4", len(names), stacked(names, "weight_packed"), stacked(names, "weight_scale"))
        for names in (["w1", "w3"], ["w2"])
    )
    return baseline.prepare(gate_up, down, "situ")


def in_torch(decoder: kernels.KimiK3Decoder, short: kernels.KimiK3Decoder, layer, call: list) -> float:
    """It is checked against flydsl on the short model."""
    from baselines import decoder as baseline, experts

    tokens, caches, *_ = call
    batch = len(tokens)
    ids = (torch.rand(batch, MOE.num_experts).topk(MOE.topk).indices.int() for _ in range(16))
    inputs = [(torch.randn(batch, MOE.latent_dim).bfloat16(), torch.rand(each.shape), each) for each in ids]
    experts.precompile(layer, inputs[:1])
    setting = experts.best_setting([(layer, each) for each in inputs])
    trial = random_call(short, batch, CONTEXT)
    theirs = baseline.step(short, trial[0], copy.deepcopy(trial[1]), (layer, setting))
    assert (error := relative_error(theirs, short(*trial).double())) < TOLERANCE, f"torch has an error of {error}"
    return time_of_step(lambda: baseline.step(decoder, tokens, caches, (layer, setting)), caches)


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    experts = layer_reference.random_checkpoint(MOE, "cuda")
    # Rounding would change a token's last pick now and then, so the short model, which is checked, has fixed picks.
    experts["gate.e_score_correction_bias"][: MOE.topk] = 10
    state = reference.random_checkpoint(SHORT, "cuda", experts)
    short = kernels.KimiK3Decoder(SHORT)
    short.load_state_dict(state)
    check(short, state)
    decoder = lengthened(short)
    rate = (1 << 30) / read_floor(1 << 30, 4)
    calls = {batch: random_call(decoder, batch, CONTEXT) for batch in BATCHES}
    for batch, call in calls.items():
        record(TABLE, "flydsl", batch, time_of_step(lambda: decoder(*call), call[1]))  # noqa: B023
        record(TABLE, "Reading its bytes", batch, bytes_read(decoder, call[1], batch) / rate)
    record_layers(lambda: decoder(*calls[1]))
    with optional("torch"):
        layer = triton_layer(experts)
        for batch, call in calls.items():
            record(TABLE, "torch, with Triton's experts", batch, in_torch(decoder, short, layer, call))


if __name__ == "__main__":
    main()
