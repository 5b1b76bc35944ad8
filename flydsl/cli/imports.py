"""Imports the user's modules, by their names or their files'."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from flydsl.frames import PACKAGE


def load(modules: Sequence[str]) -> None:
    """Importing an operator makes it known."""
    importlib.import_module(f"{PACKAGE}.kernels")
    for module in modules:
        import_named(module)


def is_python_file(name: str) -> bool:
    return name.lower().endswith(".py")


def import_named(module: str) -> ModuleType:
    """By its name or its file's."""
    try:
        if is_python_file(module):
            return _import_file(module)
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"cannot import {module}: {error}") from None


def _import_file(path: str) -> ModuleType:
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {path}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    name = Path(path).stem
    is_importable = "." not in name and path.endswith(".py")
    if is_importable:
        importlib.import_module(name)
    elif name not in sys.modules:
        _run_as_module(name, path)
    found = sys.modules[name]
    other = getattr(found, "__file__", None) or "Python"
    if os.path.realpath(other) != os.path.realpath(path):
        raise ValueError(f"cannot import {path}, as {other} has a module of that name: rename it")
    return found


def _run_as_module(name: str, path: str) -> None:
    loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    loader.exec_module(module)
