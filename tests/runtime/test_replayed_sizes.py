"""One plan serves many sizes, and launches just what the host code would for each."""

import ctypes
import dataclasses
import logging
import struct

import pytest
import torch
from mock_gpu import stand_in_for_the_cpu
from noted_gpu import NotedGpu

import flydsl as fly
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch.kernel import Kernel

COUNTS = [*range(40), 64, 65, 127, 128, 1000, 1001]


@pytest.fixture
def gpu(monkeypatch):
    return NotedGpu(monkeypatch)


@pytest.fixture
def touch():
    @fly.kernel
    def touch(x, out, count: int = 0, TILE: fly.Constexpr[int] = 1):
        out[(0,) * out.ndim] = x[(0,) * x.ndim].to(out.dtype) + (count * TILE).to(out.dtype)

    return touch


def served(gpu, function, make, counts=COUNTS):
    """How many of the counts a plan served at first sight."""
    return sum(gpu.check(function, *make(count)) for count in counts)


@pytest.mark.parametrize(
    "view",
    [
        "x", "x.T", "x.mT[1:]", "x[:, 4:]", "x[1::3, None]", "x[-3:, ..., :5]", "x[: n // 2]", "x.view(-1)",
        "x.reshape(n, 2, 6).permute(1, 2, 0)", "x.unflatten(1, (3, 4)).flatten(0, 1)", "x.unsqueeze(0).squeeze(0)",
        "x.view(torch.int16)", "x.view(torch.int64)", "x.detach().contiguous().to(torch.float32)",
        "x[:, :1].expand(-1, 5)", "x.transpose(0, 1)[2]",
    ],
)  # fmt: skip
def test_views_follow_the_size(gpu, touch, view):
    take = eval(f"lambda x, n: {view}")

    @fly.replayed
    def run(x):
        tokens = x.shape[0]
        between = torch.empty_like(x)
        out = x.new_empty(tokens + 1, 3)
        touch[fly.cdiv(tokens, 8)](take(x, tokens), between, x.numel() // 3)
        touch[2, max(tokens, 9)](take(between, tokens), out[1:])
        return out, out[:, 1]

    assert served(gpu, run, lambda count: [torch.empty(count, 12)]) >= len(COUNTS) * 0.6


def test_strides_and_several_sizes_may_vary(gpu, touch):
    @fly.replayed
    def run(q, cache):
        out = torch.empty(q.size(), dtype=q.dtype)
        touch[q.shape[1], cache.size(0)](q, out, q.stride(0), TILE=1 << min(q.shape[1], 40).bit_length())
        return out

    assert served(gpu, run, lambda count: (torch.empty(2, count, 8), torch.empty(count // 3 + 1))) > len(COUNTS) / 2


@pytest.mark.parametrize(
    ("grid", "reason"),
    [
        (len, f"it needs the size as an int, as len(x) does, at {__file__}:"),
        (lambda x: int(x.shape[0] ** 0.5), "it needs the size as an int"),
        (lambda x: len(x.split(4)), "it needs the size as an int"),
        (lambda x: 1 if isinstance(x.shape[0], int) else 2, "it does something else"),
        (lambda x: x.shape[0].to_bytes(4)[3], "it raises AttributeError"),
    ],
)
def test_what_a_symbol_cannot_do_gets_a_plan_for_each_size(gpu, touch, caplog, grid, reason):
    caplog.set_level(logging.INFO, "flydsl")
    run = fly.replayed(lambda x: touch[grid(x)](x, torch.empty_like(x)))
    for count in range(2, 20):
        assert [gpu.check(run, torch.empty(count, 4)) for _ in range(3)][::2] == [False, True]
    assert sum("planned for each size anew" in message and reason in message for message in caplog.messages) == 1


def test_a_check_that_fails_at_another_size_still_raises(gpu, touch):
    @fly.op("tests::limited", "(x: f32[M, 4], y: f32[M]) -> (out: f32[cdiv(M, 2), 4])", replayed=True)
    def limited(x, y, out):
        if x.shape[0] > 100:
            raise ValueError(f"at most 100 rows, got {x.shape[0]}")
        touch[1](x, out)

    assert served(gpu, limited, lambda count: (torch.empty(count, 4), torch.empty(count)), range(2, 101)) > 90
    with pytest.raises(ValueError, match="at most 100 rows, got 101"):
        limited(torch.empty(101, 4), torch.empty(101))
    with pytest.raises(ValueError, match=r"y must have shape \[M\] with M = 50"):
        limited(torch.empty(50, 4), torch.empty(51))


def test_a_replay_asks_again_whether_tensors_overlap(gpu, touch):
    run = fly.replayed(lambda a, b: touch[2 if fly.overlaps(a, b) else 1](a[4:], b))
    memory = torch.empty(200)
    pairs = [(memory[40:80], memory[start : start + 40]) for start in range(0, 160, 4)]
    for _ in range(4):
        outcomes = [gpu.check(run, *pair) for pair in [*pairs, (memory, memory)]]
    assert all(outcomes)


def test_a_frozen_dataclass_may_hold_the_tensors(gpu, touch):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Layer:
        weights: tuple
        tile: int

    run = fly.replayed(lambda x, layer: touch[1](layer.weights[1], x, TILE=layer.tile))
    layers = [Layer((torch.empty(3), torch.empty(8)), tile) for tile in (1, 1, 1, 2, 2, 2, 1)]
    assert [gpu.check(run, torch.empty(4), layer) for layer in layers] == [0, 0, 1, 0, 0, 1, 1]


def test_an_op_runs_its_function_on_every_call_unless_it_is_replayed(gpu, touch):
    state = []

    def function(x, total, out):
        assert not torch._C._is_torch_function_mode_enabled()
        state.append(None)
        touch[len(state)](x, out)

    signature = "(x: f32[M, 4], mut total: f32[1]) -> (out: f32[M + 1, 4])"
    plain = fly.op("tests::plain", signature)(function)
    total = torch.zeros(1)
    for calls, count in enumerate([*COUNTS, 5, 5], 1):
        call = torch.ops.tests.plain if calls % 2 else plain
        assert call(torch.empty(count, 4), total).shape == (count + 1, 4)
        assert gpu.launches[-1].grid == (calls, 1, 1) and total._version == calls
    assert gpu.slow_calls < 15

    state.clear()
    replayed = fly.op("tests::plain", signature, replayed=True)(lambda x, total, out: state.append(touch[1](x, out)))
    for count in range(2, 100):
        assert replayed(torch.empty(count, 4), total).shape == (count + 1, 4)
    assert len(state) == 3


def test_one_plan_of_an_op_serves_any_number_that_is_no_size(gpu):
    seen = []

    @fly.op("tests::stepped", "(x: f32[M], step: int, rate: float?, rows: int) -> (out: f32[rows])")
    def stepped(x, step, rate, rows, out):
        seen.append((step, rate, type(rate), len(out)))

    for step in range(50):
        rate, rows = (step, None, step / 2)[step % 3], 4 + step % 2
        assert len(stepped(torch.empty(3), step, rate, rows)) == rows
        assert seen.pop() == (step, rate, type(None) if rate is None else float, rows)
    assert gpu.slow_calls <= 18


def test_a_gradient_is_never_passed_by(gpu, touch):
    op = fly.op("tests::graded", "(x: f32[N]) -> (out: f32[N])", replayed=True)(lambda x, out: touch[1](x, out))
    op.register_autograd(lambda context, gradient: gradient)
    detached = fly.replayed(lambda x: op(x.detach()))
    x = torch.zeros(4, requires_grad=True)
    assert [op(x.detach()).requires_grad for _ in range(4)] == [False] * 4
    assert [op(x).grad_fn is not None for _ in range(4)] == [True] * 4
    assert [gpu.check(detached, x) for _ in range(3)] == [False, False, True]


def test_a_part_may_run_on_every_call(gpu, touch):
    notes = []
    note = fly.on_every_call(lambda tensor, sizes: notes.append((tensor.data_ptr(), tensor.shape, sizes)))

    @fly.replayed
    def run(x):
        out = torch.empty_like(x)
        touch[1](x, out)
        note(out[1:], [x.shape[0] * 2])
        return out

    for count in range(2, 30):
        out = run(torch.empty(count, 4))
        assert notes == [(out.data_ptr() + 16, (count - 1, 4), [2 * count])] and type(notes.pop()[2][0]) is int
    assert gpu.slow_calls == 2


def tuned(touch, rule, **options):
    decided = set()

    def heuristic(stage, call):
        decided.add(call.tokens)
        return "2" if rule(call.tokens) else "1"

    @fly.autotune(
        "tests::tiled",
        stages={"tile": [1, 2]},
        key=lambda x, out: {"tokens": x.shape[0]},
        heuristic=heuristic,
        tune_on_first_call=False,
        **options,
    )
    def tiled(x, out, *, tile):
        touch[tile](x, out, TILE=tile)

    return fly.replayed(lambda x: tiled(x, torch.empty_like(x))), decided


@pytest.mark.parametrize(
    ("rule", "monotonic", "most_decisions"), [(lambda n: n % 3, False, 600), (lambda n: n > 345, True, 35)]
)
def test_each_count_gets_its_own_variant(gpu, touch, monkeypatch, rule, monotonic, most_decisions):
    monkeypatch.setattr("flydsl.runtime.tuning.autotune.OPERATORS", {})
    run, decided = tuned(touch, rule, monotonic=monotonic)
    for count in range(1, 600):
        run(torch.empty(count, 4))
        assert gpu.launches[-1].grid[0] == (2 if rule(count) else 1)
    assert gpu.slow_calls <= 4 and len(decided) <= most_decisions


def test_explain_says_what_a_monotonic_operator_really_gets(gpu, touch, monkeypatch):
    monkeypatch.setattr("flydsl.runtime.tuning.autotune.OPERATORS", {})
    run, _ = tuned(touch, lambda tokens: tokens == 100, monotonic=True)
    run(torch.empty(100, 4))
    (decision,) = fly.explain(run, torch.empty(100, 4))
    assert gpu.launches[-1].grid[0] == 1 and decision.variants == {"tile": "1"} and "128 tokens" in decision.source


def test_the_driver_gets_each_sizes_grid_parameters_and_tensor_maps(library, monkeypatch):
    seen = stand_in_for_the_cpu(library, monkeypatch)

    @fly.kernel
    def gram(a, out):
        rows = fly.block_id(0) * 64 + fly.arange(64)[:, None]
        total = fly.zeros((64, 64))
        for start in fly.range(0, a.shape[1], 64, stages=2):
            tile = a[rows, start + fly.arange(64)]
            total = fly.dot(tile, tile.T, total)
        out[rows, fly.arange(64)] = total

    run = fly.replayed(lambda a: gram[fly.cdiv(a.shape[0], 64)](a, torch.empty(a.shape[0], 64)))
    a = torch.empty(500, 256).half()
    maps_at = len(fly.compile(gram, a, torch.empty(500, 64))._program.parameters)
    run(a[:90])
    run(a[:100])
    for rows in (70, 80, 200, 70, 500, 500, 200):
        run(a[-rows:])
        address, _, row_bytes, mapped_rows = (ctypes.c_uint64 * 4).from_address(seen.listing[maps_at])
        assert (address, row_bytes, mapped_rows) == (a[-rows:].data_ptr(), 512, rows)
        assert struct.unpack("i", ctypes.string_at(seen.listing[2], 4)) == (rows,)
        assert seen.geometry[0] == fly.cdiv(rows, 64)


def test_a_plan_follows_the_stream(library, monkeypatch, touch):
    seen = stand_in_for_the_cpu(library, monkeypatch)
    stream = [0]
    monkeypatch.setattr(interface, "torch_hooks", lambda: (lambda: 1, lambda index: stream[0]))
    run = fly.replayed(lambda x: touch[x.shape[0]](x, torch.empty_like(x)))
    for count, stream[0] in enumerate([0, 0, 0, 7, 7, 0, 9], 2):
        run(torch.empty(count, 4))
        assert (seen.geometry[0], seen.stream or 0) == (count, stream[0])


def sized_by_its_tokens():
    @fly.kernel
    def fill(out, TILE: fly.Constexpr[int]):
        out[fly.block_id(0) * TILE + fly.arange(TILE), 0] = TILE

    @fly.replayed
    def filled(x):
        out = torch.empty_like(x)
        tile = 8 if x.shape[0] < 20 else 32
        fill[fly.cdiv(x.shape[0], tile)](out, tile)
        return out

    return filled


def test_nothing_is_compiled_or_planned_after_precompiling(library, monkeypatch, capsys):
    seen = stand_in_for_the_cpu(library, monkeypatch)
    filled = sized_by_its_tokens()
    before = seen.launches
    assert fly.precompile(lambda tokens: filled(torch.empty(tokens, 4)), 300) == 2
    assert seen.launches == before and "compiling: 100%" in capsys.readouterr().err
    monkeypatch.setattr(Kernel, "_classify", None)
    for count in range(1, 301):
        assert filled(torch.empty(count, 4)).shape == (count, 4)
        assert seen.geometry[0] == fly.cdiv(count, 8 if count < 20 else 32)


def test_precompiling_on_any_device(device, monkeypatch):
    filled = sized_by_its_tokens()
    x = torch.zeros(40, 4, device=device)
    assert [fly.precompile(lambda tokens: filled(x[:tokens]), 40, progress=False) for _ in range(2)] == [2, 0]
    monkeypatch.setattr(Kernel, "_compile_and_load", None)
    for count in (1, 19, 20, 33):
        assert filled(x[:count])[:, 0].tolist() == [8 if count < 20 else 32] * count


def test_what_precompile_refuses():
    with pytest.raises(TypeError, match="takes a function of the token count, got int"):
        fly.precompile(3, 3)
    with pytest.raises(TypeError, match="max_tokens must be an int, got float"):
        fly.precompile(print, 3.0)
    with pytest.raises(ValueError, match="max_tokens must be 1 or more, got 0"):
        fly.precompile(print, 0)
