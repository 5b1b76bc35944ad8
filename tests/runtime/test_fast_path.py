"""What `device` does on a GPU, tried on the mock driver: each launch comes once, and from the generated code."""

import struct
import sys

import fast_path
import pytest
import torch
from mock_gpu import stand_in_for_the_cpu

import flydsl as fly
from flydsl.runtime.launch import devices
from pytest_flydsl import tie_plans_to_the_environment


@pytest.fixture
def seen(library, monkeypatch):
    tie_plans_to_the_environment(monkeypatch)
    fast_path.launch_by_the_fast_path(monkeypatch)
    return stand_in_for_the_cpu(library, monkeypatch)


@pytest.fixture
def paths(seen, monkeypatch):
    """For each launch that reaches the driver, the path that it came by."""
    taken = []
    usual = devices.launcher

    def launcher(*arguments):
        def launch(*values):
            taken.append("fast" if "_fly_latest" in sys._getframe(1).f_globals else "slow")
            real(*values)

        real = usual(*arguments)
        return launch

    monkeypatch.setattr(devices, "launcher", launcher)
    return taken


def new_kernel():
    @fly.kernel
    def accumulate(x, /, total, *, factor: float = 2.0):
        fly.atomic_add(total, 0, x[0] * factor)

    return accumulate


def test_each_launch_reaches_the_driver_once_by_the_fast_path(seen, paths):
    kernel = new_kernel()
    x = torch.zeros(8)
    total = torch.zeros(8)
    before = seen.launches
    for given, factor in ((x, 3.0), (x, 4.0), (x[1:], 5.0), (total, 6.0)):
        kernel[2, 3](given, total, factor=factor)
        assert struct.unpack_from("PPf", bytes(seen.parameters)) == (given.data_ptr(), total.data_ptr(), factor)
    assert paths == ["fast"] * 4 and seen.launches == before + 4


def test_so_does_the_first_call_of_an_op_which_is_watched(paths):
    kernel = new_kernel()
    op = fly.op("tests::accumulate", "(x: f32[N], mut total: f32[N]) -> ()")(lambda x, total: kernel[1](x, total))
    op(torch.zeros(8), torch.zeros(8))
    assert paths == ["fast"]


def test_a_plan_does_not_outlive_its_target(seen, paths, monkeypatch):
    kernel = new_kernel()
    overlaps = []
    for target, disabled in (("sm_90", ""), ("sm_80", ""), ("sm_90", ""), ("sm_90", "dependent_launch")):
        monkeypatch.setenv("FLYDSL_TARGET", target)
        monkeypatch.setenv("FLYDSL_DISABLE", disabled)
        kernel[1](torch.zeros(8), torch.zeros(8))
        overlaps.append(seen.dependent)
    assert overlaps == [1, 0, 1, 0] and paths == ["fast"] * 4


def test_what_can_have_no_plan_runs_slowly(paths):
    new_kernel()[[1, 1]](torch.zeros(8), torch.zeros(8))
    fly.kernel(lambda x: fly.print(x[0]))[1](torch.zeros(8))
    assert paths == ["slow", "slow"]
