"""`flydsl explain`."""

from __future__ import annotations

import argparse

import torch

from flydsl.cli.options import Commands, add_imports, add_tokens
from flydsl.cli.shapes import parse_shape
from flydsl.lowering.target import target_named
from flydsl.runtime.devices import target_of
from flydsl.runtime.tuning.checks import operator_named
from flydsl.runtime.tuning.dispatch import device_name
from flydsl.runtime.tuning.variants import Key


def register(commands: Commands) -> None:
    parser = commands.add_parser("explain", help="say which variants a call gets, and why")
    parser.add_argument("operator")
    parser.add_argument("--shape", default="", metavar="'NAME=VALUE ...'")
    parser.add_argument("--target", help="by default, that of the GPU at hand")
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_explain)


def _explain(options: argparse.Namespace) -> int:
    operator, device = operator_named(options.operator), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape, target = parse_shape(operator, options.shape), target_named(options.target or target_of(device), "--target")
    try:
        decisions = [operator.decide(device_name(device), Key(target.name, shape, n)) for n in options.tokens or [1]]
    except (AttributeError, TypeError, LookupError, ArithmeticError) as error:  # from a rule, given a wrong field
        raise ValueError(f"--shape does not suit {operator.name}: {error}") from None
    print(*decisions, sep="\n\n")
    return 0
