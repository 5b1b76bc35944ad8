"""`flydsl explain`."""

from __future__ import annotations

import argparse
import sys

from flydsl.cli.options import Commands, add_imports, add_target, add_tokens, chosen_target, device_at_hand
from flydsl.cli.shapes import parse_shape
from flydsl.runtime.tuning import reach
from flydsl.runtime.tuning.checks import operator_named
from flydsl.runtime.tuning.dispatch import OPERATORS, device_name
from flydsl.runtime.tuning.variants import Key


def register(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="say which variants a call gets, and why")
    parser.add_argument("operator")
    parser.add_argument("--shape", default="", metavar="'NAME=VALUE ...'")
    add_target(parser)
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_explain)


def _explain(options: argparse.Namespace) -> int:
    operator = operator_named(options.operator)
    device = device_name(device_at_hand())
    shape = parse_shape(operator, options.shape)
    target = chosen_target(options)
    keys = [Key(target, shape, tokens) for tokens in options.tokens or [1]]
    try:
        decisions = [operator.decide(device, key) for key in keys]
    except (AttributeError, TypeError, LookupError, ArithmeticError) as error:  # from a rule, given a wrong field
        raise ValueError(f"--shape does not suit {operator.name}: {error}") from None
    print(*decisions, sep="\n\n")
    unknown = sorted({fault.row.operator for fault in reach.strays(OPERATORS)})
    if unknown:
        print(f"the tables also have rows for {', '.join(unknown)}, which no --import defines", file=sys.stderr)
    return 0
