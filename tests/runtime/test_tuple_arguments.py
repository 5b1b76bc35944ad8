"""Tuples of tensors on the host: warm launches, ops, replays, tuning and bundles."""

import runpy
import struct
from unittest import mock

import pytest
import torch
from harness import poisoned
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
from flydsl import cli
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.tuning.copies import copy_of
from flydsl.runtime.tuning.dispatch import OPERATORS, Arguments
from flydsl.runtime.tuning.trial import Trial


def new_kernel():
    @fly.kernel
    def sums(xs, out, factor: float = 1.0):
        k = fly.block_id(0)
        out[k] = fly.sum(xs[k][fly.arange(64)]) * factor

    return sums


def test_a_warm_launch_follows_every_member(device):
    kernel = new_kernel()
    a, b, c = (torch.randint(9, (size,), device=device).float() for size in (64, 64, 20))
    calls = [(a, b), (b, a), [a, b], (a, c), (a, a), (a, b[1:]), (a, b[::2]), (a, b, c), (c,), (a.half(), b.half())]
    out = poisoned(3, torch.float32, device)

    def launch_all():
        for xs in calls:
            kernel[3](xs, out)
            assert out.tolist() == [*(x.double().sum().item() for x in xs), 0, 0][:3]

    launch_all()
    with mock.patch.object(Kernel, "_classify", side_effect=AssertionError("it took the slow path")):
        launch_all()
    with pytest.raises(TypeError, match=r"xs\[1\] must be a torch.Tensor"):
        kernel[3]((a, None), out)


def define_op(kernel):
    @fly.op("tests::sums", "(xs: list[f32|f16[_]], factor: float = 1.0) -> (out: f32[len(xs)])")
    def op(xs, factor, out):
        kernel[len(xs)](xs, out, factor)

    return op


def test_an_op_takes_a_list(device, poisoned_outputs):
    op = define_op(new_kernel())
    xs = [torch.randint(9, (size,), device=device).float() for size in (64, 5, 20)]
    expected = [2 * x.double().sum().item() for x in xs]
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    assert op(xs, 2.0).tolist() == op(tuple(xs), 2.0).tolist() == compiled(xs, 2.0).tolist() == expected
    with pytest.raises(NotImplementedError, match="tests::sums has no gradient"):
        op([xs[0], xs[1].requires_grad_()]).sum().backward()


def test_an_op_checks_each_member():
    op = fly.op("tests::rows", "(xs: list[any[_, D]], ys: list[xs.dtype[D]]?) -> ()")(lambda xs, ys: None)
    x = torch.zeros(2, 3)
    op([x, x[:1]], [x[0]])
    op([x], None)
    for error, message, arguments in (
        (ValueError, r"xs\[1\] must have shape \[_, D\] with D = 3, got \[3, 2\]", ([x, x.T], None)),
        (TypeError, r"ys\[0\] must be torch.float32, like xs", ([x], [x[0].half()])),
        (TypeError, r"xs\[1\] must be a torch.Tensor, got int", ([x, 1], None)),
        (TypeError, "xs must be a list of tensors, got Tensor", (x, None)),
        (ValueError, "xs must have at least one tensor", ([], [x[0]])),
        (ValueError, "xs must have at least one tensor", ([], None)),
    ):
        with pytest.raises(error, match=message):
            op(*arguments)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x: f32[N]) -> (ys: list[f32[N]])", "the output ys cannot be a list"),
        ("(xs: list[f32[_]]) -> (y: f32[_])", "y uses the size _"),
        ("(x: f32[N], y: f32[len(x)]) -> ()", r"y uses the size len\(x\)"),
        ("(x: f32[N], mut ys: list[f32[N]]?) -> ()", "both `mut` and optional"),
        ("(xs: list[int]) -> ()", "cannot read the signature"),
    ],
)
def test_a_bad_signature(signature, message):
    with pytest.raises(ValueError, match=message):
        fly.op("tests::bad", signature)


