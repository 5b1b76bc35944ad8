"""`flydsl layout`."""

from __future__ import annotations

import argparse
from pathlib import Path

from flydsl.cli.options import Commands
from flydsl.layout_picture import draw_layout


def register(commands: Commands) -> None:
    parser = commands.add_parser("layout", help="draw a layout as SVG")
    parser.add_argument("layout", help="such as 'r2 t8@4, t4@1 r2'")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default, standard output")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    picture = draw_layout(options.layout)
    if options.output:
        options.output.write_text(picture, encoding="utf-8")
    else:
        print(picture)
    return 0
