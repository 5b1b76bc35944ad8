"""Lets MLIR's Python bindings share a process with the other build of them that AMD's FlyDSL carries.

Two libraries of the bindings have the same names in both builds. The dynamic loader would give the second build the
first one's, and its import would fail. So ours are loaded from copies in memory, in which those names are changed.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path

_EXTENSIONS = "mlir._mlir_libs."
_CORE = "libMLIRPythonCAPI.so"  # which AMD's build calls something else
_SHARED = "libnanobind-mlir.so", "libMLIRPythonSupport-mlir.so"  # the second needs the first
# Each new name is as long as the old, so that nothing in a file moves.
_RENAMED = {
    **{name.encode(): name.replace("-mlir", "-tile").encode() for name in _SHARED},
    b"__nb_internals_": b"__nb_fly_tiles_",  # the key under which nanobind keeps a process's types
}


def _renamed_copy(path: Path) -> str:
    """Its path. The file stays open, as the loader knows a library by that."""
    data = path.read_bytes()
    for old, new in _RENAMED.items():
        data = data.replace(old, new)
    descriptor = os.memfd_create(path.name)
    with open(descriptor, "wb", closefd=False) as copy:
        copy.write(data)
    return f"/proc/self/fd/{descriptor}"


@functools.cache
def _load_libraries(folder: Path) -> None:
    """A copy has no folder in which to look for them, but finds those that are loaded."""
    ctypes.CDLL(str(folder / _CORE))
    for name in _SHARED:
        ctypes.CDLL(_renamed_copy(folder / name))


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path) if name.startswith(_EXTENSIONS) else None
        if found is None or not isinstance(found.loader, ExtensionFileLoader):
            return None
        original = Path(found.loader.path)
        _load_libraries(original.parent)
        copy = _renamed_copy(original)
        return ModuleSpec(name, ExtensionFileLoader(name, copy), origin=copy)


def keep_apart() -> None:
    """For when `flydsl` is not this package. It loads nothing until MLIR is imported."""
    if importlib.util.find_spec("flydsl"):
        sys.meta_path.insert(0, _Finder())