def test_a_write_to_a_member_must_be_declared(device):
    @fly.kernel
    def clear(xs):
        xs[fly.block_id(0) + 1][0] = 0.0

    xs = [torch.ones(2, device=device) for _ in range(2)]
    undeclared = fly.op("tests::clear", "(mut a: f32[N], bs: list[f32[N]]) -> ()")(lambda a, bs: clear[1]([a, *bs]))
    with pytest.warns(RuntimeWarning, match=r"input bs\[0\], as its argument xs\[1\]. Write 'mut bs'"):
        undeclared(xs[0], xs[1:])
    declared = fly.op("tests::clear", "(mut xs: list[f32[N]]) -> ()")(lambda xs: clear[1](xs))

    def cleared(x):
        parts = [x + 1, x + 2]
        declared(parts)
        return torch.cat(parts)

    assert torch.compile(cleared, backend="aot_eager", fullgraph=True)(xs[0]).tolist() == [2, 2, 0, 3]


def test_a_replay_launches_on_the_members_that_it_is_given(library, monkeypatch):
    seen = stand_in_for_the_cpu(library, monkeypatch)
    op = define_op(new_kernel())
    runs = []

    @fly.replayed
    def run(xs, pops=False):
        runs.append(None)
        return op([xs.pop()] if pops else xs[::-1])

    for _ in range(5):
        xs = [torch.zeros(8), torch.zeros(12)]
        out = run(xs)
        assert struct.unpack_from("PPP", bytes(seen.parameters)) == (xs[1].data_ptr(), xs[0].data_ptr(), out.data_ptr())
    assert len(runs) == 2
    assert len(run([*xs, torch.zeros(4)])) == 3
    for _ in range(4):
        xs = [torch.zeros(8), torch.zeros(12)]
        run(xs, pops=True)
        assert len(xs) == 1


def test_a_tuned_function_is_keyed_and_checked_by_its_members():
    kernel = new_kernel()

    def reference(xs, out):
        out.copy_(torch.stack([x.sum() for x in xs]))

    with mock.patch.dict(OPERATORS):

        @fly.autotune(
            "tests::sums",
            stages={"factor": [1, 2]},
            key=lambda xs, out: {"count": len(xs), "tokens": sum(map(len, xs))},
            reference=reference,
            outputs=["out"],
        )
        def tuned(xs, out, *, factor):
            kernel[len(xs)](xs, out, factor)

        arguments = Arguments(([torch.rand(9), torch.rand(30)], torch.empty(2)), {})
        (decision,) = fly.explain(tuned, *arguments.args)
    assert (decision.key.tokens, dict(decision.key.shape)) == (39, {"count": 2})
    trial = Trial(tuned, torch.device("cpu"), [copy_of(arguments)])
    assert trial.error({"factor": "1"}) < 1e-6 and trial.error({"factor": "2"}) > 0.5


BUNDLED = """
import torch, flydsl as fly

@fly.kernel
def clear(xs):
    xs[fly.block_id(0)][0] = 0.0

def warm_up(device, tokens):
    clear[2]([torch.empty(8, device=device), torch.empty(4, device=device)])
"""


def test_a_bundle_serves_tuples_of_the_length_that_it_was_built_for(library, tmp_path, monkeypatch):
    script = tmp_path / "tuples.py"
    script.write_text(BUNDLED)
    bundle = str(tmp_path / "tuples.zip")
    assert cli.main(["build", f"{script}:warm_up", "--target", "sm_90", "--tokens", "1", "-o", bundle]) == 0
    monkeypatch.setenv("FLYDSL_BUNDLES", bundle)
    monkeypatch.setenv("FLYDSL_RUN_ONLY", "1")
    seen = stand_in_for_the_cpu(library, monkeypatch)
    clear = runpy.run_path(str(script), run_name="tuples")["clear"]
    a, b = torch.zeros(16), torch.zeros(20)
    clear[2]((a, b))
    assert struct.unpack_from("PPii", bytes(seen.parameters)) == (a.data_ptr(), b.data_ptr(), 16, 20)
    with pytest.raises(ValueError, match=r"xs\[1\] has no memory behind it"):
        b.untyped_storage().resize_(0)
        clear[2]((a, b))
    with pytest.raises(fly.ToolchainError, match=r"the parameters are xs, xs\[0\], not xs, xs\[0\], xs\[1\]"):
        clear[1]((a,))
