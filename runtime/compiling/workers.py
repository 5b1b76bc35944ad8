"""Compiles side by side, in forked processes: the compiler is Python, so threads would take turns."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_inherited: list[Any] = []  # by a worker: the work and the items, which need not be picklable


def _attempt(index: int) -> bool:
    work, items = _inherited
    try:
        work(items[index])
    except Exception:
        return False
    return True


def side_by_side(work: Callable[[T], object], items: Sequence[T]) -> Generator[bool, None, None]:
    """For each item in turn, whether a worker did its work. Only what that leaves in the cache comes back."""
    workers = min(len(items), len(os.sched_getaffinity(0)))
    may_have_children = not multiprocessing.current_process().daemon
    done = 0
    if workers > 1 and may_have_children:
        forking = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, forking, initializer=_inherited.extend, initargs=([work, items],))
        try:
            # Python warns of a fork in a process with threads, but the workers use no thread or GPU.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                results = pool.map(_attempt, range(len(items)))
            for result in results:
                done += 1
                yield result
        except (BrokenExecutor, OSError):
            pass
        finally:
            pool.shutdown(cancel_futures=True)
    yield from itertools.repeat(False, len(items) - done)
