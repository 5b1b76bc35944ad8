"""Finds a launch's kernel in the bundles that FLYDSL_BUNDLES lists. A process reads each once."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flydsl.errors import ToolchainError
from flydsl.ir import Options
from flydsl.lowering.target import Target
from flydsl.runtime import settings
from flydsl.runtime.bundles import archive
from flydsl.runtime.bundles.entries import Assumption, Entry, assumptions, holds
from flydsl.runtime.bundles.fingerprint import VERSION, fingerprint, name_of
from flydsl.runtime.calls.arguments import constants_of
from flydsl.tracing.trace import Kind, ScalarKind, TensorKind

opened = functools.cache(archive.read)


class _Absent(Exception):
    """The bundles were not built for this call."""


class _Mismatched(_Absent):
    """They were, but for another GPU or from other source."""


def find(function: Callable[..., Any], options: Options, kinds: Mapping[str, Kind], target: Target) -> Entry | None:
    """None if the kernel is to be compiled instead, which under FLYDSL_RUN_ONLY is an error."""
    paths = settings.bundles()
    name = name_of(function)
    try:
        entries = _for_target([entry for path in paths for entry in opened(path).entries], name, target)
        entries = _for_call(entries, options, assumptions(kinds))
        source = functools.cache(functools.partial(fingerprint, [function, *constants_of(kinds)]))
        newest_first = sorted(entries, key=lambda entry: -entry.version)
        if found := next((entry for entry in newest_first if entry.source == source(entry.version)), None):
            if found.source != source(VERSION):
                _warn_of_blind_spot(paths, name)
            settings.log_detail(f"found {name} for {target.name} in a bundle")
            return found
        raise _Mismatched(
            "its source, or a helper or value that it reads, has changed since the build: "
            "`flydsl build --rebuild BUNDLE` builds it again"
        )
    except _Absent as reason:
        message = f"{_title(paths)} cannot serve {name} on {target.name}: {reason}"
        if settings.run_only():
            raise ToolchainError(f"FLYDSL_RUN_ONLY is set, and {message}") from None
        if isinstance(reason, _Mismatched):
            warnings.warn(f"{message}. It is compiled instead", RuntimeWarning, stacklevel=1)
        settings.log(message)
    return None


def _warn_of_blind_spot(paths: Sequence[Path], name: str) -> None:
    warnings.warn(
        f"{name} reads something that an earlier release did not record in {_title(paths)}, such as a submodule's "
        "attribute, so a change to that would go unnoticed: `flydsl build --rebuild BUNDLE` records it",
        RuntimeWarning,
        stacklevel=1,
    )


def _title(paths: Sequence[Path]) -> str:
    return f"the bundle{'s' * (len(paths) > 1)} {', '.join(map(str, paths))}"


def _for_target(entries: list[Entry], name: str, target: Target) -> list[Entry]:
    if not (entries := [entry for entry in entries if entry.name == name]):
        raise _Absent("the kernel was not built")
    built = sorted({entry.target for entry in entries})
    if not (entries := [entry for entry in entries if entry.target == target.name]):
        raise _Mismatched(f"it was built for {', '.join(built)}")
    lacking = min((sorted(entry.features - target.features) for entry in entries), key=len)
    if lacking:
        raise _Mismatched(
            f"it was built with {', '.join(lacking)}, which this GPU lacks or FLYDSL_DISABLE names: "
            f"build it with FLYDSL_DISABLE={','.join(lacking)}"
        )
    return [entry for entry in entries if entry.features <= target.features]


def _for_call(entries: list[Entry], options: Options, actual: Mapping[str, Assumption]) -> list[Entry]:
    """Those that may run it, the closest first."""

    def faults(entry: Entry) -> list[str]:
        found = [] if entry.options == options else [f"the options are {options}, not {entry.options}"]
        if list(entry.arguments) != list(actual):
            return [*found, f"the parameters are {', '.join(actual)}, not {', '.join(entry.arguments)}"]
        wrong = (name for name in actual if not holds(entry.arguments[name], actual[name]))
        return found + [f"{name} is {_describe(name, actual[name], entry.arguments[name])}" for name in wrong]

    def distance(entry: Entry) -> tuple[int, int]:
        return sum(entry.arguments[name] != actual[name] for name in actual), -len(entry.features)

    if not (serving := [entry for entry in entries if not faults(entry)]):
        fewest = min(map(faults, entries), key=len)
        raise _Absent(f"it was not built for this call, in which {'; '.join(fewest)}")
    return sorted(serving, key=distance)


def _facts(name: str, assumed: Assumption) -> list[str]:
    if isinstance(assumed, ScalarKind):
        return [f"a scalar of {assumed.passed_as}", f"a multiple of {assumed.divisor}"]
    if not isinstance(assumed, TensorKind):
        return [assumed]
    strides = ("1" if divisor is None else f"{divisor}n" for divisor in assumed.stride_divisors)
    return [
        f"a {len(assumed.size_divisors)}-D tensor of {assumed.dtype}",
        "apart from the others" if assumed.aliases == name else f"at {assumed.aliases}'s address",
        "aligned to 16 bytes" if assumed.aligned else "unaligned",
        "under 2 GB" if assumed.small else "over 2 GB",
        f"of strides [{', '.join(strides)}]",
        f"of sizes [{', '.join(f'{divisor}n' for divisor in assumed.size_divisors)}]",
    ]


def _describe(name: str, actual: Assumption, assumed: Assumption) -> str:
    return next(f"{a}, not {b}" for a, b in zip(_facts(name, actual), _facts(name, assumed)) if a != b)
