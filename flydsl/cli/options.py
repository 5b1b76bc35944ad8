"""The options that several subcommands take."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch

from flydsl import dtypes
from flydsl.lowering.target import target_named
from flydsl.runtime.devices import target_of
from flydsl.runtime.tuning.sheets import whole_number

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_MAX_COUNTS = 1 << 20


def token_counts(text: str) -> list[int]:
    """From counts and ranges, as in 1-4,16."""
    counts: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        try:
            listed = range(whole_number(first.strip()), whole_number((last if dash else first).strip()) + 1)
        except ValueError as error:
            raise ValueError(f"--tokens: {error}") from None
        if not 0 < len(listed) <= _MAX_COUNTS:
            raise ValueError(f"--tokens: a range must hold 1 to {_MAX_COUNTS:,} counts, got {part!r}")
        counts.update(listed)
    return sorted(counts)


def spelled_as(hint: object, value: Any) -> Any:
    """A type may be given by its name here or in torch. This is the one that a `Literal` lists, if either is."""
    names = next(([d.name, d.torch_name] for d in dtypes.ALL if value in (d.name, d.torch_name)), [])
    return next((name for name in names if name in typing.get_args(hint)), value)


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
    return target_named(options.target or target_of(device_at_hand()), "--target").name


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


def import_named(module: str) -> ModuleType:
    """By its name or its file's."""
    if (is_file := module.endswith(".py")) and not os.path.isfile(module):
        raise ValueError(f"there is no file {module}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        found = importlib.import_module(Path(module).stem if is_file else module)
    except ImportError as error:
        raise ValueError(f"cannot import {module}: {error}") from None
    if is_file and os.path.realpath(other := getattr(found, "__file__", None) or "Python") != os.path.realpath(module):
        raise ValueError(f"cannot import {module}, as {other} has a module of that name: rename it")
    return found
