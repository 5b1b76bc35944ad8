"""`fly.bench`. With no GPU, a stand-in for torch's graphs and events shows what it would run, and in which order."""

import contextlib
import types

import pytest
import torch

import flydsl as fly
from flydsl.runtime.tuning import bench, copies, timing


@fly.kernel
def add(x, out, amount: float):
    i = fly.block_id(0) * 1024 + fly.arange(1024)
    out[i] = x[i] + amount


class Card:
    """A graph is a list of the times that its calls say they take. The cache holds 1,000 bytes."""

    def __init__(self):
        self.now = 0.0
        self.captured = None
        self.steps = []
        self.free = 1 << 30

    def spend(self, microseconds):
        if self.captured is not None:
            self.captured.append(microseconds)

    def graph(self):
        times = []

        def replay():
            self.steps.append("replay")
            self.now += sum(times) / 1000

        return types.SimpleNamespace(
            capture_begin=lambda *options: setattr(self, "captured", times),
            capture_end=lambda: setattr(self, "captured", None),
            replay=replay,
        )

    def event(self, enable_timing):
        event = types.SimpleNamespace(elapsed_time=lambda end: end.at - event.at)
        event.record = lambda: setattr(event, "at", self.now)
        return event

    def empty_the_cache(self):
        self.steps.append("empty")
        self.now += 1


@pytest.fixture
def card(monkeypatch):
    card = Card()
    h100 = types.SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    stand_ins = {
        "is_available": lambda: True,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "Stream": object,
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
        "CUDAGraph": card.graph,
        "Event": card.event,
        "mem_get_info": lambda device: (card.free, card.free),
        "get_device_properties": lambda device: h100,
    }
    ballast = types.SimpleNamespace(sum=card.empty_the_cache)
    cuda = types.SimpleNamespace(**stand_ins)
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(cuda=cuda, empty=lambda size, device: ballast))
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(bench, "can_time", lambda device: device.type == "cpu")
    for module in (bench, copies):
        monkeypatch.setattr(module, "COLD_BYTES", 1000)
    return card


def addresses_seen(card, x, **options):
    """In the graph's calls."""
    seen = []

    def call(x):
        card.spend(1)
        seen.append(x.data_ptr())

    fly.bench(call, x, **options)
    return seen[1:]


def test_the_time_is_that_of_one_call_and_leaves_out_emptying_the_cache(card):
    def call(xs, *, amount):
        card.spend(5)
        return xs[0].add_(amount)

    x = torch.zeros(100)
    found = fly.bench(call, [x], amount=2, bytes=8.38e6, replays=3)
    assert found.microseconds == pytest.approx(5) and found.bytes_per_second == pytest.approx(1.676e12)
    assert str(found) == "5.00 µs, 1,676 GB/s, 50% of the card's bandwidth"
    assert card.steps == ["replay", *["empty", "replay"] * 3]
    assert not x.any() and found.result.min() >= 2
    assert str(fly.bench(call, [x], amount=2)) == "5.00 µs"


@pytest.mark.parametrize(
    ("size", "options", "copies", "calls"),
    [(300, {}, 4, 16), (5000, {}, 1, 16), (5000, {"bytes": 100}, 10, 20), (4, {}, 128, 128)],
)
def test_no_call_finds_its_data_in_the_cache(card, size, options, copies, calls):
    seen = addresses_seen(card, torch.zeros(size, dtype=torch.uint8), **options)
    assert len(set(seen)) == copies and seen == seen[:copies] * (calls // copies)


def test_views_of_a_large_storage_are_copied_only_as_often_as_fits(card):
    card.free = 60_000
    seen = addresses_seen(card, torch.zeros(10_000, dtype=torch.uint8)[:8])
    assert len(seen) == len(set(seen)) == 3


def test_warm_data_and_sets_of_the_callers_own(card):
    assert len(set(addresses_seen(card, torch.zeros(8), cold=False))) == 1 and "empty" not in card.steps
    found = fly.bench(lambda time, more: card.spend(time + more) or time, sets=[(1,), (2,), (6,)], more=1)
    assert (found.microseconds, found.result) == (pytest.approx(4), 6)


def test_mistakes(card):
    x = torch.zeros(8)
    for error, message, args, options in (
        (TypeError, r"write fly.bench\(add\[blocks\]", (add, x, x, 1.0), {}),
        (TypeError, "takes a function and then its arguments, got NoneType", (None,), {}),
        (ValueError, "unless it is given the tensors", (lambda: add[1](x, x, 1.0),), {}),
        (ValueError, "needs tensors on a GPU, and these are on meta", (abs, x.to("meta")), {}),
        (ValueError, "bytes must be a positive number, got 0", (abs, x), {"bytes": 0}),
        (ValueError, "replays must be a positive int", (abs, x), {"replays": 0}),
        (TypeError, "but not both", (abs, x), {"sets": [(x,)]}),
        (TypeError, "a tuple of arguments for each call", (abs,), {"sets": [x]}),
    ):
        with pytest.raises(error, match=message):
            fly.bench(*args, **options)


def test_with_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(fly.ToolchainError, match=r"fly\.bench needs a GPU"):
        fly.bench(add[1], torch.zeros(8), torch.zeros(8), 1.0)


@pytest.mark.gpu
def test_on_a_gpu_it_runs_the_call_and_spares_its_arguments():
    def added(x, out):
        add[len(x) // 1024](x, out, amount=1.0)
        return out

    x = torch.randn(1 << 22, device="cuda")
    out = torch.zeros_like(x)
    found = fly.bench(added, x, out, bytes=2 * x.nbytes)
    assert torch.equal(found.result, x + 1) and not out.any()
    assert found.bytes_per_second * found.microseconds == pytest.approx(2e6 * x.nbytes) and found.bandwidth_share > 0
