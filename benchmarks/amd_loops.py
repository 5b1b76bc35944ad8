"""Counts what the main loops do on AMD's targets, beside Triton's. It needs no GPU, and measures no time."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import amd_subjects
from hot_loops import Loop, main_loop

_COUNTS = [name.replace("_", " ").capitalize() for name in Loop._fields]


def beside_triton() -> Iterator[list[object]]:
    from baselines import amd_loops as baseline

    yield ["Example", "Tile", "Target", *(f"{name}: ours, Triton's" for name in _COUNTS)]
    for example, tile in amd_subjects.TILES:
        for target in amd_subjects.TARGETS:
            ours = main_loop(amd_subjects.with_tile(example, tile, target).asm)
            theirs = main_loop(getattr(baseline, example)(target, **tile))
            sizes = " ".join(f"{name}={size}" for name, size in tile.items())
            yield [example, sizes, target, *(f"{a}, {b}" for a, b in zip(ours, theirs, strict=True))]


def by_themselves(subjects: list[str]) -> Iterator[list[object]]:
    yield ["Subject", "Kernel", "Target", *_COUNTS, "Bank cycles over the fewest"]
    for subject in subjects:
        for target in amd_subjects.TARGETS:
            for kernel in amd_subjects.with_looped_products(subject, target):
                loop = main_loop(kernel.asm)
                if loop and loop.products:
                    yield [subject, kernel.name, target, *loop, f"{amd_subjects.conflicts(kernel):g}"]


def show(rows: Iterator[list[object]]) -> None:
    for number, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if number == 0:
            print(f"{'|---' * len(row)}|")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="WHAT", help="an example's file name, or what `inspect` takes")
    parser.add_argument("--no-triton", action="store_true", help="leave out the table that needs it")
    options = parser.parse_args()
    if not options.no_triton:
        show(beside_triton())
    show(by_themselves(options.subjects or list(amd_subjects.SUBJECTS)))


if __name__ == "__main__":
    main()
