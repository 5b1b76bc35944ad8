"""`flydsl build`. `docs/deployment.md` is its manual."""

from __future__ import annotations

import argparse
import itertools
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

import flydsl as fly
from flydsl.cli.imports import load
from flydsl.cli.options import Commands, add_imports, token_counts
from flydsl.cli.wording import BYTES_PER_MB, counted
from flydsl.runtime import settings
from flydsl.runtime.bundles import archive
from flydsl.runtime.bundles.entries import Entry
from flydsl.runtime.compiling.progress import progress_bar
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
        help="a model or its config.json, 'OPERATOR NAME=VALUE ...', FILE.py:FUNCTION or 'FILE.py ARGUMENT ...'",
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


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _recorded(path: Path) -> Request:
    fields = archive.read(path).request
    lists: dict[str, Any] = {name: fields.get(name) for name in Request._fields if name != "tokens"}
    if not all(map(_is_list_of_texts, lists.values())) or not isinstance(fields.get("tokens"), str):
        raise ValueError(f"the bundle {path} does not say what it was built from")
    return Request(**lists, tokens=fields["tokens"])


def _request(options: argparse.Namespace) -> Request:
    """What the command gives replaces what a rebuilt bundle recorded."""
    if options.rebuild:
        before = _recorded(options.rebuild)
    else:
        before = Request(subjects=[], targets=[], tokens=_USUAL_TOKENS, imports=[], disable=[])
    targets = ",".join(options.target).split(",") if options.target else before.targets
    if not targets and not torch.cuda.is_available():
        raise ValueError("there is no GPU here, so --target must say which to build for")
    subjects = options.subjects or before.subjects
    if not subjects:
        raise ValueError("there is nothing to build: name a model, an operator, a function or a script")
    targets = [read_target(name, "--target") for name in targets or [target_of("cuda")]]
    return Request(
        subjects=subjects,
        targets=list(dict.fromkeys(targets)),
        tokens=options.tokens or before.tokens,
        imports=options.modules or before.imports,
        disable=settings.disabled() if "FLYDSL_DISABLE" in os.environ else before.disable,
    )


def _record(request: Request) -> Recorder:
    from flydsl.cli.subjects import expand, record, resolve  # which imports the operators

    load(request.imports)
    subjects = expand(request.subjects)
    counts = token_counts(request.tokens)
    for subject in subjects:  # a mistake in the last should not wait for the others
        resolve(subject)
    recorder = Recorder()
    with progress_bar("finding kernels", "call", len(request.targets) * len(subjects) * len(counts)) as bar:
        for target, subject in itertools.product(request.targets, subjects):
            record(recorder, subject, target, counts, bar.update)
    return recorder


def _compile(request: Request) -> list[Entry]:
    entries = []
    with settings.overridden(FLYDSL_DISABLE=",".join(request.disable), FLYDSL_RUN_ONLY=""):
        noted = list(_record(request).noted.values())
        with progress_bar("compiling", "kernel", len(noted)) as bar:
            for entry in compile_entries(noted):
                entries.append(entry)
                bar.update()
    return entries


def _summary(path: Path, bundle: archive.Bundle) -> str:
    targets = Counter(entry.target for entry in bundle.entries)
    listed = ", ".join(f"{counted(count, 'kernel')} for {target}" for target, count in targets.items())
    return f"{path}: {listed}, {path.stat().st_size / BYTES_PER_MB:.1f} MB, made by flydsl {bundle.made_by}"


def _list(path: Path) -> int:
    bundle = archive.read(path)
    print(_summary(path, bundle))
    for name, value in bundle.request.items():
        if value:
            text = "; ".join(map(str, value)) if isinstance(value, list) else value
            print(f"{name}: {text}")
    kernels = Counter((entry.target, entry.name) for entry in bundle.entries)
    for (target, name), count in sorted(kernels.items()):
        print(f"{target:8}{count:4}  {name}")
    return 0


def _output(options: argparse.Namespace) -> Path:
    """It is checked before the build, which may take minutes."""
    output: Path | None = options.output or options.rebuild
    if output is None:
        raise ValueError("--output must name the bundle")
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ValueError(f"cannot write to {output}")
    if output != options.rebuild and not archive.is_replaceable(output):
        raise ValueError(f"{output} exists and is not a bundle: remove it, or name another file")
    return output


def _run(options: argparse.Namespace) -> int:
    if options.list:
        if any([options.subjects, options.output, options.target, options.tokens, options.rebuild]):
            raise ValueError("--list builds nothing, so it takes no other arguments")
        return _list(options.list)
    request = _request(options)
    output = _output(options)
    bundle = archive.Bundle(fly.__version__, request._asdict(), _compile(request))
    archive.write(output, bundle)
    print(_summary(output, bundle))
    return 0
