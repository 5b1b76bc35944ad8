"""`fly.replayed`. The mock driver runs nothing, so these compare what it is given."""

import functools
import logging
import struct
import types
import weakref

import pytest
import torch
from mock_gpu import stand_in_for_the_cpu
from torch.utils._python_dispatch import TorchDispatchMode

import flydsl as fly
from flydsl.runtime.drivers import interface

OUTSIDE = torch.zeros(8)


@pytest.fixture
def seen(library, monkeypatch):
    return stand_in_for_the_cpu(library, monkeypatch)


def define(also=lambda x, out: out):
    settings = types.SimpleNamespace(offset=1)
    runs = []

    @fly.kernel
    def scale(x, out, factor: float):
        out[fly.arange(8)] = x[fly.arange(8)] * factor + settings.offset

    @fly.op("tests::replayed", "(x: f32[N], mut count: f32[N], factor: float) -> (out: f32[2, N])")
    def op(x, count, factor, out):
        scale[1](x, between := x.new_empty(len(x)), 1.0)
        scale[1](between, count, 1.0)
        scale[2](x.view(-1), out[1], factor)

    @fly.replayed(environment=["TESTS_MODE"])
    def run(x, count, *, factor=2.0):
        runs.append(None)
        return also(x, op(x, count, factor)), count

    return run, runs, settings


def last_launch(seen):
    return struct.unpack_from("PPf", bytes(seen.parameters))


def test_a_warm_call_repeats_the_launches_on_its_own_tensors(seen):
    run, runs, _ = define()
    kept = []
    for _ in range(5):
        x = torch.zeros(8)
        count = torch.zeros(8)
        before = seen.launches
        out, same = run(x, count)
        assert last_launch(seen) == (x.data_ptr(), out[1].data_ptr(), 2.0) and seen.launches == before + 3
        assert same is count and count._version == 1 and (out.shape, out.dtype) == ((2, 8), torch.float32)
        kept += [out, weakref.ref(x)]
    assert len(runs) == 2 and len({out.data_ptr() for out in kept[::2]}) == 5
    assert [reference() for reference in kept[1:-1:2]] == [None] * 4


def test_inference_mode_is_replayed_but_not_a_view_that_turns_out_to_be_a_copy(seen):
    fill = fly.kernel(lambda t: fly.store(t, 0, 1.0))
    for also, expected in ((lambda x, out: out, 2), (lambda x, out: fill[1](out.T.flatten()), 4)):
        run, runs, _ = define(also)
        with torch.inference_mode():
            for _ in range(4):
                run(torch.zeros(8), torch.zeros(8))
        assert len(runs) == expected


class Listing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Passing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def test_a_default_device_is_part_of_what_a_plan_is_for(seen):
    run, runs, _ = define(lambda x, out: torch.empty(3))
    x, count = torch.zeros(2, 8).unbind()
    for device, expected_runs in (("cpu", 2), ("meta", 6), ("cpu", 6)):
        with torch.device(device):
            assert [run(x, count)[0].device.type for _ in range(4)] == [device] * 4
            assert torch.empty(1).device.type == device and len(runs) == expected_runs


def test_whatever_could_change_the_launches_runs_the_host_code_again(seen, monkeypatch):
    run, runs, settings = define()
    x = torch.zeros(8)
    count = torch.zeros(8)

    def runs_again(*arguments, **keywords):
        before = len(runs)
        run(*arguments, **keywords)
        return len(runs) > before

    assert [runs_again(x, count) for _ in range(3)] == [True, True, False]
    for other in (torch.zeros(9)[1:], torch.zeros(16)[::2], count, count[:], torch.zeros(8, requires_grad=True)):
        assert runs_again(other, count.detach() if other.requires_grad else count) and not runs_again(x, count)
    assert runs_again(x, count, factor=3.0) and last_launch(seen)[2] == 3.0
    for mode in (Listing(), Passing(), torch.autograd.profiler.profile()):
        with mode:
            assert all(runs_again(x, count) for _ in range(3))
    with pytest.raises(ValueError, match="count must have shape"):
        run(torch.zeros(4), count)
    before = seen.launches
    assert fly.explain(run, x, count) == [] and seen.launches == before
    monkeypatch.setenv("TESTS_MODE", "1")
    assert [runs_again(x, count) for _ in range(3)] == [True, True, False]
    settings.offset = 2
    assert [runs_again(x, count) for _ in range(2)] == [True, False]


