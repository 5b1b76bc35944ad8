"""What is too large is refused, and what is merely long or deep compiles. benchmarks/compile_time.py has the times."""

import linecache
import subprocess
import warnings

import pytest
import torch

import flydsl as fly
from flydsl import cli
from flydsl.lowering import pipeline
from flydsl.lowering.amd import toolchain
from flydsl.lowering.vendors import targets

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
            v = fly.with_layout(v * v, layout)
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


def long_divisions(x):
    columns = fly.arange(128 * 400)
    numbers = x[0, columns].to(fly.i64)
    quotients = numbers // x[1, columns].to(fly.i64)
    x[0, columns] = quotients.to(fly.f32)


@pytest.mark.parametrize("target", targets())
def test_a_long_build_warns_first_with_the_line_and_the_cause(target, cache, monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    with pytest.warns(RuntimeWarning, match=f"long_divisions for {target} may take more.*smaller tiles") as caught:
        fly.compile(fly.kernel(long_divisions), X, target=target)
    (warning,) = caught
    assert "numbers // x" in linecache.getline(warning.filename, warning.lineno)


def test_a_long_unroll_is_told_from_a_wide_tile(cache):
    def unrolled(x):
        v = x[0, fly.arange(128)].to(fly.i64)
        for _ in fly.static_range(500):
            v = 10**12 // v
        x[0, fly.arange(128)] = v.to(fly.f32)

    def wide(x):
        x[0, fly.arange(128 * 1024)] = fly.tanh(x[0, fly.arange(128 * 1024)])

    for body, cause in ((unrolled, "run-time `range` loop"), (wide, r"holds about [\d,]+ values at once")):
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match=cause):
            compiled(body)


def test_a_long_build_warns_when_only_its_lowering_is_in_the_cache(cache):
    with pytest.warns(RuntimeWarning):
        compiled(long_divisions)
    with warnings.catch_warnings(action="error"):
        again = compiled(long_divisions)
        with pytest.raises(RuntimeWarning, match="may take more"):
            _ = again.asm


def test_the_largest_shipped_kernels_do_not_warn(cache, capsys):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert (
            cli.main(
                ["inspect", "kimi_k3_handoff", "--kernel", "route_gate_up", "--target", "sm_70", "--stage", "mlir"]
            )
            == 0
        )
    assert capsys.readouterr().out.count("arith.") > 10_000  # as that target converts FP8 in software


@pytest.mark.parametrize(("rows", "steps", "is_basic"), [(64, 0, True), (4, 600, False)])
def test_only_a_kernel_that_is_short_of_registers_gets_amds_basic_allocator(rows, steps, is_basic, cache, monkeypatch):
    @fly.kernel
    def product(x):
        row, side = fly.arange(rows)[:, None], fly.arange(32)
        total = fly.sum(x[row, side][:, :, None] * x[side[:, None], side][None], axis=1)
        for _ in fly.static_range(steps):
            total = total * total + 1
        x[row, side] = total

    def noting(options, *rest, usual=toolchain.clang):
        runs.append("-vgpr-regalloc=basic" in options)
        return usual(options, *rest)

    runs = []
    monkeypatch.setattr(toolchain, "clang", noting)
    assert fly.compile(product, X, target="gfx950").asm
    assert any(runs) and runs[-1] == is_basic


def test_stages_that_could_never_fit_are_not_tried_one_by_one(cache, monkeypatch):
    def body(x):
        total = fly.zeros(8192)
        for row in fly.range(x.shape[0], stages=16):
            total += fly.with_layout(x[row, fly.arange(8192)], "t128 r64") * fly.cumsum(total)
            total = fly.with_layout(total, "r64 t128")
        x[0, fly.arange(8192)] = total

    def noting(*arguments, usual=pipeline.plan_rings):
        attempts.append(arguments[-1])
        return usual(*arguments)

    attempts = []
    monkeypatch.setattr(pipeline, "plan_rings", noting)
    assert "nv.copy" in compiled(body).mlir
    assert 1 < len(attempts) < 5
