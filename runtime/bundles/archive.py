"""A bundle's file: a zip of `manifest.json` and the kernels' code, with a checksum of all that as the zip's comment.

Users keep these, so every version that was released must go on opening. Nothing in one is executed on the host.
"""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flydsl.errors import ToolchainError
from flydsl.runtime.bundles.entries import Entry, from_json, to_json
from flydsl.runtime.bundles.fingerprint import VERSION
from flydsl.runtime.files import replace_file

MAX_BYTES = 4 << 30  # unpacked
_FORMAT = "flydsl-bundle"
_MANIFEST = "manifest.json"
_CHECKSUM_BYTES = 64
_FIRST_NAME = 30  # where a zip has its first file's name


@dataclass(frozen=True)
class Bundle:
    made_by: str  # the release
    request: Mapping[str, Any]  # what `flydsl build` was asked for
    entries: Sequence[Entry]


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def write(path: Path, bundle: Bundle) -> None:
    """The same bundle gives the same bytes."""
    files: dict[str, bytes] = {}

    def store(code: bytes) -> str:
        files[name := f"code/{_checksum(code)}"] = code
        return name

    manifest = {"format": _FORMAT, "version": VERSION, "made_by": bundle.made_by, "request": bundle.request}
    manifest["kernels"] = [to_json(entry, store) for entry in bundle.entries]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **files}.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        archive.comment = bytes(_CHECKSUM_BYTES)
    body = buffer.getvalue()[:-_CHECKSUM_BYTES]
    replace_file(path, body + _checksum(body).encode())


def is_replaceable(path: Path) -> bool:
    """Whether it is absent, empty, or starts as a bundle does, however damaged the rest is."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME + len(_MANIFEST))
    return not start or start[_FIRST_NAME:] == _MANIFEST.encode()


class _Damaged(Exception):
    pass


def read(path: Path) -> Bundle:
    """The whole bundle, or a ToolchainError that names it and what is wrong with it."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _Damaged(f"it is over the limit of {MAX_BYTES >> 30} GB")
        data = path.read_bytes()
        return _unpack(path, _members(data), _checksum(data[:-_CHECKSUM_BYTES]).encode() == data[-_CHECKSUM_BYTES:])
    except OSError as error:
        raise ToolchainError(f"the bundle {path} cannot be read: {error.strerror}") from None
    except _Damaged as error:
        raise ToolchainError(f"the bundle {path} is damaged: {error}") from None


def _members(data: bytes) -> dict[str, bytes]:
    members = {}
    reason = "it is cut short, or is not a zip file"
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(reason := f"it would unpack to more than {MAX_BYTES >> 30} GB")
            for name in archive.namelist():
                reason = f"{name!a} cannot be unpacked"
                members[name] = archive.read(name)
    except Exception:  # each of zipfile's decompressors has errors of its own
        raise _Damaged(reason) from None
    return members


def _unpack(path: Path, members: Mapping[str, bytes], is_intact: bool) -> Bundle:
    """What can be named is checked before the checksum of the whole."""

    def load(name: str) -> bytes:
        if name not in members:
            raise _Damaged(f"it lacks the file {name}")
        if name not in (_MANIFEST, f"code/{_checksum(members[name])}"):
            raise _Damaged(f"{name} does not match its checksum")
        return members[name]

    place = _MANIFEST
    try:
        manifest = json.loads(load(_MANIFEST))
        version = manifest["version"]
        if manifest["format"] != _FORMAT or type(version) is not int or version < 1:
            raise _Damaged(f"{_MANIFEST} is not that of a flydsl bundle")
        if version > VERSION:
            raise ToolchainError(
                f"the bundle {path} has format {version}, and this flydsl reads up to {VERSION}: upgrade it"
            )
        entries: list[Entry] = []
        bundle = Bundle(str(manifest["made_by"]), dict(manifest["request"]), entries)
        for number, fields in enumerate(manifest["kernels"]):
            place = f"kernel {number} of {_MANIFEST}"
            entries.append(from_json(fields, load, version))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise _Damaged(f"{place} is not valid ({type(error).__name__}: {error})") from None
    if not is_intact:
        raise _Damaged("it does not match its checksum")
    return bundle
