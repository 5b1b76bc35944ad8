"""The environment variables."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from flydsl.frames import PACKAGE
from flydsl.lowering.target import Target
from flydsl.lowering.vendors import target_named, targets

_logger = logging.getLogger(PACKAGE)

# What FLYDSL_DISABLE takes, besides the targets' features. Each `fly.Variant` adds its own; those of the shipped
# operators are listed, as a process that shares their environment need not import them.
fast_paths = {
    "atomic_reduction",
    "direct_experts",
    "direct_order",
    "fused_kv_insert",
    "fused_latent",
    "fused_route_sort",
    "qk_d_split",
    "split_attention",
    "tuning_tables",
}


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _paths(name: str) -> list[Path]:
    return [_path(part) for part in os.environ.get(name, "").split(os.pathsep) if part]


def cache_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "flydsl")
    return _path(os.environ.get("FLYDSL_CACHE_DIR") or default)


def dump_folder() -> Path | None:
    folder = os.environ.get("FLYDSL_DUMP_DIR")
    return _path(folder) if folder else None


def chosen_target() -> Target | None:
    name = os.environ.get("FLYDSL_TARGET")
    return target_named(name, "FLYDSL_TARGET") if name else None


def run_only() -> bool:
    return _flag("FLYDSL_RUN_ONLY")


def disabled() -> list[str]:
    return list(_names(os.environ.get("FLYDSL_DISABLE", "")))


@functools.cache
def _names(text: str) -> list[str]:
    """A mistake costs one warning. An error would stop a server that someone is trying to rescue."""
    names = text.lower().replace(",", " ").split()
    if problem := misnamed(names):
        warnings.warn(problem, RuntimeWarning, stacklevel=1)
    return names


def misnamed(names: list[str]) -> str | None:
    """What is wrong with these names for FLYDSL_DISABLE, if anything."""
    features = {feature for target in targets().values() for feature in target.features}
    known = sorted(fast_paths | features)
    unknown = [name for name in names if name not in known]
    if not unknown:
        return None
    return f"FLYDSL_DISABLE names {', '.join(unknown)}, which rolls nothing back: the names are {', '.join(known)}"


def tables() -> list[Path]:
    """The user's tuning tables, or folders of them. The first takes new measurements."""
    default = os.path.join(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "flydsl", "tuned.csv")
    return _paths("FLYDSL_TABLES") or [_path(default)]


def bundles() -> list[Path]:
    return _paths("FLYDSL_BUNDLES")


@contextlib.contextmanager
def overridden(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


# What the code from `readings` needs among its globals.
READING_SCOPE = {"_fly_variable": os.environ._data.get}  # type: ignore[attr-defined]


def readings(names: Sequence[str]) -> str:
    """Code that reads the variables, in `READING_SCOPE`. `os.environ.get` takes a microsecond for each."""
    return ", ".join(f"_fly_variable({os.fsencode(name)!r})" for name in names)


# These might give a call other variants. `dispatch_state()` gives their values, quickly enough for every call.
DISPATCH_VARIABLES = "FLYDSL_DISABLE", "FLYDSL_TABLES", "FLYDSL_TARGET"
dispatch_state: Callable[[], object] = eval(f"lambda: ({readings(DISPATCH_VARIABLES)})", dict(READING_SCOPE))


def log_detail(message: str) -> None:
    _logger.debug(message)


def log(message: str) -> None:
    _logger.info(message)
    if _flag("FLYDSL_LOG"):
        print(f"flydsl: {message}", file=sys.stderr)
