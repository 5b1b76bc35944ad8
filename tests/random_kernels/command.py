"""Checks random kernels against NumPy: python -m tests.random_kernels --seeds 0:1000 --jobs 8"""

import argparse
import faulthandler
import gc
import multiprocessing
import re
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

TARGETS = ("sm_70", "sm_80", "sm_90", "gfx942", "gfx950", "sm_89", "sm_120", "sm_86", "sm_100")
_PATIENCE = 300  # seconds for one program


def _start():
    from . import check, statements  # noqa: F401  (before the collector is told to leave them alone)

    gc.freeze()
    gc.set_threshold(50_000)


def _generate(seed):
    from .statements import generate

    return generate(seed)


def _attempt(text, target, devices):
    from .check import check

    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    try:
        check(text, target, devices)
    except Exception as error:
        return "".join(traceback.format_exception_only(error) + traceback.format_tb(error.__traceback__)[-3:])
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker(threading.local):
    """A process for each thread. It is replaced when LLVM aborts it, or a fault spoils its CUDA context."""

    pool = None

    def call(self, function, *arguments):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
        return self.pool.submit(function, *arguments).result()

    def attempt(self, text, target, devices):
        """What went wrong, if anything did."""
        try:
            fault = self.call(_attempt, text, target, devices)
        except BrokenProcessPool:
            fault = "Abort: the process died, or ran out of time"
        if fault and (fault.startswith("Abort") or ("cuda" in devices and "Mismatch" not in fault)):
            self.pool = self.pool.shutdown()
        return fault


def _kind(fault):
    """The first words of an error, without the line numbers and sizes that shrinking changes."""
    return fault and ("Mismatch" if "Mismatch" in fault else re.sub(r"\S*/\S*|\d+", "", fault.partition("\n")[0])[:70])


def _seeds(text):
    parts = [[int(number) for number in part.split(":")] for part in text.split(",")]
    return [seed for part in parts for seed in (range(*part) if len(part) > 1 else part)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_kernels", description=__doc__.partition(":")[0])
    parser.add_argument("--seeds", type=_seeds, default="0:100", help="as in 0:100, or 7,19")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, help="a seed takes the one at seed %% their number")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="also run each program on the GPU; by default as sm_90")
    parser.add_argument("--shrink", action="store_true", help="cut each failing program down")
    parser.add_argument("--save", type=Path, help="a folder for the failing programs, which are otherwise printed")
    options = parser.parse_args()
    targets = options.targets or (("sm_90",) if options.gpu else TARGETS)
    devices = ("cpu", "cuda") if options.gpu else ("cpu",)
    worker = Worker()
    began = time.monotonic()

    def fails(seed):
        text = worker.call(_generate, seed)
        target = targets[seed % len(targets)]
        if not (fault := worker.attempt(text, target, devices)):
            return False
        if options.shrink:
            from .shrink import shrink

            text = shrink(text, lambda smaller: _kind(worker.attempt(smaller, target, devices)) == _kind(fault))
            fault = worker.attempt(text, target, devices) or fault
        report = "".join(f"# {line}\n" for line in [f"seed {seed}, FLYDSL_TARGET={target}", *fault.splitlines()])
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"seed_{seed}.py").write_text(report + text)
        print(f"seed {seed} on {target}: {fault.splitlines()[0]}" if options.save else report + text, flush=True)
        return True

    with ThreadPoolExecutor(options.jobs) as threads:
        failed = [seed for seed, bad in zip(options.seeds, threads.map(fails, options.seeds)) if bad]
    print(f"{len(options.seeds)} programs in {time.monotonic() - began:.0f} s, {len(failed)} failed: {failed}")
    return bool(failed)
