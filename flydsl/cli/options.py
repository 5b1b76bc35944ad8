"""The options that several subcommands take."""

from __future__ import annotations

import argparse
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

import torch

from flydsl.runtime.launch.devices import target_of
from flydsl.runtime.tuning.spelling import read_target, token_ranges

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def token_counts(text: str) -> list[int]:
    try:
        return sorted(set().union(*token_ranges(text)))
    except ValueError as error:
        raise ValueError(f"--tokens: {error}") from None


def add_tokens(parser: argparse.ArgumentParser) -> None:
    def parse(text: str) -> list[int]:
        try:
            return token_counts(text)
        except ValueError as error:  # whose message argparse would drop
            raise argparse.ArgumentError(None, str(error)) from None

    parser.add_argument("--tokens", type=parse, default=[], metavar="N,N-N", help="token counts and ranges")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="NAME", help="by default, that of the GPU at hand, or else sm_90")


def device_at_hand() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chosen_target(options: argparse.Namespace) -> str:
    return read_target(options.target or target_of(device_at_hand()), "--target")


def add_imports(parser: argparse.ArgumentParser) -> None:
    """The shipped operators, and the modules that it names, are imported before the subcommand runs."""
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or file with your operators",
    )


def load(modules: Sequence[str]) -> None:
    """Importing an operator makes it known."""
    importlib.import_module("flydsl.kernels")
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
    found = importlib.import_module(name) if is_importable else sys.modules.get(name) or _run_as_module(name, path)
    other = getattr(found, "__file__", None) or "Python"
    if os.path.realpath(other) != os.path.realpath(path):
        raise ValueError(f"cannot import {path}, as {other} has a module of that name: rename it")
    return found


def _run_as_module(name: str, path: str) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
