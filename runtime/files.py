"""Writes the files that users keep, so that a full disk or a killed process leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one. It has the old one's permissions, and its owners if that is allowed."""
    path = path.resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_access(path, temporary)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    with contextlib.suppress(OSError):
        os.chown(new, status.st_uid, status.st_gid)
    shutil.copystat(old, new)  # which, unlike `copymode`, copies an access control list
    os.utime(new)


def is_replaceable(path: Path) -> bool:
    """Whether this user can put a new file in its place, and take it from no owner, group or hard link."""
    path = path.resolve()
    status = path.stat()
    is_own = status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    keeps_owners = is_own or os.geteuid() == 0
    return keeps_owners and status.st_nlink == 1 and os.access(path.parent, os.W_OK, effective_ids=True)


def overwrite_file(path: Path, data: bytes) -> None:
    """In place, under `locked_for_writing`. If the write fails, the old contents are put back."""
    old = path.read_bytes()
    try:
        _write_over(path, data)
    except OSError as error:
        _write_over(path, old)
        raise OSError(error.errno, error.strerror, str(path)) from None


def _write_over(path: Path, data: bytes) -> None:
    """It truncates last, so that the old contents keep their room on the disk."""
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())


@contextlib.contextmanager
def locked_for_reading(path: Path) -> Iterator[BinaryIO]:
    with open(path, "rb") as file, _locked(file, fcntl.LOCK_SH):
        yield file


@contextlib.contextmanager
def locked_for_writing(path: Path) -> Iterator[BinaryIO]:
    """Makes the file if it is absent. The lock is on the file itself, so whoever may write it may lock it."""
    if not path.exists():
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if not path.stat().st_mode & _WRITE_BITS:  # which would not stop root
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    while True:
        with open(path, "r+b") as file, _locked(file, fcntl.LOCK_EX):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or the last writer has replaced it
                yield file
                return


@contextlib.contextmanager
def _locked(file: BinaryIO, kind: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, kind)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing would leave it with a forked child
        yield