def test_nothing_is_replayed_while_another_gpu_is_current(seen, monkeypatch):
    current = [1]
    monkeypatch.setattr(interface, "torch_hooks", lambda: (lambda: current[0], lambda index: 0))
    run, runs, _ = define()
    for current[0] in (1, 1, 1, 0, 0, 1):
        run(torch.zeros(8), torch.zeros(8))
    assert len(runs) == 4


@pytest.mark.parametrize(
    ("also", "reason"),
    [
        (lambda x, out: out.zero_(), "it calls aten::zero_"),
        (lambda x, out: x[1:], "it returns something other than"),
        (lambda x, out: [out], "it returns something other than"),
        (lambda x, out: setattr(out, "mark", 1) or out, "it returns something other than"),
        (lambda x, out: fly.kernel(lambda t: fly.store(t, 0, 1.0))[1](OUTSIDE), "neither new nor a view"),
    ],
)
def test_a_call_that_does_more_is_never_replayed(seen, caplog, also, reason):
    caplog.set_level(logging.INFO, "flydsl")
    run, runs, _ = define(also)
    for _ in range(4):
        run(torch.zeros(8), torch.zeros(8))
    assert len(runs) == 4 and sum(reason in message for message in caplog.messages) == 1


def test_a_grid_that_is_read_from_a_tensor_is_not_replayed(seen):
    fill = fly.kernel(lambda x: fly.store(x, 0, 1.0))
    run = fly.replayed(lambda x, blocks: fill[blocks](x))
    for blocks in (1, 2, 3, 4):
        run(torch.zeros(8), torch.tensor(blocks))
        assert seen.geometry[0] == blocks


def test_a_list_may_serve_as_the_grid_of_several_launches(seen):
    fill = fly.kernel(lambda x: fly.store(x, 0, 1.0))

    @fly.replayed
    def run(x):
        grid = [2, 3]
        fill[grid](x)
        grid[0] = 5

    for _ in range(3):
        run(torch.zeros(8))
        assert seen.geometry[:2] == [2, 3]


def test_an_argument_that_may_change_unseen_is_not_replayed_or_kept(seen, caplog):
    caplog.set_level(logging.INFO, "flydsl")
    fill = fly.kernel(lambda x, out, value: fly.store(out, 0, value))

    @fly.replayed
    def run(x, layers, dtype=torch.float32):
        fill[1](x, torch.empty_like(x), layers[0].value)

    layer = torch.nn.Module()
    for layer.value in (1.0, 1.0, 1.0, 7.0):
        run(torch.zeros(8), [layer])
        assert last_launch(seen)[2] == layer.value
    assert [message for message in caplog.messages if "not replayed" in message] == [
        "run is not replayed: its argument layers is an object that may change"
    ]
    reference = weakref.ref(layer)
    layer = None
    assert reference() is None


def test_a_global_is_not_taken_for_the_argument_that_it_equals(seen):
    copy = fly.kernel(lambda x, out: fly.store(out, 0, x[0]))
    table = torch.zeros(8)

    @fly.replayed
    def run(x):
        copy[1](table, torch.empty_like(x))

    for x in (table, table, table, torch.zeros(8)):
        run(x)
        assert last_launch(seen)[0] == table.data_ptr()


def test_what_cannot_be_marked():
    with pytest.raises(TypeError, match="takes a function, got Module"):
        fly.replayed(torch.nn.Module())
    with pytest.raises(TypeError, match="last_launch must name each of its parameters"):
        fly.replayed(functools.wraps(last_launch)(lambda *args: None))


@pytest.mark.gpu
def test_replays_are_right_on_any_stream_and_in_a_graph():
    run, runs, _ = define()
    count = torch.zeros(8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    for _ in range(5):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(8, device="cuda")
            assert torch.equal(run(x, count)[0][1], 2 * x + 1) and torch.equal(count, x + 1 + 1)
    with torch.cuda.graph(graph):
        out, _ = run(x, count)
    x.normal_()
    graph.replay()
    assert torch.equal(out[1], 2 * x + 1) and len(runs) == 2
