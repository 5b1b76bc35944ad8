"""The disk cache.

An entry is one file, renamed into place: a line with the format's version and a checksum of the rest, a line of JSON
with the lengths of its named parts, and the parts. Nothing in it is executed on the host, and an entry that does not
check out is simply rebuilt.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import glob
import hashlib
import inspect
import json
import os
import re
import stat
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from flydsl.errors import ToolchainError
from flydsl.lowering.binary import tools
from flydsl.runtime import settings

Parts = dict[str, bytes]

_FORMAT = b"flydsl-cache 1"
_LOCK_SECONDS = 60  # after this, a stalled process is no longer waited for
_ABANDONED_SECONDS = 3600  # after this, nobody is still writing a partial file
_KEY_DIGITS = 22
_TOOL_DIGITS = 10
_ENTRY = re.compile(r"(\w+)-(\w+)-[0-9a-f]{32}\.\w+")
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
    key: str
    tools: Sequence[str | None]  # the identity of each, or None for one that this host lacks

    def path(self) -> Path:
        """A host that lacks a tool can make nothing newer, so there the work of any version of the tool serves."""
        folder = settings.cache_folder()
        start = f"{self.kernel[:100]}-{self.target}-{self.key}"
        own = folder / f"{start}{_digest(self.tools)[:_TOOL_DIGITS]}.{self.stage}"
        if None in self.tools:
            return min(folder.glob(f"{glob.escape(start)}*.{self.stage}"), default=own)
        return own


def _digest(parts: Sequence[str | None]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@functools.cache
def _compiler_source() -> str:
    """The hash of whatever decides what a traced program becomes."""
    digest = hashlib.sha256()
    language = Path(inspect.getfile(ToolchainError)).parent
    lowering = Path(tools.__file__).parents[1]
    for path in [*sorted(language.glob("*.py")), *sorted(lowering.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def key(*parts: str) -> str:
    return _digest([_compiler_source(), *parts])[:_KEY_DIGITS]


def fetch(name: Name, build: Callable[[], Parts], reason: str) -> Parts:
    """The entry of this name, which is built and stored if need be. `reason` is for the log."""
    path = name.path()
    what = f"{name.kernel} for {name.target} ({name.stage})"
    if (parts := _read(path)) is not None:
        settings.log_detail(f"found {what} in {path}")
        with contextlib.suppress(OSError):
            os.utime(path)  # for `prune`: most file systems do not note a read
        return parts
    if settings.run_only():
        raise ToolchainError(f"FLYDSL_RUN_ONLY is set, and {what} is not in the cache at {path.parent}")
    with _lock(path):
        if (parts := _read(path)) is None:
            damaged = os.path.exists(path)
            start = time.perf_counter()
            try:
                parts = build()
            except ImportError as error:
                remedy = tools.pip_install(*tools.MLIR_DISTRIBUTIONS)
                raise ToolchainError(f"compiling {what} needs MLIR ({error}): {remedy}") from None
            reason = "its cache entry was damaged" if damaged else reason
            settings.log(f"compiled {what} in {time.perf_counter() - start:.2f} s: {reason}")
            _write(path, parts)
    return parts


def _heading(body: bytes) -> bytes:
    return b"%s %s" % (_FORMAT, hashlib.sha256(body).hexdigest().encode())


def _read(path: Path) -> Parts | None:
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
    body = json.dumps({name: len(part) for name, part in parts.items()}).encode() + b"\n" + b"".join(parts.values())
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
            locks = path.parent / ".locks"
            locks.mkdir(parents=True, exist_ok=True)
            # Not filelock's: it stalls a thread that has one while another forks, and a fork waits for this thread.
            file = stack.enter_context(open(locks / path.name, "ab"))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.02)
        yield


def _ours(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result, re.Match[str]]]:
    """Plain files that are named as the cache names them, and start as an entry does, however little is left."""
    for path in folder.iterdir() if folder.is_dir() else ():
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if (match := pattern.fullmatch(path.name)) and stat.S_ISREG((status := path.lstat()).st_mode):
                with open(path, "rb") as file:
                    start = file.read(_FORMAT.index(b" ") + 1)
                if _FORMAT.startswith(start):
                    yield path, status, match


def stored() -> list[Stored]:
    """Every entry, the one that was used longest ago first."""
    found = _ours(settings.cache_folder(), _ENTRY)
    return sorted(Stored(status.st_mtime, status.st_size, path, name[1], name[2]) for path, status, name in found)


def prune(limit: int) -> list[Stored]:
    """Removes entries until they fit in `limit` bytes, and returns those. Running processes lose only time."""
    folder = settings.cache_folder()
    entries = stored()
    total = sum(entry.size for entry in entries)
    removed = []
    for entry in entries:
        if total > limit or not entry.size:
            entry.path.unlink(missing_ok=True)
            total -= entry.size
            removed.append(entry)
    kept = {entry.path.name for entry in entries} - {entry.path.name for entry in removed}
    for path, status, _ in list(_ours(folder, _PARTIAL)):
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, status, _ in list(_ours(folder / ".locks", _ENTRY)):
        if path.name not in kept and not status.st_size:
            path.unlink(missing_ok=True)
    return removed
