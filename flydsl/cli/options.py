"""The options that several subcommands take."""

from __future__ import annotations

import argparse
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
