"""`flydsl inspect`."""

from __future__ import annotations

import argparse

import torch

from flydsl.cli.options import Commands, add_imports, add_tokens
from flydsl.lowering.target import target_named
from flydsl.runtime.bundles.building import Recorder
from flydsl.runtime.devices import target_of

_STAGES = "report", "ir", "mlir", "llvm", "asm"


def register(commands: Commands) -> None:
    parser = commands.add_parser("inspect", help="show what the compiler makes of kernels")
    parser.add_argument("subjects", nargs="+", metavar="WHAT", help="a script, or anything else that `build` takes")
    parser.add_argument("--kernel", metavar="NAME", help="show only this one")
    parser.add_argument("--target", metavar="NAME", help="by default, that of the GPU at hand, or else sm_90")
    parser.add_argument("--stage", choices=_STAGES, default=_STAGES[0])
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from flydsl.cli.subjects import expand, record  # which imports the operators

    target = options.target or target_of("cuda" if torch.cuda.is_available() else "cpu")
    recorder, target = Recorder(), target_named(target, "--target").name
    for subject in expand(options.subjects):
        record(recorder, subject, target, options.tokens or [1])
    found = [noted.specialisation.compiled for noted in recorder.noted.values()]
    if not (chosen := [compiled for compiled in found if options.kernel in (None, compiled.name)]):
        raise ValueError(
            f"no kernel is called {options.kernel}: there are {', '.join(sorted({c.name for c in found}))}"
        )
    print("\n\n".join(getattr(compiled, options.stage) for compiled in chosen))
    return 0
