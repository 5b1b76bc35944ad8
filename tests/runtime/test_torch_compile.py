"""A plain launch is one node of `torch.compile`'s graph."""

import dataclasses
import enum
import types
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from harness import python
from torch._dynamo.testing import CompileCounterWithBackend

import flydsl as fly
from flydsl.runtime.tuning.dispatch import OPERATORS


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@fly.kernel
def axpy(x, out, factor: float = 2.0, offset: int = 0, *, BLOCK: fly.Constexpr[int] = 64, negate: bool = False):
    i = fly.block_id(0) * BLOCK + fly.arange(BLOCK)
    out[i] = fly.where(negate, -1, 1) * x[i] * factor + offset


def whole_numbers(size, device="cpu"):
    return torch.randint(-9, 9, (size,), device=device).float()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_writes_are_seen_and_sizes_stay_symbolic(device, backend, poisoned_allocations):
    def function(x, kept):
        out = torch.empty_like(x)
        before = kept + 0
        axpy[fly.cdiv(x.shape[0], 64)](x + 1, out, offset=x.shape[0])
        axpy.options(threads=64)[(x.shape[0] + 31) // 32, 1](out, kept, 0.5, BLOCK=32, negate=True)
        return out * 2, before, kept + 1

    counter = CompileCounterWithBackend(backend)
    run = compiled(function, counter, dynamic=True)
    for size in (100, 333, 7):
        x = whole_numbers(size, device)
        kept = torch.ones(size, device=device)
        expected = (x.double() + 1) * 2 + size
        results = [result.double() for result in (*run(x, kept), kept)]
        torch.testing.assert_close(results, [expected * 2, expected * 0 + 1, 1 - expected / 2, -expected / 2])
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_views_tuples_and_arguments_that_share_memory(device, backend):
    @fly.kernel
    def chain(source, middle, again, outs):
        i = fly.arange(8)
        middle[i] = source[i] + 1
        outs[fly.block_id(0) + 1][i] = again[i] * 2

    def function(x):
        table = x.new_zeros(8, 3)
        copy = x.clone()
        axpy[1](copy, copy)
        chain[1](copy, table[:, 0], table[:, 0], [table[:, 1], table[:, 2]])
        return table, copy

    x = whole_numbers(8, device)
    table, copy = compiled(function, backend)(x)
    assert torch.equal(copy, 2 * x) and torch.equal(table, torch.stack([2 * x + 1, 0 * x, 4 * x + 2], 1))


def test_only_what_is_written_counts_as_changed():
    def function(weight, x):
        out = torch.empty(8)
        axpy[1](weight, out)
        axpy[1](x, out[4:])
        return out * weight

    weight = torch.full((8,), 3.0, requires_grad=True)
    x = torch.ones(1).expand(4)
    compiled(function)(weight, x).sum().backward()
    assert weight.grad.tolist() == [6] * 4 + [2] * 4 and weight._version == x._version == 0


def test_launches_in_both_passes_of_an_autograd_function():
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            axpy[1](x, out := torch.empty_like(x), 3.0)
            return out

        @staticmethod
        def backward(ctx, gradient):
            axpy[1](gradient, out := torch.empty_like(gradient), 3.0)
            return out

    x = whole_numbers(8).requires_grad_()
    compiled(lambda x: Tripled.apply(x).square().sum())(x).backward()
    assert torch.equal(x.grad, 18 * x)


class Sign(enum.IntEnum):
    PLUS = 1
    MINUS = -1


class Pair(NamedTuple):
    first: int
    second: float


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int
    dtype: fly.DType


@fly.kernel
def constant(out, value: fly.Constexpr, number: fly.Constexpr):
    out[0] = number(value)


def doubled(value):
    return 2 * value


def adding(amount):
    return lambda value: value + amount


@pytest.mark.parametrize(
    ("values", "number"),
    [
        ((1, 2, 3, 2.5, 3.5, True), float),
        (("a", "abc"), len),
        (((1, 2), [3, 4, 5], torch.Size([7])), sum),
        (({"a": 1}, {"a": 2}), lambda table: table["a"]),
        ((fly.f32, fly.i8, torch.float16), lambda dtype: dtype.bits),
        ((Sign.PLUS, Sign.MINUS), lambda sign: int(sign is Sign.PLUS)),
        ((Pair(1, 2.0), Pair(1, 3.0), Pair(2, 3.0)), lambda pair: pair.first + pair.second),
        ((Settings(1, fly.f32), Settings(2, fly.f32), Settings(2, fly.i8)), lambda each: each.size + each.dtype.bits),
        ((abs, doubled, fly.func(doubled), lambda x: x + 1), lambda function: function(-3)),
        ((adding(1), adding(2)), lambda function: function(-3)),
    ],
    ids=["numbers", "text", "sequences", "dicts", "types", "enums", "records", "dataclasses", "functions", "closures"],
)
def test_each_constant_gets_its_own_kernel(values, number):
    @compiled
    def run(value):
        constant[1](out := torch.empty(1), value, number)
        return out

    for value in (*values, *values):
        constant[1](expected := torch.empty(1), value, number)
        assert run(value) == expected


def test_constants_and_options_that_are_made_in_the_graph():
    @fly.kernel
    def either(a, b, settings: fly.Constexpr, pair: fly.Constexpr, function: fly.Constexpr):
        (a if settings.size > 40 else b)[0] = function(settings.size + pair.first)

    def function(x):
        a, b = torch.zeros(1), torch.zeros(1)
        size = x.shape[0]
        launch = either.options(threads=size).options(blocks_per_sm=None)[1]
        launch(a, b, Settings(size, fly.f32), Pair(size, 1.0), doubled)
        return torch.cat([a, b])

    run = compiled(function, dynamic=True)
    assert [run(torch.empty(size)).tolist() for size in (32, 64, 32)] == [[0, 128], [256, 0], [0, 128]]


@dataclasses.dataclass
class Square:
    side: int

    def __post_init__(self):
        self.area = self.side**2


@pytest.mark.parametrize("make", [Square, adding], ids=["an attribute that is no field", "a closure"])
def test_a_constant_keeps_all_that_it_holds(make):
    def number(value):
        return value(0) ** 2 if callable(value) else value.area

    def function(x):
        constant[1](out := torch.empty(1), make(x.shape[0]), number)
        return out + x[0]

    run = torch.compile(function, backend="aot_eager")
    assert [run(torch.ones(size)).item() for size in (2, 3, 4, 2)] == [5, 10, 17, 5]


def test_the_kernel_may_be_an_argument():
    @compiled
    def run(kernel, x):
        kernel.options(threads=64)[1](x, out := torch.empty(8))
        return out

    negate = fly.kernel(lambda x, out: fly.store(out, fly.arange(8), -x[fly.arange(8)]))
    assert [run(kernel, torch.ones(8))[0] for kernel in (axpy, negate, axpy)] == [2, -1, 2]


def test_a_size_that_depends_on_data():
    def function(x):
        kept = x[x > 0]
        out = torch.empty_like(kept)
        axpy[fly.cdiv(kept.shape[0], 64)](kept, out, offset=kept.shape[0])
        return out

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(function)(torch.tensor([1.0, -1, 3])).tolist() == [4, 8]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_kernel_that_only_asserts_is_not_dropped(backend):
    @fly.kernel
    def check(x):
        assert x[0] > 0, "not positive"

    run = compiled(lambda x: (check[1](x - 1), x + 1)[1], backend)
    assert run(torch.full((1,), 2.0)) == 3
    with pytest.raises(fly.KernelError, match="not positive"):
        run(torch.ones(1))


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda x: axpy[1](x, x, "two"), TypeError, "factor must be a float, got str"),
        (lambda x: axpy[1](x, x, num_warps=4), TypeError, "unexpected keyword argument 'num_warps'"),
        (lambda x: axpy[1](x.int(), x.int()), fly.CompileError, "out holds i32|would lose|cannot"),
        (lambda x: axpy[doubled](x, x), TypeError, "the grid must be an int or a tuple of ints, not a function"),
        pytest.param(
            lambda x: axpy[lambda meta: 1](x, x),
            TypeError,
            "not a function",
            marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="a lambda that is made here breaks the graph"),
        ),
        (lambda x: axpy[-1](x, x), ValueError, "none negative"),
    ],
)
def test_a_mistake_raises_what_it_does_in_eager_mode(launch, error, message):
    with pytest.raises(error, match=message):
        compiled(launch)(torch.ones(8))


