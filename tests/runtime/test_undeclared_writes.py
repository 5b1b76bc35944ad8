"""An op whose kernel writes an input that is not `mut` runs, with a warning. The suite makes any other an error."""

import pytest
import torch
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
from flydsl.runtime.launch.kernel import Kernel

SIGNATURE = "(x: f32[N], step: int = 0) -> ()"


def reported():
    return pytest.warns(RuntimeWarning, match="tests::writer: the kernel .* writes to the input x.* 'mut x'")


def writer(launch):
    @fly.op("tests::writer", SIGNATURE)
    def op(x, step):
        launch(x)

    return op


@fly.kernel
def through_a_view(t):
    t.reshape(2, 4)[1, 0] = 1.0


@fly.kernel
def atomically(t):
    fly.atomic_add(t, 0, 1.0)


@fly.kernel
def bits(t):
    t[0] = 0x3F800000


@pytest.mark.parametrize(
    "launch",
    [lambda x: through_a_view[1](x), lambda x: atomically[1](x[3::2]), lambda x: bits[1](x.view(torch.int32))],
    ids=["reshaped in the kernel", "atomic on a slice", "as another type"],
)
def test_the_write_happens_and_is_reported_once(device, launch):
    x = torch.zeros(8, device=device)
    op = writer(launch)
    with reported():
        op(x)
    assert x.sum() == 1
    op(x)


@fly.op("tests::declared", "(mut x: f32[N]) -> ()")
def declared(x):
    atomically[1](x)


@pytest.mark.parametrize("way", ["torch.ops", "compiled", "explained first", "in another op"])
def test_however_the_op_is_first_called(way):
    x = torch.zeros(8)
    declared(x)
    op = writer(declared if way == "in another op" else lambda x: atomically[1](x))
    if way == "explained first":
        fly.explain(op, x)
    calls = {"torch.ops": torch.ops.tests.writer, "compiled": torch.compile(op, backend="eager", fullgraph=True)}
    with reported():
        calls.get(way, op)(x)


def test_on_a_gpu_a_kernel_that_is_already_warm_is_reported_and_stays_warm(library, monkeypatch):
    seen = stand_in_for_the_cpu(library, monkeypatch)
    kernel = fly.kernel(lambda t: fly.store(t, 0, 1.0))
    x = torch.zeros(8)
    kernel[1](x)
    op = writer(lambda x: kernel[1](x))
    before = seen.launches
    with reported():
        op(x)
    monkeypatch.setattr(Kernel, "_launch", None)
    op(x)
    assert seen.launches == before + 2


def test_a_kernel_that_prints(capsys):
    @fly.kernel
    def noisy(t):
        fly.print(t[0])
        t[0] = 1.0

    with reported():
        writer(lambda x: noisy[1](x))(torch.zeros(8))
    assert "block" in capsys.readouterr().out


def test_a_scalar_may_choose_the_write_but_a_counter_does_not_keep_launches_slow(monkeypatch):
    @fly.op("tests::writer", SIGNATURE)
    def op(x, step):
        atomically[1](x if step == 2 else scratch)

    x = torch.zeros(8)
    scratch = torch.zeros(8)
    op(x, 1)
    with reported():
        op(x, 2)
    for step in range(3, 40):
        op(x, step)
    monkeypatch.setattr(Kernel, "_launch", None)
    op(x, 40)
    assert scratch[0] == 39


def test_memory_that_is_also_given_as_mut_may_be_written():
    @fly.op("tests::writer", "(x: f32[M, N], mut out: f32[M, N]) -> ()")
    def op(x, out):
        kernel[1](out)

    kernel = fly.kernel(lambda t: fly.store(t, (0, 0), 1.0))
    matrix = torch.zeros(4, 8)
    op(matrix, matrix)
    op(matrix[:, :4], matrix[:, 4:])
    assert matrix[0].tolist() == [1, 0, 0, 0, 1, 0, 0, 0]
