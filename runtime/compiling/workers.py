"""Compiles side by side, in forked processes: the compiler is Python, so threads would take turns."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_inherited: list[Any] = []  # by a worker: the work and the items, which need not be picklable


def _start(work: Callable[[Any], object], items: Sequence[Any]) -> None:
    _inherited.extend([work, items])
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would wait for work for ever, and keep the parent's GPU memory from being freed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextlib.contextmanager
def _allowing_children() -> Iterator[None]:
    """A server's ranks are often daemons, which Python denies children for fear of orphans."""
    process = multiprocessing.current_process()
    was_daemon = process.daemon
    process.daemon = False
    try:
        yield
    finally:
        process.daemon = was_daemon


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
    done = 0
    if workers > 1:
        forking = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(workers, forking, initializer=_start, initargs=(work, items))
        try:
            # Python warns of a fork in a process with threads, but the workers use no thread or GPU.
            with _allowing_children(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                results = pool.map(_attempt, range(len(items)))
            for result in results:
                done += 1
                yield result
        except (BrokenExecutor, OSError):
            pass
        finally:
            pool.shutdown(cancel_futures=True)
    yield from itertools.repeat(False, len(items) - done)
