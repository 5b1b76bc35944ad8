"""`flydsl cache`."""

from __future__ import annotations

import argparse
import re
import time
from collections import defaultdict

from flydsl.cli.options import Commands
from flydsl.cli.wording import amount
from flydsl.runtime import settings
from flydsl.runtime.compiling import cache

_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(?:\.[0-9]+)?) ?(?P<unit>[kmgt]?)b?")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2G, got {text!r}")
    return int(float(match["number"]) * _UNITS[match["unit"]])


def register(commands: Commands) -> None:
    parser = commands.add_parser("cache", help="list, prune or clear the cache of compiled kernels")
    actions = parser.add_subparsers(required=True, metavar="COMMAND")
    actions.add_parser("list", help="each kernel's entries, size and last use").set_defaults(run=_list)
    prune = actions.add_parser("prune", help="remove the entries that were used longest ago, down to a size")
    prune.add_argument("limit", type=_size, metavar="SIZE", help="such as 500MB")
    prune.set_defaults(run=_prune)
    actions.add_parser("clear", help="remove every entry").set_defaults(run=_prune, limit=0)


def _list(options: argparse.Namespace) -> int:
    entries = cache.stored()
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.kernel, entry.target].append(entry)
    for (kernel, target), group in sorted(groups.items()):
        latest = max(entry.used for entry in group)
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(latest))
        print(f"{used}  {target:8}{kernel}: {amount(group)}")
    print(f"{settings.cache_folder()}: {amount(entries)}")
    return 0


def _prune(options: argparse.Namespace) -> int:
    removed = cache.prune(options.limit)
    print(f"removed {amount(removed)}; {settings.cache_folder()} keeps {amount(cache.stored())}")
    return 0
