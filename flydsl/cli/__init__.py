"""The `flydsl` command.

Each subcommand is a module with a function `register(commands)`, which adds its parser and sets `run` on it: a
function from the options to the exit status.
"""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

import flydsl as fly
from flydsl.cli.imports import load
from flydsl.errors import CompileError, ToolchainError

_SUBCOMMANDS = (
    "inspect",
    "layout",
    "build",
    "tune",
    "explain",
    "tables",
    "cache",
    "doctor",
)
_INTERRUPTED = 128 + signal.SIGINT  # the status that a shell gives


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("flydsl", description="Builds, tunes and inspects GPU kernels.")
    parser.add_argument("--version", action="version", version=f"flydsl {fly.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _SUBCOMMANDS:
        importlib.import_module(f"{__name__}.{name}").register(commands)
    options = parser.parse_args(arguments)
    try:
        if "modules" in options:
            load(options.modules)
        status: int = options.run(options)
    except (ValueError, OSError, CompileError, ToolchainError) as error:
        print(f"flydsl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nflydsl: interrupted; the same command goes on from here", file=sys.stderr)
        return _INTERRUPTED
    return status
