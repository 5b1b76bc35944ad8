"""The disk cache.

An entry is one file, renamed into place: a line with the format's version and a checksum of the rest, a line of JSON
with the lengths of its named parts, and the parts. Nothing in it is executed on the host, and an entry that does not
check out is simply rebuilt. `keys` says what tells one entry from another.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import re
import stat
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flydsl.errors import ToolchainError
from flydsl.lowering.binary import tools
from flydsl.runtime import settings
from flydsl.runtime.compiling import keys

Parts = dict[str, bytes]

MAX_NAME_LENGTH = 100  # of a kernel's name within a file's
_SIGNATURE = b"flydsl-cache"
_VERSION = b"1"
_LOCKS = ".locks"  # the folder that has an empty file for each entry
_LOCK_SECONDS = 60  # after this, a stalled process is no longer waited for
_POLL_SECONDS = 0.02
_ABANDONED_SECONDS = 3600  # after this, nobody is still writing a partial file
_KEY_DIGITS = 22
_TOOL_DIGITS = 10
_ENTRY = re.compile(r"\w+-\w+-[0-9a-f]{32}\.\w+")  # the kernel, the target, both hashes, and the stage
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


class Stored(NamedTuple):
    used: float
    size: int
    path: Path
    kernel: str
    target: str


class Name(NamedTuple):
    """What an entry is made from, and by what."""

    kernel: str
    target: str
    stage: str
    key: str  # from `keys`
    tools: Sequence[str | None]  # the identity of each, or None for one that this host lacks

    def path(self) -> Path:
        """A host that lacks a tool can make nothing newer, so there the work of any version of the tool serves."""
        folder = settings.cache_folder()
        start = f"{self.kernel[:MAX_NAME_LENGTH]}-{self.target}-{self.key[:_KEY_DIGITS]}"
        versions = keys.digest(map(str, self.tools))
        own = folder / f"{start}{versions[:_TOOL_DIGITS]}.{self.stage}"
        if None in self.tools:
            return min(folder.glob(f"{glob.escape(start)}*.{self.stage}"), default=own)
        return own

    def __str__(self) -> str:
        return f"{self.kernel} for {self.target} ({self.stage})"


def fetch(name: Name, build: Callable[[], Parts], reason: str) -> Parts:
    """The entry of this name, which is built and stored if need be. `reason` is for the log."""
    path = name.path()
    parts = read(path)
    if parts is not None:
        settings.log_detail(f"found {name} in {path}")
        with contextlib.suppress(OSError):
            os.utime(path)  # for `prune`: most file systems do not note a read
        return parts
    if settings.run_only():
        raise ToolchainError(f"FLYDSL_RUN_ONLY is set, and {name} is not in the cache at {path.parent}")
    with _lock(path):
        parts = read(path)  # which whoever had the lock may have written
        if parts is None:
            if os.path.exists(path):
                reason = "its cache entry was damaged"
            parts = _build(name, build, reason)
            _write(path, parts)
    return parts


def _build(name: Name, build: Callable[[], Parts], reason: str) -> Parts:
    start = time.perf_counter()
    try:
        parts = build()
    except ImportError as error:
        remedy = tools.pip_install(*tools.MLIR_DISTRIBUTIONS)
        raise ToolchainError(f"compiling {name} needs MLIR ({error}): {remedy}") from None
    settings.log(f"compiled {name} in {time.perf_counter() - start:.2f} s: {reason}")
    return parts


def _heading(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest().encode()
    return b" ".join([_SIGNATURE, _VERSION, checksum])


def read(path: Path) -> Parts | None:
    """None for an entry that is absent or damaged."""
    try:
        heading, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if heading != _heading(body):
        return None
    lengths, _, data = body.partition(b"\n")
    parts = {}
    for name, length in json.loads(lengths).items():
        parts[name] = data[:length]
        data = data[length:]
    return parts


def _write(path: Path, parts: Parts) -> None:
    lengths = {name: len(part) for name, part in parts.items()}
    body = json.dumps(lengths).encode() + b"\n" + b"".join(parts.values())
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.write_bytes(_heading(body) + b"\n" + body)
        temporary.replace(path)
        settings.log_detail(f"cached it in {path}")
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        warnings.warn(
            f"cannot write to the cache at {path.parent} ({error.strerror}), so every process will compile afresh: "
            "set FLYDSL_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Spares other processes the same work. Nothing depends on getting it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            locks = path.parent / _LOCKS
            locks.mkdir(parents=True, exist_ok=True)
            # Not filelock's: it stalls a thread that has one while another forks, and a fork waits for this thread.
            file = stack.enter_context(open(locks / path.name, "ab"))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(_POLL_SECONDS)
        yield


def _own_files(folder: Path, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
    """Plain files that are named as the cache names them, and start as an entry does, however little is left."""
    if not folder.is_dir():
        return {}
    found = {}
    for path in folder.iterdir():
        if not pattern.fullmatch(path.name):
            continue
        with contextlib.suppress(FileNotFoundError, PermissionError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and _starts_as_an_entry(path):
                found[path] = status
    return found


def _starts_as_an_entry(path: Path) -> bool:
    expected = _SIGNATURE + b" "
    with open(path, "rb") as file:
        return expected.startswith(file.read(len(expected)))


def stored() -> list[Stored]:
    """Every entry, the one that was used longest ago first."""
    entries = []
    for path, status in _own_files(settings.cache_folder(), _ENTRY).items():
        kernel, target, _ = path.name.split("-")
        entries.append(Stored(status.st_mtime, status.st_size, path, kernel, target))
    return sorted(entries)


def prune(limit: int) -> list[Stored]:
    """Removes entries until they fit in `limit` bytes, and returns those. Running processes lose only time."""
    entries = stored()
    total = sum(entry.size for entry in entries)
    removed = []
    kept = set()
    for entry in entries:
        if total > limit or not entry.size:
            entry.path.unlink(missing_ok=True)
            total -= entry.size
            removed.append(entry)
        else:
            kept.add(entry.path.name)
    _remove_litter(kept)
    return removed


def _remove_litter(kept: Collection[str]) -> None:
    """The partial files of killed processes, and the locks of entries other than these."""
    folder = settings.cache_folder()
    for path, status in _own_files(folder, _PARTIAL).items():
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, status in _own_files(folder / _LOCKS, _ENTRY).items():
        if path.name not in kept and not status.st_size:
            path.unlink(missing_ok=True)
