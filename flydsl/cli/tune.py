"""`flydsl tune`."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from flydsl.cli.options import Commands, add_imports, add_tokens
from flydsl.cli.shapes import Job, file_jobs, model_jobs, parse_shape
from flydsl.cli.wording import counted
from flydsl.errors import ToolchainError
from flydsl.runtime import settings
from flydsl.runtime.files import locked_for_writing
from flydsl.runtime.launch.devices import target_of
from flydsl.runtime.tuning import catalogue, tables, tuner
from flydsl.runtime.tuning.checks import operator_named
from flydsl.runtime.tuning.copies import cold_copies
from flydsl.runtime.tuning.dispatch import OPERATORS, Arguments, Tuned, device_name
from flydsl.runtime.tuning.journal import Journal, Outcome
from flydsl.runtime.tuning.spelling import find_operator, spell
from flydsl.runtime.tuning.trial import Trial
from flydsl.runtime.tuning.variants import Key

_RESTARTS = "FLYDSL_TUNE_RESTARTS"  # counts the new processes that faults on the GPU have needed
_MAX_RESTARTS = 32
_CLEAR_LINE = "\r\x1b[K"


def register(commands: Commands) -> None:
    parser = commands.add_parser("tune", help="measure variants, and record the fastest in a table")
    parser.add_argument("operator", nargs="?", help="by default, every one that the model or the file names")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="TAG", help="a model's shapes and token counts, such as minimax_m2.5")
    source.add_argument(
        "--shapes", type=Path, metavar="FILE", help="a table, a list of shapes, or a tuned_fmoe.csv of aiter's"
    )
    source.add_argument("--shape", metavar="'NAME=VALUE ...'", help="one shape, with --tokens")
    parser.add_argument("--tag", help="for the rows; by default the model's, or the file's own")
    parser.add_argument("--output", type=Path, metavar="FILE", help="by default, the first of FLYDSL_TABLES")
    parser.add_argument("--again", action="store_true", help="also measure the rows that the table has")
    parser.add_argument("--list", action="store_true", help="only list what would be tuned; needs no GPU")
    add_tokens(parser)
    add_imports(parser)
    parser.set_defaults(run=_run)


def _listed_jobs(options: argparse.Namespace, operator: Tuned | None) -> list[Job]:
    """Those of the shape, the model or the file."""
    if options.shape is not None:
        if not operator or not options.tokens:
            raise ValueError("--shape needs an operator and --tokens")
        return [Job(operator, parse_shape(operator, options.shape), tokens=1, tag="")]
    if options.model is not None:
        return model_jobs(options.model)
    jobs, skipped = file_jobs(options.shapes)
    for reason, count in skipped.items():
        print(f"skipping {counted(count, 'row')}: {reason}", file=sys.stderr)
    return jobs


def _jobs(options: argparse.Namespace) -> list[Job]:
    """With the operator, the token counts and the tag that the command gives in place of their own."""
    operator = operator_named(options.operator) if options.operator else None
    distinct: dict[object, Job] = {}
    for job in _listed_jobs(options, operator):
        if operator not in (None, job.operator):
            continue
        if not job.operator.example or not job.operator.reference:
            raise ValueError(f"{job.operator.name} cannot be tuned from here: it needs an `example` and a `reference`")
        tag = job.tag if options.tag is None else options.tag
        for tokens in options.tokens or [job.tokens]:
            distinct.setdefault((job.operator, job.shape, tokens), job._replace(tokens=tokens, tag=tag))
    if not distinct:
        raise ValueError("there is nothing to tune")
    return list(distinct.values())


def _title(job: Job) -> str:
    return f"{job.operator.name} tokens={job.tokens} {spell(job.shape)}"


def _show(prefix: str, progress: tuner.Progress) -> None:
    """Failures stay on the screen. A terminal also gets a count, on one line that is rewritten."""
    is_terminal = sys.stderr.isatty()
    clear = _CLEAR_LINE if is_terminal else ""
    if progress.outcome.failure:
        print(f"{clear}{prefix} passing over {progress.candidate}: {progress.outcome.failure}", file=sys.stderr)
    elif is_terminal:
        end = clear if progress.done == progress.total else ""
        print(f"{clear}{prefix} candidate {progress.done} of {progress.total}", end=end, file=sys.stderr, flush=True)


def gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ToolchainError("tuning measures times, and so needs a GPU; --list shows what would be tuned")
    return torch.device("cuda", torch.cuda.current_device())


def _run(options: argparse.Namespace) -> int:
    jobs = _jobs(options)
    if options.list:
        for job in jobs:
            print(f"{_title(job)} | {job.tag}" if job.tag else _title(job))
        return 0
    device = gpu()
    output = _output(options)
    known = tables.read_table(output)
    # With --again the table cannot say how far an interrupted run got.
    finished = Journal(str(output.resolve()), *map(_title, jobs))
    failures = 0
    for number, job in enumerate(jobs, 1):
        prefix = f"[{number}/{len(jobs)}]"
        is_asked_again = options.again and _title(job) not in finished.outcomes
        if _has_row(known, job, device) and not is_asked_again:
            print(f"{prefix} {_title(job)}: already in the table")
        elif _tune_one(job, device, output, prefix):
            finished.finish(_title(job), Outcome())
        else:
            failures += 1
    finished.discard()
    advice = "" if _is_among_the_tables(output) else ": name it in FLYDSL_TABLES to use them"
    print(f"the rows are in {output}{advice}")
    return 1 if failures else 0


def _output(options: argparse.Namespace) -> Path:
    """It is tried first, so that a table which cannot take the rows costs no measuring."""
    output: Path = options.output or catalogue.destination()
    if output.is_dir():
        raise ValueError(f"--output must name a file, and {output} is a folder")
    with locked_for_writing(output):
        return output


def _is_among_the_tables(path: Path) -> bool:
    path = path.resolve()
    return any(table.resolve() in (path, path.parent) for table in settings.tables())


def _key(job: Job, device: torch.device) -> Key:
    return Key(target_of(device), job.shape, job.tokens)


def _has_row(rows: Sequence[tables.Row], job: Job, device: torch.device) -> bool:
    key = _key(job, device)
    name = device_name(device)
    alike = (row for row in rows if row.nearest(job.tokens).key == key and row.is_for(name))
    return any(find_operator(row.operator, OPERATORS) == job.operator.name for row in alike)


def _trial(job: Job, device: torch.device) -> Trial:
    assert job.operator.example
    fields = job.operator.fields.arguments(dict(job.shape))
    sets = [Arguments(tuple(args), {}) for args in job.operator.example(device, job.tokens, **fields)]
    with torch.no_grad():
        return Trial(job.operator, device, sets if len(sets) > 1 else cold_copies(sets[0]))


def _tune_one(job: Job, device: torch.device, output: Path, prefix: str) -> bool:
    """Returns whether it wrote the row."""
    report = functools.partial(_show, prefix)
    save = functools.partial(tables.write_row, output)
    try:
        row = tuner.tune(_trial(job, device), _key(job, device), report, save, job.tag)
    except tuner.DeviceLost as error:
        restarts = int(os.environ.get(_RESTARTS, 0))
        if restarts == _MAX_RESTARTS:
            raise
        print(f"{prefix} {error}: going on in a new process", file=sys.stderr)
        sys.stdout.flush()
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _RESTARTS: str(restarts + 1)})
    except (ValueError, TypeError, torch.OutOfMemoryError) as error:
        print(f"{prefix} {_title(job)}: {error}", file=sys.stderr)
        return False
    fallback = f"{row.fallback_us:.2f} µs" if row.fallback_us else "failed"
    print(f"{prefix} {_title(job)}: {spell(row.variants)}, {row.us:.2f} µs, fallback {fallback}", flush=True)
    return True
