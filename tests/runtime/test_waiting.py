"""The emulator sets aside the blocks and waves that wait, and reports those that would wait for ever."""

import dataclasses
import linecache
import re

import numpy as np
import pytest
import torch

import flydsl as fly
from flydsl.lowering.vendors import target_named
from flydsl.runtime.emulator import machine
from flydsl.runtime.emulator.control import Wait


@pytest.fixture(params=["sm_90", "gfx950"], autouse=True)
def emulated(request, monkeypatch):
    """Never a GPU, on which these kernels could hang."""
    monkeypatch.setenv("FLYDSL_TARGET", request.param)


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


def peek(flags, at):
    return fly.atomic_add(flags, at, 0, order="acquire")


@fly.func
def take(locks, at):
    while fly.atomic_cas(locks, at, 0, 1, order="acquire") != 0:  # waits
        pass


def give(locks, at):
    fly.atomic_exchange(locks, at, 0, order="release")


@pytest.mark.parametrize(("blocks", "turns"), [(3, 4), (150, 1)])
def test_a_lock_guards_a_tile(blocks, turns):
    @fly.kernel
    def add_under_lock(lock, total, turns):
        i = fly.arange(200)
        for _ in range(turns):
            take(lock, 0)
            total[i] = total[199 - i] + i + fly.block_id(0).to(fly.i32)
            give(lock, 0)

    total = zeros(200)
    add_under_lock[blocks](zeros(1), total, turns)
    assert total.sum() == turns * (blocks * sum(range(200)) + 200 * sum(range(blocks)))


def test_blocks_meet_again_and_again_in_a_grid_of_many_batches():
    @fly.kernel(threads=256)
    def rotate(count, rows):
        block = fly.block_id(0)
        blocks = fly.num_blocks(0)
        for step in range(3):
            rows[step + 1, block] = rows[step, (block + 37) % blocks]
            fly.atomic_add(count, 0, 1, order="release")
            while peek(count, 0) < (step + 1) * blocks:
                pass

    rows = torch.randn(4, 300)
    rotate[300](zeros(1), rows)
    assert torch.equal(rows[3], rows[0].roll(-111))


@pytest.mark.parametrize("step", [1, -1])
def test_each_block_waits_for_its_neighbour(step):
    @fly.kernel
    def chain(ready, sums, step):
        block = fly.block_id(0)
        while 0 <= block - step < fly.num_blocks(0) and peek(ready, block - step) == 0:
            pass
        sums[block] = sums[block] + sums[block - step]
        fly.atomic_exchange(ready, block, 1, order="release")

    x = torch.randint(100, (70,))
    sums = x.clone()
    chain[70](zeros(70), sums, step)
    assert torch.equal(sums, x.cumsum(0) if step == 1 else x.flip(0).cumsum(0).flip(0))


def test_a_wait_that_gives_up_is_no_deadlock():
    @fly.kernel
    def impatient(flag, out):
        tries = 0
        while peek(flag, 0) == 0 and tries < 400 + fly.block_id(0):
            tries += 1
        out[fly.block_id(0)] = tries

    out = torch.zeros(2, dtype=torch.int64)
    impatient[2](zeros(1), out)
    assert out.tolist() == [400, 401]


def test_a_block_that_signals_late_while_it_waits_is_no_deadlock():
    @fly.kernel
    def answer(flags):
        block = fly.block_id(0)
        spins = 0
        while peek(flags, block) == 0:
            spins += 1
            if block == 0 and spins == 50:
                fly.atomic_exchange(flags, 1, 1)
        fly.atomic_exchange(flags, 0, 1)

    answer[2](flags := zeros(2))
    assert flags.tolist() == [1, 1]


def never_gives(flags):
    take(flags, 0)


def counts_its_spins(flags):
    spins = 0
    while True:  # waits
        if peek(flags, 0) != 0:
            break
        spins += 1
        fly.atomic_add(flags, 1, 1)
    flags[2 + fly.block_id(0)] = spins.to(fly.i32)


def waits_for_a_whole_tile(flags):
    fly.atomic_add(flags, fly.block_id(0), 1)
    while fly.any(peek(flags, fly.arange(200)) == 0):  # waits
        pass


def looks_under_a_lock(flags):
    is_set = False
    while not is_set:  # waits
        take(flags, 0)
        is_set = flags[1] != 0
        give(flags, 0)


