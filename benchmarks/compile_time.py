"""CPU time to compile kernels of growing length, and to refuse those past the limits. Needs no GPU.

Each measurement has a process of its own, with an empty cache, that has already compiled one small kernel.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import flydsl as fly

Body = Callable[[fly.Tensor, fly.Tensor, int], None]


def arithmetic(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = x[0, fly.arange(256)]
    for step in range(n):
        v = v * v + step
    out[0, fly.arange(256)] = v


def integers(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = fly.arange(256) + fly.block_id(0).to(fly.i32)
    for step in range(n):
        v = (v * 5 + step) % 1021
    out[0, fly.arange(256)] = x[0, v]


def copies(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in range(n):
        out[row, fly.arange(256)] = x[row, fly.arange(256)]


def updates(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in range(n):
        out[row + 1, fly.arange(256)] = out[row, 255 - fly.arange(256)] * 2


@fly.func
def branches(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = x[0, fly.arange(256)]
    for row in fly.static_range(n):
        if x[row, 0] > 0:
            v = v * x[row, fly.arange(256)]
    out[0, fly.arange(256)] = v


@fly.func
def exits(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in fly.static_range(n):
        if x[row, 0] > 0:
            return
        out[row, fly.arange(256)] = 1.0


@fly.func
def loops(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = fly.zeros(256)
    for step in fly.static_range(n):
        for row in range(step, x.shape[0]):
            v = v * x[row, fly.arange(256)]
    out[0, fly.arange(256)] = v


def reductions(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = x[0, fly.arange(256)]
    for _ in range(n):
        v = v - fly.sum(v)
    out[0, fly.arange(256)] = v


def dots(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    side = fly.arange(32)
    total = fly.zeros((32, 32))
    for step in range(n):
        tile = x[side[:, None], side + 32 * step].to(fly.f16)
        total = fly.dot(tile, tile.T, total)
    out[side[:, None], side] = total


def shared_tiles(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = x[0, fly.arange(256)]
    for _ in range(n):
        tile = fly.shared(256)
        tile[fly.arange(256)] = v
        v = tile[255 - fly.arange(256)] + 1
    out[0, fly.arange(256)] = v


@fly.func
def pipelines(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = fly.zeros(512)
    for step in fly.static_range(n):
        for row in fly.range(step, x.shape[0], stages=2):
            v = v * x[row, fly.arange(512)]
    out[0, fly.arange(512)] = v


def wide_tile(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    """`n` elements in each thread."""
    v = x[0, fly.arange(128 * n)]
    out[0, fly.arange(128 * n)] = v * v + 1


@fly.func
def nesting(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in range(x.shape[0]):
        out[row, fly.arange(256)] = out[n, fly.arange(256)] + 1
        if n > 1:
            nesting(x, out, n - 1)


def squares(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    """An index whose expression, written out in full, doubles with each step."""
    start = fly.block_id(0)
    for _ in range(n):
        start = start * start + start // 3
    out[0, start + fly.arange(256)] = 1.0


GROWING: dict[Body, int] = {
    arithmetic: 500,
    integers: 200,
    copies: 100,
    updates: 100,
    branches: 100,
    exits: 50,
    loops: 50,
    nesting: 4,
    squares: 20,
    reductions: 100,
    dots: 20,
    shared_tiles: 100,
    pipelines: 10,
    wide_tile: 400,
}


@fly.func
def long_unroll(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in fly.static_range(10**9):
        out[row, 0] = x[row, 0] + 1


def long_python_loop(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    copies(x, out, 10**9)


@fly.func
def nested_unrolls(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    for row in fly.static_range(1000):
        for column in fly.static_range(1000):
            for _ in fly.static_range(1000):
                if x[row, column] > 0:
                    out[row, column] = 1.0


def huge_tile(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    out[fly.arange(1 << 16)[:, None], fly.arange(1 << 16)] = 0.0


def crowded_thread(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    wide_tile(x, out, 8192)


def wide_and_long(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = x[0, fly.arange(1 << 18)]
    for _ in range(19_000):
        v = v * v
    out[0, fly.arange(1 << 18)] = v


def replicated_and_long(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    v = fly.with_layout(x[0, fly.arange(1024)], "r1024")
    for _ in range(10_000):
        v = v * v
    out[0, fly.arange(1024)] = v


def huge_dot(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    side = fly.arange(512)
    out[side[:, None], side] = fly.dot(x[side[:, None], side], x[side[:, None], side])


@fly.func
def recursion(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    recursion(x, out, n + 1)


@fly.func
def deep_branches(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    if x[n, 0] > 0:
        deep_branches(x, out, n + 1)


@fly.func
def _nest(total: Any, x: fly.Tensor, depth: int) -> Any:
    inner = 0
    for row in range(x.shape[0]):
        inner += _nest(total, x, depth - 1) if depth else x[row, 0]
    return total + inner


def deep_loops(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    """Each loop is traced twice, to learn its variable's type."""
    out[0, 0] = _nest(0.0, x, 40)


@fly.func
def endless_while(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    while True:
        n += 1


REFUSED: list[Body] = [
    *(long_unroll, nested_unrolls, huge_tile, crowded_thread, wide_and_long, replicated_and_long, huge_dot),
    *(recursion, deep_branches, deep_loops, endless_while, long_python_loop),
]


@fly.kernel
def _kernel(x: fly.Tensor, out: fly.Tensor, body: fly.Constexpr[Body], n: fly.Constexpr[int]) -> None:
    body(x, out, n)


def _measure(body: Body, n: int, target: str) -> tuple[float, float, int, str]:
    """Seconds to MLIR and from there to assembly, the megabytes by which the process grew, and any refusal."""
    x, out = torch.empty(2, 4096, 4096, device="meta")
    with tempfile.TemporaryDirectory() as os.environ["FLYDSL_CACHE_DIR"]:
        assert fly.compile(_kernel, x, out, arithmetic, 1, target=target).asm
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start = time.process_time()
        refusal = ""
        try:
            compiled = fly.compile(_kernel, x, out, body, n, target=target)
        except fly.CompileError as error:
            refusal = error.message
        lowered = time.process_time()
        assert refusal or compiled.asm
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory >> 10
    return lowered - start, time.process_time() - lowered, grown, refusal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, every kernel")
    parser.add_argument("--target", default="sm_90")
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print("| Kernel | Steps | To MLIR, s | Ratio | LLVM, s | Ratio |\n|---|---|---|---|---|---|")
        for body, n in GROWING.items():
            if body.__name__ in options.names or not options.names:
                short, long = (pool.apply(_measure, (body, steps, options.target)) for steps in (n, 10 * n))
                cells = [f"{a:.2f} → {b:.2f} | {b / a:.0f}" for a, b in zip(short[:2], long[:2])]
                print(f"| `{body.__name__}` | {n} → {10 * n} | {long[3] or ' | '.join(cells)} |", flush=True)
        print("\n| Kernel | s | MB | Refusal |\n|---|---|---|---|")
        for body in REFUSED:
            if body.__name__ in options.names or not options.names:
                seconds, _, grown, refusal = pool.apply(_measure, (body, 0, options.target))
                print(f"| `{body.__name__}` | {seconds:.2f} | {grown} | {refusal or 'None'} |", flush=True)


if __name__ == "__main__":
    main()
