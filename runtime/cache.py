"""The disk cache.

An entry is one file, renamed into place: a line with the format's version and a checksum of the rest, a line of JSON
with the lengths of its named parts, and the parts. Nothing in it is executed on the host, and an entry that does not
check out is simply rebuilt.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from flydsl.errors import ToolchainError
from flydsl.runtime import settings

Parts = dict[str, bytes]

_FORMAT = b"flydsl-cache 1"
_LOCK_SECONDS = 60  # after this, a stalled process is no longer waited for


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


@functools.cache
def _compiler_identity() -> bytes:
    """The lowering's own source, and the versions of MLIR and LLVM, found without importing them."""
    digest = hashlib.sha256()
    language, lowering = _folders("flydsl")[0], _folders("flydsl.lowering")[0]
    for path in [*sorted(language.glob("*.py")), *sorted(lowering.rglob("*.py"))]:
        digest.update(path.read_bytes())
    for package, libraries in (("mlir", "_mlir_libs/lib*"), ("llvmlite", "binding/lib*")):
        for folder in _folders(package):
            versions = [path.name for path in folder.parent.glob(f"*{package}*.dist-info")]
            sizes = [path.stat().st_size for path in folder.glob(libraries)]
            digest.update(repr((sorted(versions), sorted(sizes))).encode())
    return digest.digest()


def key(*parts: str) -> str:
    return hashlib.sha256(_compiler_identity() + json.dumps(parts).encode()).hexdigest()[:32]


def fetch(name: str, build: Callable[[], Parts], what: str, reason: str) -> Parts:
    """The entry of this name, which is built and stored if need be. `what` and `reason` are for messages."""
    path = settings.cache_folder() / name
    if (parts := _read(path)) is not None:
        settings.log_detail(f"found {what} in {path}")
        return parts
    if settings.run_only():
        raise ToolchainError(f"FLYDSL_RUN_ONLY is set, and {what} is not in the cache at {path.parent}")
    with _lock(path):
        if (parts := _read(path)) is None:
            damaged, start = os.path.exists(path), time.perf_counter()
            parts = build()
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
        parts[name], data = data[:length], data[length:]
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
    import filelock  # slow to import, and a hit does not need it

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            locks = path.parent / ".locks"
            locks.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(locks / path.name, timeout=_LOCK_SECONDS))
        yield
