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
from flydsl.runtime.bundles.entries import Entry
from flydsl.runtime.bundles.fingerprint import VERSION
from flydsl.runtime.bundles.manifest import from_json, to_json
from flydsl.runtime.files import replace_file

_FORMAT = "flydsl-bundle"
_MANIFEST = "manifest.json"
_CHECKSUM_BYTES = 64
_FIRST_NAME = 30  # where a zip has its first file's name
_PERMISSIONS = 0o644 << 16  # as a zip holds them
_GB = 1 << 30
MAX_BYTES = 4 * _GB  # unpacked


@dataclass(frozen=True)
class Bundle:
    made_by: str  # the release
    request: Mapping[str, Any]  # what `flydsl build` was asked for
    entries: Sequence[Entry]


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _code_name(code: bytes) -> str:
    return f"code/{_checksum(code)}"


def write(path: Path, bundle: Bundle) -> None:
    """The same bundle gives the same bytes."""
    files: dict[str, bytes] = {}

    def store(code: bytes) -> str:
        name = _code_name(code)
        files[name] = code
        return name

    manifest = {
        "format": _FORMAT,
        "version": VERSION,
        "made_by": bundle.made_by,
        "request": bundle.request,
        "kernels": [to_json(entry, store) for entry in bundle.entries],
    }
    members = {_MANIFEST: json.dumps(manifest, indent=1).encode(), **files}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)  # which has no date
            member.external_attr = _PERMISSIONS
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        archive.comment = bytes(_CHECKSUM_BYTES)  # room for the checksum, at the very end of the file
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
            raise _Damaged(f"it is over the limit of {MAX_BYTES // _GB} GB")
        data = path.read_bytes()
        bundle = _unpack(path, _members(data))  # first, as it can name what is wrong
        if _checksum(data[:-_CHECKSUM_BYTES]).encode() != data[-_CHECKSUM_BYTES:]:
            raise _Damaged("it does not match its checksum")
        return bundle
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
                reason = f"it would unpack to more than {MAX_BYTES // _GB} GB"
                raise _Damaged(reason)
            for name in archive.namelist():
                reason = f"{name!a} cannot be unpacked"
                members[name] = archive.read(name)
    except Exception:  # each of zipfile's decompressors has errors of its own
        raise _Damaged(reason) from None
    return members


def _unpack(path: Path, members: Mapping[str, bytes]) -> Bundle:
    def load(name: str) -> bytes:
        if name not in members:
            raise _Damaged(f"it lacks the file {name}")
        if name not in (_MANIFEST, _code_name(members[name])):
            raise _Damaged(f"{name} does not match its checksum")
        return members[name]

    place = _MANIFEST
    try:
        manifest = json.loads(load(_MANIFEST))
        version = _version_of(path, manifest)
        made_by = str(manifest["made_by"])
        request = dict(manifest["request"])
        entries = []
        for number, fields in enumerate(manifest["kernels"]):
            place = f"kernel {number} of {_MANIFEST}"
            entries.append(from_json(fields, load, version))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise _Damaged(f"{place} is not valid ({type(error).__name__}: {error})") from None
    return Bundle(made_by, request, entries)


def _version_of(path: Path, manifest: Mapping[str, Any]) -> int:
    version = manifest["version"]
    if manifest["format"] != _FORMAT or type(version) is not int or version < 1:
        raise _Damaged(f"{_MANIFEST} is not that of a flydsl bundle")
    if version > VERSION:
        raise ToolchainError(
            f"the bundle {path} has format {version}, and this flydsl reads up to {VERSION}: upgrade it"
        )
    return version
