"""Dependent launch: no more than two kernels overlap, unless an author asks for that by name."""

import re

import pytest
import torch
from harness import emulate_without

import flydsl as fly
from flydsl import kernels
from flydsl.cli.subjects import expand, record
from flydsl.runtime.launch.recording import Recorder


def releases_first(x, out):
    fly.release_dependents()
    out[0] = fly.load(x, 0, early=True) + x[1]


def releases_in_a_branch(x, out):
    if fly.num_blocks(0) > 64:
        fly.release_dependents()
    out[0] = 1


def waits_in_a_branch(x, out):
    fly.release_dependents()
    if fly.load(x, 0, early=True) > 0:
        out[0] = 1


def releases_in_a_loop_that_may_not_run(x, out):
    for _ in range(fly.num_blocks(0) - 100):
        fly.release_dependents()
    out[0] = 1


def releases_before_waiting(x, out):
    fly.release_dependents(before_wait=True)
    out[0] = fly.load(x, 0, early=True) + x[1]


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (releases_first, "load wait release load store"),
        (releases_in_a_branch, "wait release wait store"),
        (waits_in_a_branch, "load wait release store wait"),
        (releases_in_a_loop_that_may_not_run, "wait release wait store"),
        (releases_before_waiting, "release load wait load store"),
    ],
)
def test_a_release_follows_the_wait_and_early_loads_stay_early(function, steps):
    kernel = fly.kernel(dependent_launch=True)(function)
    x = torch.ones(2)
    out = torch.zeros(1)
    mlir = fly.compile(kernel, x, out, target="sm_90").mlir
    assert re.findall(r'"fly\.(load|store|wait|release)', mlir) == steps.split()
    kernel[100](x, out)
    assert out.item() in (1, 2)


def test_the_emulator_catches_a_release_before_the_wait():
    tensors = {"x": torch.ones(2), "out": torch.zeros(1)}
    compiled = fly.compile(fly.kernel(dependent_launch=True)(releases_first), **tensors, target="sm_90")
    with pytest.raises(fly.KernelError, match="releases the next kernel while the previous one may still be running"):
        emulate_without("fly.wait_for_producer", compiled, tensors)


def test_the_emulator_catches_an_access_before_the_wait():
    tensors = {"x": torch.ones(2), "out": torch.zeros(1)}
    compiled = fly.compile(fly.kernel(dependent_launch=True)(releases_before_waiting), **tensors, target="sm_90")
    with pytest.raises(fly.KernelError, match="touches x before waiting for the previous kernel"):
        emulate_without("fly.wait_for_producer", compiled, tensors)


class LastLaunch(Recorder):
    def _note(self, kernel, kinds, target):
        self.launches += 1
        self.ir = kernel._specialisations.get(kinds, target).compiled.ir


@pytest.mark.parametrize("subject", [*expand(["kimi_k3", "minimax_m2.5", "deepseek_v4"]), "kimi_k3_layer ranks=8"])
def test_no_operator_lets_a_longer_overlap_escape(subject):
    for tokens in (1, 16, 4096):
        record(recorder := LastLaunch(), subject, "sm_90", [tokens])
        assert "before_wait=True" not in recorder.ir


@fly.kernel(threads=32, dependent_launch=True)
def write_slowly(x, value: float):
    fly.release_dependents()
    busy = x[0:32] * 0
    for _ in range(50_000):
        busy = fly.sin(busy)
    x[0:32] = busy + value


@fly.kernel(threads=32, dependent_launch=True)
def read_early(x, out):
    out[0:32] = fly.load(x, fly.arange(32), early=True)


def operators():
    logits = torch.randn(4, 896)
    bias = torch.zeros(896).bfloat16()
    ids = torch.randint(8, (4, 2), dtype=torch.int32)
    weights = torch.rand(4, 2)
    x = torch.randn(4, 128).bfloat16()
    matrix = torch.randn(128, 128).bfloat16()
    experts = kernels.prepare_experts(torch.randn(8, 256, 128).bfloat16(), torch.randn(8, 128, 128).bfloat16())
    return [
        lambda: kernels.kimi_k3_b1_route_sort(logits[:1], bias, model_dim=64),
        lambda: kernels.moe_route_sort(logits, bias, topk=16),
        lambda: kernels.moe_sorting(ids, weights, 8, 128, torch.bfloat16, 16),
        lambda: kernels.fused_moe(x, experts, weights, ids, activation="silu"),
        lambda: kernels.kimi3_latent_projection_add3(x, matrix, x, x),
    ]


@fly.kernel(threads=32, dependent_launch=True)
def write_late(x):
    fly.release_dependents()
    x[0:32] = 7


def test_the_emulator_finds_that_no_operator_leaves_the_kernel_before_it_in_flight(monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", "sm_90")
    for call in operators():
        write_late[1](x := torch.zeros(32))
        call()
        read_early[1](x, out := torch.zeros(32))
        assert torch.all(out == 7)


def test_the_emulator_sees_the_overlaps_inside_an_operator(monkeypatch):
    """The experts' first kernel follows the sort, and so must not read the routing early."""
    monkeypatch.setenv("FLYDSL_TARGET", "sm_90")
    x = torch.randn(40, 128).bfloat16()
    experts = kernels.prepare_experts(torch.randn(8, 256, 128).bfloat16(), torch.randn(8, 128, 128).bfloat16())
    weights = torch.rand(40, 2)
    ids = torch.randint(8, (40, 2), dtype=torch.int32)
    usual = fly.load
    monkeypatch.setattr(fly, "load", lambda *arguments, **options: usual(*arguments, **options | {"early": True}))
    with pytest.raises(fly.KernelError, match=r"this early load reads a part of .* may still be running"):
        kernels.fused_moe(x, experts, weights, ids, activation="silu")


@pytest.mark.gpu
def test_an_early_load_sees_what_was_written_before_an_operator():
    with torch.device("cuda"):
        x = torch.zeros(32)
        out = torch.zeros(32)
        calls = operators()
    for number, call in enumerate(calls * 10):
        write_slowly[1](x, float(number))
        call()
        read_early[1](x, out)
        assert out[0].item() == number
