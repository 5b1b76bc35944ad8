"""`flydsl tables`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from flydsl.cli.options import Commands, add_imports, add_tokens
from flydsl.cli.wording import counted
from flydsl.runtime.tuning.checks import check_table
from flydsl.runtime.tuning.spelling import spell, spell_ranges
from flydsl.runtime.tuning.tables import Row


def register(commands: Commands) -> None:
    group = commands.add_parser("tables", help="work with tuning tables")
    actions = group.add_subparsers(required=True, metavar="COMMAND")
    parser = actions.add_parser("check", help="list a table's valid rows and its errors")
    parser.add_argument("file", type=Path)
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_check)


def _describe(row: Row) -> str:
    tokens = spell_ranges(row.ranges) or row.key.tokens
    parts = [row.operator, row.device, f"tokens={tokens} {spell(row.key.shape)}", spell(row.variants)]
    if row.us is not None:
        parts.append(f"{row.us:g} µs")
    if row.fallback_us is not None:
        parts.append(f"fallback {row.fallback_us:g} µs")
    if row.tag:
        parts.append(row.tag)
    return " | ".join(parts)


def _check(options: argparse.Namespace) -> int:
    rows, problems = check_table(options.file, options.tokens)
    for row in rows:
        print(_describe(row))
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"{counted(len(rows), 'valid row')}, {counted(len(problems), 'error')}")
    return 1 if problems else 0
