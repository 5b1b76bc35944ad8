"""CPU time to build kernels of growing length, to warn of a long build, and to refuse those past the limits.

It needs no GPU. Each measurement has a process of its own, with an empty cache, that has already
compiled one small kernel.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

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


def broadcast_sum(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    """A product of `n` × 32 × 32, written without `dot`."""
    rows, side = fly.arange(n)[:, None], fly.arange(32)
    out[rows, side] = fly.sum(x[rows, side][:, :, None] * x[side[:, None] + n, side][None], axis=1)


def scalar_dots(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    """Of f32, which NVIDIA's matrix units do not take."""
    side = fly.arange(64)
    tile = x[side[:, None], side]
    for _ in range(n):
        tile = fly.dot(tile, tile)
    out[side[:, None], side] = tile


def wide_tanh(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    out[0, fly.arange(128 * n)] = fly.tanh(x[0, fly.arange(128 * n)])


@fly.func
def wide_carry(x: fly.Tensor, out: fly.Tensor, n: int) -> None:
    total = fly.zeros(128 * n)
    for row in range(x.shape[0]):
        total = total * 0.5 + x[row, fly.arange(128 * n)]
    out[0, fly.arange(128 * n)] = total


GROWING: dict[Body, tuple[int, int]] = {
    arithmetic: (500, 5000),
    integers: (100, 1000),
    copies: (100, 1000),
    updates: (100, 1000),
    branches: (100, 1000),
    exits: (50, 500),
    loops: (50, 500),
    nesting: (4, 40),
    squares: (20, 200),
    reductions: (100, 1000),
    dots: (20, 200),
    shared_tiles: (100, 1000),
    pipelines: (10, 100),
    wide_tile: (200, 2000),
    broadcast_sum: (32, 128),
    scalar_dots: (1, 10),
    wide_tanh: (128, 1024),
    wide_carry: (128, 768),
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
    *(long_unroll, nested_unrolls, huge_tile, crowded_thread, wide_and_long, huge_dot),
    *(recursion, deep_branches, deep_loops, endless_while, long_python_loop),
]


@fly.kernel
def _kernel(x: fly.Tensor, out: fly.Tensor, body: fly.Constexpr[Body], n: fly.Constexpr[int]) -> None:
    body(x, out, n)


class Measured(NamedTuple):
    to_mlir: float
    to_binary: float  # from the start
    to_warning: float | None
    megabytes: int  # by which the process grew
    refusal: str

    def __str__(self) -> str:
        warned = "" if self.to_warning is None else f", warns at {self.to_warning:.1f}"
        return self.refusal or f"{self.to_binary:.1f}{warned}"


def _cpu_seconds() -> float:
    """Of this process, and of the tools that it has run."""
    tools = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + tools.ru_utime + tools.ru_stime


def _measure(body: Body, n: int, target: str) -> Measured:
    x, out = torch.empty(2, 4096, 4096, device="meta")
    warned: list[float] = []
    warnings.showwarning = lambda *_: warned.append(_cpu_seconds() - start)
    with tempfile.TemporaryDirectory() as os.environ["FLYDSL_CACHE_DIR"]:
        assert fly.compile(_kernel, x, out, arithmetic, 1, target=target).binary
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start = _cpu_seconds()
        refusal = ""
        try:
            compiled = fly.compile(_kernel, x, out, body, n, target=target)
        except fly.CompileError as error:
            refusal = error.message
        to_mlir = _cpu_seconds() - start
        assert refusal or compiled.binary
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory >> 10
    return Measured(to_mlir, _cpu_seconds() - start, min(warned, default=None), grown, refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, every kernel")
    parser.add_argument("--target", default="sm_90,gfx950", help="one, or several with commas between them")
    options = parser.parse_args()
    targets = options.target.split(",")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(f"| Kernel | Steps | {' | '.join(f'{target}, s' for target in targets)} |")
        print("|---" * (2 + len(targets)) + "|")
        for body, lengths in GROWING.items():
            if body.__name__ in options.names or not options.names:
                columns = [lengths]
                columns += [[pool.apply(_measure, (body, n, target)) for n in lengths] for target in targets]
                cells = (" → ".join(map(str, column)) for column in columns)
                print(f"| `{body.__name__}` | {' | '.join(cells)} |", flush=True)
        print("\n| Kernel | s | MB | Refusal |\n|---|---|---|---|")
        for body in REFUSED:
            if body.__name__ in options.names or not options.names:
                found = pool.apply(_measure, (body, 0, targets[0]))
                print(f"| `{body.__name__}` | {found.to_mlir:.2f} | {found.megabytes} | {found.refusal} |", flush=True)


if __name__ == "__main__":
    main()
