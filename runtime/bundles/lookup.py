"""Finds a launch's kernel in the bundles that FLYDSL_BUNDLES lists. A process reads each once."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from flydsl.errors import ToolchainError
from flydsl.ir import Options
from flydsl.lowering.target import Target
from flydsl.objects.anatomy import is_shipped
from flydsl.runtime import settings
from flydsl.runtime.bundles import archive
from flydsl.runtime.bundles.entries import Assumption, Entry, assumptions, holds
from flydsl.runtime.bundles.fingerprint import VERSION, fingerprint, name_of
from flydsl.runtime.calls.arguments import constants_of
from flydsl.tracing.trace import Kind, ScalarKind, TensorKind

opened = functools.cache(archive.read)

_REBUILD = "`flydsl build --rebuild BUNDLE`"


class _Absent(Exception):
    """The bundles were not built for this call."""


class _Mismatched(_Absent):
    """They were, but for another GPU or from other source."""


def find(function: Callable[..., Any], options: Options, kinds: Mapping[str, Kind], target: Target) -> Entry | None:
    """None if the kernel is to be compiled instead, which under FLYDSL_RUN_ONLY is an error."""
    paths = settings.bundles()
    name = name_of(function)
    entries = [entry for path in paths for entry in opened(path).entries]
    source = functools.cache(functools.partial(fingerprint, [function, *constants_of(kinds)]))  # takes a version
    try:
        entries = _of_kernel(entries, name)
        entries = _for_target(entries, target)
        entries = _for_call(entries, options, assumptions(kinds))
        found = _with_source(entries, source)
    except _Absent as reason:
        message = f"{_title(paths)} cannot serve {name} on {target.name}: {reason}"
        if is_shipped(function.__module__) and not isinstance(reason, _Mismatched):
            # The shipped kernels' names and parameters are not public, so any release may change them.
            message += f". If an earlier release built this operator, {_REBUILD} builds it again"
        if settings.run_only():
            raise ToolchainError(f"FLYDSL_RUN_ONLY is set, and {message}") from None
        if isinstance(reason, _Mismatched):
            warnings.warn(f"{message}. It is compiled instead", RuntimeWarning, stacklevel=1)
        settings.log(message)
        return None
    if found.source != source(VERSION):
        _warn_of_blind_spot(paths, name)
    settings.log_detail(f"found {name} for {target.name} in a bundle")
    return found


def _warn_of_blind_spot(paths: Sequence[Path], name: str) -> None:
    warnings.warn(
        f"{name} reads something that an earlier release did not record in {_title(paths)}, such as a submodule's "
        f"attribute, so a change to that would go unnoticed: {_REBUILD} records it",
        RuntimeWarning,
        stacklevel=1,
    )


def _title(paths: Sequence[Path]) -> str:
    noun = "bundles" if len(paths) > 1 else "bundle"
    return f"the {noun} {', '.join(map(str, paths))}"


def _of_kernel(entries: list[Entry], name: str) -> list[Entry]:
    found = [entry for entry in entries if entry.name == name]
    if not found:
        raise _Absent("the kernel was not built")
    return found


def _for_target(entries: list[Entry], target: Target) -> list[Entry]:
    found = [entry for entry in entries if entry.target == target.name]
    if not found:
        built = sorted({entry.target for entry in entries})
        raise _Mismatched(f"it was built for {', '.join(built)}")
    lacking = min((sorted(entry.features - target.features) for entry in found), key=len)
    if lacking:
        implied = {one for one, other in target.needs if other in lacking}
        raise _Mismatched(
            f"it was built with {', '.join(lacking)}, which this GPU lacks or FLYDSL_DISABLE names: "
            f"build it with FLYDSL_DISABLE={','.join(sorted({*lacking} - implied))}"
        )
    return [entry for entry in found if entry.features <= target.features]


def _for_call(entries: list[Entry], options: Options, actual: Mapping[str, Assumption]) -> list[Entry]:
    """Those that may run it, the closest first."""

    def distance(entry: Entry) -> tuple[int, int]:
        differences = sum(entry.arguments[name] != actual[name] for name in actual)
        return differences, -len(entry.features)

    faults = [_faults(entry, options, actual) for entry in entries]
    serving = [entry for entry, own in zip(entries, faults) if not own]
    if not serving:
        fewest = min(faults, key=len)
        raise _Absent(f"it was not built for this call, in which {'; '.join(fewest)}")
    return sorted(serving, key=distance)


def _faults(entry: Entry, options: Options, actual: Mapping[str, Assumption]) -> list[str]:
    """Each way in which a call is not what the entry assumes."""
    faults = []
    if entry.options != options:
        faults.append(f"the options are {options}, not {entry.options}")
    if list(entry.arguments) != list(actual):
        faults.append(f"the parameters are {', '.join(actual)}, not {', '.join(entry.arguments)}")
        return faults
    for name, assumed in entry.arguments.items():
        if not holds(assumed, actual[name]):
            faults.append(f"{name} is {_describe(name, actual[name], assumed)}")
    return faults


def _with_source(entries: list[Entry], source: Callable[[int], str]) -> Entry:
    """The first that was built from the kernel as it is now. A newer version's fingerprint vouches for more."""
    for entry in sorted(entries, key=lambda entry: -entry.version):
        if entry.source == source(entry.version):
            return entry
    raise _Mismatched(
        f"its source, or a helper or value that it reads, has changed since the build: {_REBUILD} builds it again"
    )


def _facts(name: str, assumed: Assumption) -> list[str]:
    if isinstance(assumed, ScalarKind):
        return [f"a scalar of {assumed.passed_as}", f"a multiple of {assumed.divisor}"]
    if not isinstance(assumed, TensorKind):
        return [assumed]
    strides = ("1" if divisor is None else f"{divisor}n" for divisor in assumed.stride_divisors)
    sizes = (f"{divisor}n" for divisor in assumed.size_divisors)
    return [
        f"a {len(assumed.size_divisors)}-D tensor of {assumed.dtype}",
        "apart from the others" if assumed.aliases == name else f"at {assumed.aliases}'s address",
        "aligned to 16 bytes" if assumed.aligned else "unaligned",
        "short in every axis" if assumed.short_axes else "very long in an axis",
        "under 2 GB" if assumed.small else "over 2 GB",
        f"of strides [{', '.join(strides)}]",
        f"of sizes [{', '.join(sizes)}]",
    ]


def _describe(name: str, actual: Assumption, assumed: Assumption) -> str:
    """The first fact in which they differ, leaving out those in which the entry merely assumes less."""
    if isinstance(actual, TensorKind) and isinstance(assumed, TensorKind):
        strides_hold = holds(assumed, dataclasses.replace(assumed, stride_divisors=actual.stride_divisors))
        actual = dataclasses.replace(
            actual,
            stride_divisors=assumed.stride_divisors if strides_hold else actual.stride_divisors,
            aligned=actual.aligned and assumed.aligned,
            small=actual.small and assumed.small,
            short_axes=actual.short_axes if assumed.relies_on_short_axes else assumed.short_axes,
        )
    facts = zip(_facts(name, actual), _facts(name, assumed))
    return next(f"{true}, not {needed}" for true, needed in facts if true != needed)
