"""`flydsl build`. `docs/deployment.md` is its manual."""

from __future__ import annotations

import argparse
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flydsl
from flydsl.cli.options import Commands, add_imports, load, token_counts
from flydsl.runtime import settings
from flydsl.runtime.bundles import archive
from flydsl.runtime.launch.devices import target_of
from flydsl.runtime.launch.recording import Recorder, compile_entries
from flydsl.runtime.tuning.spelling import read_target

_USUAL_TOKENS = "1-256"


class Request(NamedTuple):
    """As the bundle records it."""

    subjects: list[str]
    targets: list[str]
    tokens: str
    imports: list[str]
    disable: list[str]


def register(commands: Commands) -> None:
    parser = commands.add_parser("build", help="compile kernels into a bundle, for hosts with no compiler")
    parser.add_argument(
        "subjects",
        nargs="*",
        metavar="WHAT",
        help="a model, 'OPERATOR NAME=VALUE ...', FILE.py:FUNCTION or 'FILE.py ARGUMENT ...'",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE")
    parser.add_argument("--target", action="append", metavar="NAME,NAME", help="by default, that of the GPU at hand")
    parser.add_argument("--tokens", metavar="N,N-N", help=f"token counts and ranges; by default {_USUAL_TOKENS}")
    parser.add_argument(
        "--rebuild",
        type=Path,
        metavar="FILE",
        help="build what this bundle was built from, and run any scripts that it names",
    )
    parser.add_argument("--list", type=Path, metavar="FILE", help="only check this bundle, and say what is in it")
    add_imports(parser)
    parser.set_defaults(run=_run)


def _recorded(path: Path, fields: Any) -> Request:
    lists = {name: fields.get(name) for name in Request._fields if name != "tokens"}
    are_texts = all(isinstance(each, list) and all(isinstance(x, str) for x in each) for each in lists.values())
    if not are_texts or not isinstance(fields.get("tokens"), str):
        raise ValueError(f"the bundle {path} does not say what it was built from")
    return Request(**lists, tokens=fields["tokens"])


def _request(options: argparse.Namespace) -> Request:
    """What the command gives replaces what a rebuilt bundle recorded."""
    before = Request([], [], _USUAL_TOKENS, [], [])
    if options.rebuild:
        before = _recorded(options.rebuild, archive.read(options.rebuild).request)
    targets = ",".join(options.target).split(",") if options.target else before.targets
    if not targets and not torch.cuda.is_available():
        raise ValueError("there is no GPU here, so --target must say which to build for")
    if not (subjects := options.subjects or before.subjects):
        raise ValueError("there is nothing to build: name a model, an operator, a function or a script")
    return Request(
        subjects,
        list(dict.fromkeys(read_target(name, "--target") for name in targets or [target_of("cuda")])),
        options.tokens or before.tokens,
        options.modules or before.imports,
        settings.disabled() if "FLYDSL_DISABLE" in os.environ else before.disable,
    )


def _progress(title: str, unit: str, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(desc=title, unit=unit, total=total, dynamic_ncols=True, mininterval=0.1 if os.isatty(2) else 10)


def _record(request: Request) -> Recorder:
    from flydsl.cli.subjects import expand, record, resolve  # which imports the operators

    load(request.imports)
    subjects = expand(request.subjects)
    recorder = Recorder()
    counts = token_counts(request.tokens)
    for subject in subjects:  # a mistake in the last should not wait for the others
        resolve(subject)
    with _progress("finding kernels", "call", len(request.targets) * len(subjects) * len(counts)) as bar:
        for target, subject in itertools.product(request.targets, subjects):
            record(recorder, subject, target, counts, bar.update)
    return recorder


def _summary(path: Path, bundle: archive.Bundle) -> str:
    targets = Counter(entry.target for entry in bundle.entries)
    listed = ", ".join(f"{count} kernel{'s' * (count > 1)} for {target}" for target, count in targets.items())
    return f"{path}: {listed}, {path.stat().st_size / 1e6:.1f} MB, made by flydsl {bundle.made_by}"


def _list(path: Path) -> int:
    bundle = archive.read(path)
    print(_summary(path, bundle))
    for name, value in bundle.request.items():
        if value:
            print(
                f"{name}: {'; '.join(map(str, value)) if isinstance(value, Sequence) and name != 'tokens' else value}"
            )
    for (target, name), count in sorted(Counter((entry.target, entry.name) for entry in bundle.entries).items()):
        print(f"{target:8}{count:4}  {name}")
    return 0


def _run(options: argparse.Namespace) -> int:
    if options.list:
        if any([options.subjects, options.output, options.target, options.tokens, options.rebuild]):
            raise ValueError("--list builds nothing, so it takes no other arguments")
        return _list(options.list)
    request = _request(options)
    output = options.output or options.rebuild
    if output is None:
        raise ValueError("--output must name the bundle")
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"cannot write to {output}")
    if output != options.rebuild and not archive.is_replaceable(output):
        raise ValueError(f"{output} exists and is not a bundle: remove it, or name another file")
    with settings.overridden(FLYDSL_DISABLE=",".join(request.disable), FLYDSL_RUN_ONLY=""):
        noted = list(_record(request).noted.values())
        entries = []
        with _progress("compiling", "kernel", len(noted)) as bar:
            for entry in compile_entries(noted):
                entries.append(entry)
                bar.update()
    bundle = archive.Bundle(flydsl.__version__, request._asdict(), entries)
    archive.write(output, bundle)
    print(_summary(output, bundle))
    return 0
