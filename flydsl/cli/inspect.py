"""`flydsl inspect`."""

from __future__ import annotations

import argparse

from flydsl.cli.options import Commands, add_imports, add_target, add_tokens, chosen_target
from flydsl.runtime.launch.recording import Recorder

_STAGES = "report", "ir", "schedule", "mlir", "llvm", "asm"


def register(commands: Commands) -> None:
    parser = commands.add_parser("inspect", help="show what the compiler makes of kernels")
    parser.add_argument("subjects", nargs="+", metavar="WHAT", help="a script, or anything else that `build` takes")
    parser.add_argument("--kernel", metavar="NAME", help="show only this one")
    add_target(parser)
    parser.add_argument("--stage", choices=_STAGES, default=_STAGES[0])
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from flydsl.cli.subjects import expand, record  # which imports the operators

    recorder = Recorder()
    target = chosen_target(options)
    for subject in expand(options.subjects):
        record(recorder, subject, target, options.tokens or [1])
    found = [noted.specialisation.compiled for noted in recorder.noted.values()]
    chosen = [compiled for compiled in found if options.kernel in (None, compiled.name)]
    if not chosen:
        names = sorted({compiled.name for compiled in found})
        raise ValueError(f"no kernel is called {options.kernel}: there are {', '.join(names)}")
    print("\n\n".join(getattr(compiled, options.stage) for compiled in chosen))
    return 0
