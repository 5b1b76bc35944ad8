"""What is too large is refused, and what is merely long or deep compiles. benchmarks/compile_time.py has the times."""

import pytest
import torch

import flydsl as fly

X = torch.empty(4096, 4096, device="meta")


def compiled(body, **options):
    return fly.compile(fly.kernel(**options)(body), X, target="sm_80")


def test_a_long_static_range_is_refused_before_it_runs():
    def body(x):
        x[0, 0] = sum(fly.static_range(10**20))

    with pytest.raises(fly.CompileError, match="unrolls to more than 20,000 steps"):
        compiled(body)


@pytest.mark.parametrize("layout", ["r1024 t32", "r1024"])
def test_large_tiles_times_long_unrolls_are_refused(layout):
    def body(x):
        columns = fly.arange(1024 * (32 if "t" in layout else 1))
        v = fly.with_layout(x[0, columns], layout)
        for _ in fly.static_range(100):
            v = v * v
        x[0, columns] = v

    with pytest.raises(fly.CompileError, match=r"more than 100,000 operations on elements(.|\n)*v \* v"):
        compiled(body, threads=32)


def test_a_huge_dot_is_refused():
    def body(x):
        side = fly.arange(256)
        x[side[:, None], side] = fly.dot(x[side[:, None], side], x[side[:, None], side])

    with pytest.raises(fly.CompileError, match="more than 100,000 operations on elements"):
        compiled(body)


@fly.func
def nest(x, depth):
    for row in fly.range(x.shape[0], stages=1 + (depth == 1)):
        x[row, fly.arange(256)] = x[depth, 255 - fly.arange(256)]
        if depth > 1:
            nest(x, depth - 1)


def test_loops_nest_up_to_the_limit():
    assert compiled(lambda x: nest(x, 48)).mlir.count("scf.while") == 48
    with pytest.raises(fly.CompileError, match="nested more than 48 deep"):
        compiled(lambda x: nest(x, 49))


def test_an_index_that_reuses_its_parts_does_not_take_exponential_time():
    def body(x):
        start = fly.block_id(0).to(fly.i32)
        for _ in fly.static_range(300):
            start = start * start + start // 3
            x[0, start + fly.arange(256)] = 1.0

    assert compiled(body).mlir.count("fly.store") >= 300


def test_a_long_chain_survives_the_retries_of_a_pipelined_loop():
    def body(x):
        total = fly.zeros(128)
        for row in fly.range(x.shape[0], stages=2):
            total += x[row, fly.arange(128)]
        for _ in fly.static_range(1500):
            total = total * total
        x[0, fly.arange(128)] = total

    assert compiled(body).mlir.count("arith.mulf") == 1500


def test_a_loop_may_carry_many_small_tiles():
    def body(x):
        totals = [fly.zeros(256) for _ in fly.static_range(400)]
        for row in range(x.shape[0]):
            v = x[row, fly.arange(256)]
            totals = [total + v for total in totals]
        x[0, fly.arange(256)] = sum(totals[1:], totals[0])

    assert compiled(body).mlir.count("arith.addf") == 2 * (400 + 399)
