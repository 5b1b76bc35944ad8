"""Finds an engine's names, with a plain error once a release moves one, and extends its objects."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import flydsl as fly


class Unserved(NotImplementedError):
    """Why the kernels cannot run a layer, as a clause for the log."""


class Engine(NamedTuple):
    name: str  # of its distribution
    tested: str  # the versions
    remedy: str

    def find(self, path: str, takes: str = "") -> Any:
        """What "module:name" means. A function must still have the parameters that `takes` lists."""
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            raise self._changed(f"{path} cannot be found ({error})") from error
        missing = [name for name in takes.split() if name not in inspect.signature(found).parameters]
        if missing:
            raise self._changed(f"{path} no longer takes {', '.join(missing)}")
        return found

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For code that reads the attributes of the engine's objects, which cannot be checked until those exist."""
        try:
            yield
        except AttributeError as error:
            raise self._changed(str(error)) from error

    def _changed(self, how: str) -> fly.ToolchainError:
        try:
            version = importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            version = "of an unknown version"
        return fly.ToolchainError(
            f"flydsl does not fit {self.name} {version}: {how}. It was tested with {self.tested}. {self.remedy}"
        )


@functools.cache
def _joined(front: type, own: type) -> type:
    """It has the name of the engine's class, by which the engine's loaders tell the formats apart."""
    return type(own.__name__, (front, own), {})


def behind(front: type, method: Any) -> Any:
    """A copy of one of the engine's objects, for which the methods of `front` come first."""
    own: type = type(method)
    joined: Any = object.__new__(_joined(front, own))
    vars(joined).update(vars(method))
    return joined