@pytest.mark.parametrize("function", [never_gives, counts_its_spins, waits_for_a_whole_tile, looks_under_a_lock])
def test_a_deadlock_names_the_line_that_waits(function):
    with pytest.raises(fly.KernelError, match="a deadlock: this waits for a change that never comes") as caught:
        fly.kernel(function)[3](zeros(200))
    assert linecache.getline(*caught.value.location[:2]).endswith("# waits\n")


def test_a_deadlock_names_every_line_that_waits():
    @fly.kernel
    def after_you(flags):
        if fly.block_id(0) == 0:
            while peek(flags, 1) == 0:
                pass
        else:
            while peek(flags, 0) == 0:
                pass
        fly.atomic_exchange(flags, fly.block_id(0), 1)

    both = r"\(block \(0, 0, 0\)\)\s+while peek\(flags, 1\).*\(block \(1, 0, 0\) and 98 more\)\s+while peek\(flags, 0\)"
    with pytest.raises(fly.KernelError, match=re.compile(both, re.S)):
        after_you[100](zeros(100))


# Threads from 64 up send the numbers below `count`, one at a time, and the others add up the six that they receive.
ROLES = """
module { gpu.module @m { gpu.func @roles(%out: !llvm.ptr<1>, %count: i32) kernel {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c4 = arith.constant 4 : i32
  %c6 = arith.constant 6 : i32
  %c64 = arith.constant 64 : i32
  %true = arith.constant true
  %thread = "fly.thread_id"() : () -> i32
  %sends = arith.cmpi uge, %thread, %c64 : i32
  %result = scf.if %sends -> i32 {
    %sent = scf.while (%i = %c0) : (i32) -> i32 {
      %go = arith.cmpi ult, %i, %count : i32
      scf.condition(%go) %i : i32
    } do { ^bb0(%i: i32):
      "test.send"(%i) : (i32) -> ()
      %next = arith.addi %i, %c1 : i32
      scf.yield %next : i32
    }
    scf.yield %sent : i32
  } else {
    %received:2 = scf.while (%i = %c0, %sum = %thread) : (i32, i32) -> (i32, i32) {
      %go = arith.cmpi ult, %i, %c6 : i32
      scf.condition(%go) %i, %sum : i32, i32
    } do { ^bb0(%i: i32, %sum: i32):
      %number = "test.receive"() : () -> i32
      %next = arith.addi %i, %c1 : i32
      %more = arith.addi %sum, %number : i32
      scf.yield %next, %more : i32, i32
    }
    scf.yield %received#1 : i32
  }
  gpu.barrier
  %offset = arith.muli %thread, %c4 : i32
  "fly.store"(%out, %offset, %true, %result) {bytes = 4, constant = 0, signed = 0, site = 1}
      : (!llvm.ptr<1>, i32, i1, i32) -> ()
  gpu.return
}}}
"""


def run_roles(count, monkeypatch):
    mailbox = []

    def send(op, number):
        return Wait("the mailbox stays full", lambda: np.array([[not mailbox]]), lambda: mailbox.append(number))

    def receive(op):
        return Wait("the mailbox stays empty", lambda: np.array([[bool(mailbox)]]), mailbox.pop)

    monkeypatch.setitem(machine.MODELS, "test.send", send)
    monkeypatch.setitem(machine.MODELS, "test.receive", receive)
    out = zeros(128)
    program = fly.compile(fly.kernel(never_gives), out, target="sm_80")._thread_program
    emulator = machine.Emulator(dataclasses.replace(program, mlir=ROLES), target_named("sm_80"))
    emulator.launch((1, 1, 1), [machine.HostTensor("out", out.data_ptr(), 512), np.full((1, 1), count, np.uint32)])
    return out


def test_the_arms_of_a_branch_wait_for_each_other(monkeypatch):
    assert run_roles(6, monkeypatch).tolist() == [thread + 15 for thread in range(64)] + [6] * 64


def test_waves_that_wait_in_vain_are_a_deadlock(monkeypatch):
    with pytest.raises(fly.KernelError, match="a deadlock") as caught:
        run_roles(5, monkeypatch)
    assert "the mailbox stays empty" in str(caught.value)
    assert "only some threads of a block reach this barrier" in str(caught.value)
