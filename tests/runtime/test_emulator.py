"""The faults that the emulator reports, and its models of AMD's matrix instructions."""

import csv
import dataclasses
import linecache
import re

import numpy as np
import pytest
import torch

import flydsl as fly
from flydsl.lowering.vendors import target_named
from flydsl.runtime.emulator.machine import Emulator, HostTensor
from flydsl.runtime.emulator.models import amd


def fault(kernel, message, *arguments):
    with pytest.raises(fly.KernelError, match=message) as caught:
        kernel[2](*arguments)
    assert linecache.getline(*caught.value.location[:2]).endswith("# here\n")


def test_a_waived_check_that_was_needed():
    @fly.kernel
    def overrun(x):
        fly.store(x, fly.block_id(0) * 64 + fly.arange(64), 1.0, check=False)  # here

    whole = torch.zeros(128)
    fault(
        overrun,
        r"writes 4 bytes at byte 400 of x, which is outside its 400 bytes \(block \(1, 0, 0\), thread 36\)",
        whole[:100],
    )
    assert not whole[100:].any()


def test_a_read_of_unwritten_shared_memory():
    @fly.kernel
    def half_filled(x):
        buffer = fly.shared(64)
        buffer[:32] = 1.0
        x[fly.arange(64)] = buffer[:]  # here

    fault(half_filled, "nothing has written", torch.zeros(64))


def test_an_overflow_that_reaches_an_index():
    @fly.kernel
    def paged(pages, cache, out):
        page = pages[fly.arange(2)]
        out[fly.arange(2)] = fly.load(cache, page * 37440 + 1, mask=page != 2**31 - 1)  # here

    cache = torch.arange(8.0)
    out = torch.zeros(2)
    paged[1](torch.tensor([0, 2**31 - 1], dtype=torch.int32), cache, out)  # masked, so it is no mistake
    assert out.tolist() == [1, 0]
    fault(paged, r"overflowed i32.*\.to\(fly.i64\)", torch.tensor([0, 60000], dtype=torch.int32), cache, out)


def test_a_hash_may_wrap_around():
    @fly.kernel
    def hashed(keys, out):
        out[keys[0] * 2654435761 % 8] = 1.0

    out = torch.zeros(8)
    hashed[1](torch.tensor([123457]).to(torch.uint32), out)
    assert out.argmax() == 123457 * 2654435761 % 8


@fly.kernel
def reverse_through_shared(x):
    buffer = fly.shared(128)
    i = fly.arange(128)
    buffer[:] = x.reshape(128)[:]
    x.reshape(128)[:] = buffer[127 - i]


@fly.kernel
def reverse_in_place(x):
    x.reshape(128)[:] = x.reshape(128)[127 - fly.arange(128)]


def run_edited(kernel, edit, target="sm_90"):
    """The compiler never makes these mistakes, so they are made for it."""
    x = torch.arange(128.0)
    program = fly.compile(kernel, x, target=target)._thread_program
    emulator = Emulator(dataclasses.replace(program, mlir=edit(program.mlir)), target_named(target))
    emulator.launch((1, 1, 1), [HostTensor("x", x.data_ptr(), 512), np.full((1, 1), 128, np.uint32)])
    return x


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx950"])
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (reverse_through_shared, "reads shared memory that another thread wrote"),
        (reverse_in_place, "writes x that another thread read"),
    ],
)
def test_a_missing_barrier_is_a_race(kernel, message, target):
    assert torch.equal(run_edited(kernel, lambda mlir: mlir, target), torch.arange(128.0).flip(0))
    with pytest.raises(fly.KernelError, match=f"a race: this {message}"):
        run_edited(kernel, lambda mlir: re.sub(r".*gpu.barrier.*\n", "", mlir), target)


def test_a_barrier_that_some_threads_skip():
    def only_odd_threads(match):
        where = match[1]
        return f"""%t = "fly.thread_id"() : () -> i32 {where}
            %odd = arith.trunci %t : i32 to i1 {where}
            scf.if %odd {{ gpu.barrier {where} }} {where}"""

    def edit(mlir):
        return re.sub(r"gpu.barrier (.*)", lambda match: only_odd_threads(match).replace("}", "} else { }"), mlir)

    with pytest.raises(fly.KernelError, match="only some threads of a block reach this barrier"):
        run_edited(reverse_in_place, edit)


@pytest.mark.parametrize(
    "name", ["16x16x16_bf16", "16x16x16_f16", "16x16x4_f32", "16x16x32_fp8_fp8", "32x32x8_bf16", "32x32x8_f16"]
)
def test_mfma_models_match_amds_lane_maps(golden_folder, name):
    model = amd.WAVE_MODELS[f"amd.mfma_{name.replace('fp8_fp8', 'f8e4m3fnuz')}"]
    for matrix, lane_map in (("A", model.a), ("B", model.b), ("D", model.c)):
        _, *rows = csv.reader((golden_folder / "mfma" / f"f32_{name}.{matrix}.csv").read_text().splitlines())
        assert len(rows) == 64
        for lane, *cells in rows:
            assert cells == ["{}[{}][{}]".format(matrix, *lane_map(int(lane), i)) for i in range(len(cells))]
