"""`flydsl tables`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from flydsl.cli.options import Commands, add_imports, add_tokens
from flydsl.runtime.tuning.checks import check_table
from flydsl.runtime.tuning.spelling import spell, spell_ranges


def register(commands: Commands) -> None:
    actions = commands.add_parser("tables", help="work with tuning tables").add_subparsers(
        required=True, metavar="COMMAND"
    )
    parser = actions.add_parser("check", help="list a table's valid rows and its errors")
    parser.add_argument("file", type=Path)
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    rows, problems = check_table(options.file, options.tokens)
    for row in rows:
        times = ("", row.us), ("fallback ", row.fallback_us)
        measured = [f"{label}{us:g} µs" for label, us in times if us is not None]
        tokens = spell_ranges(row.ranges) or row.key.tokens
        parts = row.operator, row.device, f"tokens={tokens} {spell(row.key.shape)}", spell(row.variants)
        print(" | ".join([*parts, *measured, *filter(None, [row.tag])]))
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"{len(rows)} valid row{'s' * (len(rows) != 1)}, {len(problems)} error{'s' * (len(problems) != 1)}")
    return 1 if problems else 0