def test_a_constant_that_cannot_be_traced_only_breaks_the_graph():
    class Holder:
        def __init__(self, value):
            self.value = value

    def function(x):
        constant[1](out := torch.empty(1), Holder(x.shape[0]), lambda holder: holder.value + offset)
        return out + x

    offset = 1
    run = torch.compile(function, backend="aot_eager")
    assert [run(torch.ones(size))[0].item() for size in (2, 3, 4)] == [4, 5, 6]
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="pass a dataclass or a named tuple"):
        compiled(function)(torch.ones(2))


def test_a_kernel_that_comes_to_write_another_tensor_warns():
    settings = types.SimpleNamespace(to_first=False, value=1.0)

    @fly.kernel
    def fill(a, b):
        (a if settings.to_first else b)[0] = settings.value

    run = compiled(lambda a, b: fill[1](a, b))
    a, b = torch.zeros(1), torch.zeros(1)
    for settings.value in (1.0, 2.0):
        run(a, b)
        assert (a, b) == (0, settings.value)
    settings.to_first = True
    with pytest.warns(RuntimeWarning, match="writes to its argument a, which the compiled graph takes to be only read"):
        run(a, b)


def tuned_axpy(**options):
    with mock.patch.dict(OPERATORS):

        @fly.autotune(
            "tests::axpy",
            stages={"block": [32, 64]},
            key=lambda x, out, offset: {"tokens": len(x)},
            heuristic=lambda stage, call: "32" if call.tokens < 50 else "64",
            tune_on_first_call=False,
            **options,
        )
        def tuned(x, out, offset, *, block):
            axpy[fly.cdiv(len(x), block)](x, out, float(block), offset, BLOCK=block)

    return tuned


