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
from flydsl.errors import ToolchainError
from flydsl.runtime import settings
from flydsl.runtime.files import locked_for_writing
from flydsl.runtime.launch.devices import target_of
from flydsl.runtime.tuning import catalogue, tables, tuner
from flydsl.runtime.tuning.checks import operator_named
from flydsl.runtime.tuning.dispatch import OPERATORS, device_name
from flydsl.runtime.tuning.journal import Journal, Outcome
from flydsl.runtime.tuning.spelling import find_operator, spell
from flydsl.runtime.tuning.trial import Trial, cold_copies
from flydsl.runtime.tuning.variants import Key

_RESTARTS = "FLYDSL_TUNE_RESTARTS"  # counts the new processes that faults on the GPU have needed
_MAX_RESTARTS = 32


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
    parser.set_defaults(run=run_tune)


def _jobs(options: argparse.Namespace) -> list[Job]:
    operator = options.operator and operator_named(options.operator)
    if options.shape is not None:
        if not operator or not options.tokens:
            raise ValueError("--shape needs an operator and --tokens")
        jobs = [Job(operator, parse_shape(operator, options.shape), 1, "")]
    elif options.model is not None:
        jobs = model_jobs(options.model)
    else:
        jobs, skipped = file_jobs(options.shapes)
        for reason, count in skipped.items():
            print(f"skipping {count} row{'s' * (count > 1)}: {reason}", file=sys.stderr)
    distinct: dict[object, Job] = {}
    for job in jobs:
        for tokens in (options.tokens or [job.tokens]) if operator in (None, job.operator) else []:
            tag = job.tag if options.tag is None else options.tag
            distinct.setdefault((job.operator, job.shape, tokens), job._replace(tokens=tokens, tag=tag))
    if not distinct:
        raise ValueError("there is nothing to tune")
    for job in distinct.values():
        if not job.operator.example or not job.operator.reference:
            raise ValueError(f"{job.operator.name} cannot be tuned from here: it needs an `example` and a `reference`")
    return list(distinct.values())


def _title(job: Job) -> str:
    return f"{job.operator.name} tokens={job.tokens} {spell(job.shape)}"


def _show(prefix: str, done: int, total: int, candidate: str, outcome: Outcome) -> None:
    clear = "\r\x1b[K" * sys.stderr.isatty()
    if outcome.failure:
        print(f"{clear}{prefix} passing over {candidate}: {outcome.failure}", file=sys.stderr)
    elif clear:
        print(
            f"{clear}{prefix} candidate {done} of {total}",
            end=clear if done == total else "",
            file=sys.stderr,
            flush=True,
        )


def gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ToolchainError("tuning measures times, and so needs a GPU; --list shows what would be tuned")
    return torch.device("cuda", torch.cuda.current_device())


def run_tune(options: argparse.Namespace) -> int:
    jobs = _jobs(options)
    if options.list:
        print(*(" | ".join(filter(None, [_title(job), job.tag])) for job in jobs), sep="\n")
        return 0
    device = gpu()
    output = options.output or catalogue.destination()
    failures = 0
    if output.is_dir():
        raise ValueError(f"--output must name a file, and {output} is a folder")
    with locked_for_writing(output):  # so that a table which cannot take the rows costs no measuring
        pass
    known = tables.read_table(output)
    # With --again the table cannot say how far an interrupted run got.
    finished = Journal(str(output.resolve()), *map(_title, jobs))
    for number, job in enumerate(jobs, 1):
        prefix = f"[{number}/{len(jobs)}]"
        key = Key(target_of(device), job.shape, job.tokens)
        is_known = _has_row(known, job.operator.name, device_name(device), key)
        if is_known and (not options.again or _title(job) in finished.outcomes):
            print(f"{prefix} {_title(job)}: already in the table")
        elif _tune_one(job, key, device, output, prefix):
            finished.finish(_title(job), Outcome())
        else:
            failures += 1
    finished.discard()
    is_read = any(
        output.resolve() == path.resolve() or output.resolve().parent == path.resolve() for path in settings.tables()
    )
    print(f"the rows are in {output}{'' if is_read else ': name it in FLYDSL_TABLES to use them'}")
    return 1 if failures else 0


def _has_row(rows: Sequence[tables.Row], operator: str, device: str, key: Key) -> bool:
    alike = (row for row in rows if row.nearest(key.tokens).key == key and row.device.lower() == device.lower())
    return any(find_operator(row.operator, OPERATORS) == operator for row in alike)


def _tune_one(job: Job, key: Key, device: torch.device, output: Path, prefix: str) -> bool:
    assert job.operator.example
    try:
        fields = job.operator.fields.arguments(dict(job.shape))
        sets = [(tuple(args), {}) for args in job.operator.example(device, job.tokens, **fields)]  # type: ignore[var-annotated]
        with torch.no_grad():
            trial = Trial(job.operator, device, sets if sets[1:] else cold_copies(sets[0]))
        report = functools.partial(_show, prefix)
        save = functools.partial(tables.write_row, output)
        row = tuner.tune(trial, key, report, save, job.tag)
    except tuner.DeviceLost as error:
        if (restarts := int(os.environ.get(_RESTARTS, 0))) == _MAX_RESTARTS:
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
