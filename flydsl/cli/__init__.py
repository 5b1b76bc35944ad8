"""The `flydsl` command. `docs/tuning.md` is its manual."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from flydsl.cli.shapes import parse_shape
from flydsl.cli.tune import run_tune
from flydsl.errors import CompileError, ToolchainError
from flydsl.lowering.target import target_named
from flydsl.runtime.devices import target_of
from flydsl.runtime.tuning.checks import check_table, operator_named
from flydsl.runtime.tuning.dispatch import device_name
from flydsl.runtime.tuning.tables import whole_number
from flydsl.runtime.tuning.variants import Key, spell


def _counts(text: str) -> list[int]:
    try:
        return [whole_number(part.strip()) for part in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or file with your operators",
    )
    common.add_argument("--tokens", type=_counts, default=[], metavar="N,N", help="token counts")
    parser = argparse.ArgumentParser(
        "flydsl", description="Tunes operators, and accounts for the variants that they get."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    tune = commands.add_parser("tune", parents=[common], help="measure variants, and record the fastest in a table")
    tune.add_argument("operator", nargs="?", help="by default, every one that the model or the file names")
    source = tune.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="TAG", help="a model's shapes and token counts, such as minimax_m2.5")
    source.add_argument(
        "--shapes", type=Path, metavar="FILE", help="a table, a list of shapes, or a tuned_fmoe.csv of aiter's"
    )
    source.add_argument("--shape", metavar="'NAME=VALUE ...'", help="one shape, with --tokens")
    tune.add_argument("--tag", help="for the rows; by default the model's, or the file's own")
    tune.add_argument("--output", type=Path, metavar="FILE", help="by default, the first of FLYDSL_TABLES")
    tune.add_argument("--again", action="store_true", help="also measure the rows that the table has")
    tune.add_argument("--list", action="store_true", help="only list what would be tuned; needs no GPU")
    tune.set_defaults(run=run_tune)

    explain = commands.add_parser("explain", parents=[common], help="say which variants a call gets, and why")
    explain.add_argument("operator")
    explain.add_argument("--shape", default="", metavar="'NAME=VALUE ...'")
    explain.add_argument("--target", help="by default, that of the GPU at hand")
    explain.set_defaults(run=_explain)

    tables = commands.add_parser("tables", help="work with tuning tables").add_subparsers(
        required=True, metavar="COMMAND"
    )
    check = tables.add_parser("check", parents=[common], help="list a table's valid rows and its errors")
    check.add_argument("file", type=Path)
    check.set_defaults(run=_check)
    return parser


def _explain(options: argparse.Namespace) -> int:
    operator, device = operator_named(options.operator), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape, target = parse_shape(operator, options.shape), target_named(options.target or target_of(device), "--target")
    try:
        decisions = [operator.decide(device_name(device), Key(target.name, shape, n)) for n in options.tokens or [1]]
    except (AttributeError, TypeError, LookupError, ArithmeticError) as error:  # from a rule, given a wrong field
        raise ValueError(f"--shape does not suit {operator.name}: {error}") from None
    print(*decisions, sep="\n\n")
    return 0


def _check(options: argparse.Namespace) -> int:
    rows, problems = check_table(options.file, options.tokens)
    for row in rows:
        times = ("", row.us), ("fallback ", row.fallback_us)
        measured = [f"{label}{us:g} µs" for label, us in times if us is not None]
        parts = row.operator, row.device, f"tokens={row.key.tokens} {spell(row.key.shape)}", spell(row.variants)
        print(" | ".join([*parts, *measured, *filter(None, [row.tag])]))
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"{len(rows)} valid row{'s' * (len(rows) != 1)}, {len(problems)} error{'s' * (len(problems) != 1)}")
    return 1 if problems else 0


def _load(modules: Sequence[str]) -> None:
    """Importing an operator makes it known."""
    importlib.import_module("flydsl.kernels")
    for module in modules:
        is_file = module.endswith(".py")
        sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
        try:
            importlib.import_module(Path(module).stem if is_file else module)
        except ImportError as error:
            raise ValueError(f"cannot import {module}: {error}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _load(options.modules)
        status: int = options.run(options)
    except (ValueError, OSError, CompileError, ToolchainError) as error:
        print(f"flydsl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nflydsl: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return status