@pytest.mark.parametrize("outputs", [(), ("out",)])
def test_a_tuned_call_chooses_its_variant_when_the_graph_runs(device, outputs, poisoned_allocations):
    tuned = tuned_axpy(outputs=outputs)

    def function(x):
        tuned(x, chosen := torch.empty_like(x), x.shape[0])
        tuned(x, offset=0, out=(forced := torch.empty_like(x)), block=32)
        return chosen, forced

    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(function, counter, dynamic=True)
    for size, block in ((10, 32), (100, 64)):
        x = whole_numbers(size, device)
        torch.testing.assert_close(run(x), (x * block + size, x * 32))
    assert counter.frame_count == 1


def test_a_tuned_call_that_writes_more_than_its_outputs_warns():
    tuned = tuned_axpy(outputs=["x"])
    with pytest.warns(RuntimeWarning, match="writes to its argument out, .* `outputs` or `scratch`"):
        compiled(lambda x, out: tuned(x, out, 0))(torch.ones(8), torch.ones(8))


def test_a_graph_from_another_process_is_refused():
    compiled(lambda x: axpy[1](x, x))(torch.ones(8))
    with pytest.raises(RuntimeError, match="calls axpy, but was traced in another process"):
        torch.ops.flydsl.call("axpy:0", [torch.ones(8)], [], [])


@pytest.mark.sweep
def test_a_new_process_imports_torchs_compiler_only_to_compile(tmp_path):
    script = """
        import sys, torch, flydsl as fly

        @fly.kernel
        def fill(x):
            x[0] = 5.0

        fill.options(threads=64)[1](torch.zeros(1))
        assert "torch._dynamo" not in sys.modules
        run = torch.compile(lambda x: fill.options(threads=32)[1](x), backend="aot_eager", fullgraph=True)
        run(x := torch.zeros(1))
        print(x.item())
    """
    assert python(script, tmp_path).stdout == "5.0\n"


@pytest.mark.gpu
def test_under_torchs_own_cuda_graphs():
    def function(x):
        axpy[fly.cdiv(x.shape[0], 64)](x + 1, out := torch.empty_like(x))
        return out - 1

    run = compiled(function, "inductor", mode="reduce-overhead")
    for _ in range(4):
        x = whole_numbers(1000, "cuda")
        assert torch.equal(run(x), 2 * x + 1)
