"""One thread compiles at a time, and a fork waits for it.

A child has only the thread that forked. Had another been compiling, the child would inherit locks that nobody will
release, LLVM's among them, and a program that is half lowered. Launches of what is already loaded take no lock.
"""

from __future__ import annotations

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

__all__ = ["compiled_once", "compiling", "tuning"]

compiling = threading.RLock()
tuning = threading.RLock()  # two searches at once would spoil each other's times, and each other's graph captures


def _after_fork_in_child() -> None:
    global tuning
    tuning = threading.RLock()
    compiling.release()


os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=_after_fork_in_child)


if TYPE_CHECKING:
    from functools import cached_property as compiled_once
else:

    class compiled_once(functools.cached_property):
        """A cached property that is computed under `compiling`."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            with compiling:
                return super().__get__(instance, owner)
