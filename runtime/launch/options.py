"""Checks the options of `fly.kernel`, and has advice for the keywords that are mistaken for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from flydsl.ir import Options
from flydsl.lowering.target import MAX_REGISTERS

_NAMES = [option.name for option in dataclasses.fields(Options)]
_WARP = 32
_MAX_BLOCKS_PER_SM = 32
_MIN_REGISTERS = 24
_MAX_NEIGHBOURS = 1 << 16
_CLUSTERS = (1, 2, 4, 8)

# For keywords that are given to a launch, or as options, out of Triton's habit.
HINTS = {
    "num_warps": "set the block's size with @fly.kernel(threads=N) or kernel.options(threads=N), at 32 to a warp",
    "num_stages": "each loop has its own, as in fly.range(n, stages=3)",
    "launch_cooperative_grid": "declare it with @fly.kernel(cooperative=True)",
    "num_ctas": "let neighbouring blocks share their loads with @fly.kernel(cluster=N)",
    "maxnreg": "limit the registers with @fly.kernel(max_registers=N)",
    **{name: f"write kernel.options({name}=...)[grid](...)" for name in _NAMES},
}


def check_names(given: Mapping[str, Any]) -> None:
    unknown = given.keys() - _NAMES
    if unknown:
        name = min(unknown)
        hint = HINTS.get(name, f"it has {', '.join(_NAMES)}")
        raise TypeError(f"a kernel has no option {name!r}: {hint}")


def check_options(options: Options) -> None:
    threads = options.threads
    if type(threads) is not int or threads < _WARP or threads % _WARP:
        raise ValueError(f"threads must be a positive multiple of {_WARP}, got {threads!r}")
    _check_optional("blocks_per_sm", options.blocks_per_sm, 1, _MAX_BLOCKS_PER_SM)
    _check_optional("max_registers", options.max_registers, _MIN_REGISTERS, MAX_REGISTERS)
    if options.max_registers and options.blocks_per_sm:
        raise ValueError("blocks_per_sm and max_registers both limit registers: give one of them")
    if type(options.cluster) is not int or options.cluster not in _CLUSTERS:
        raise ValueError(f"cluster must be one of {_CLUSTERS}, got {options.cluster!r}")
    if type(options.neighbours) is not int or not 1 <= options.neighbours <= _MAX_NEIGHBOURS:
        raise ValueError(f"neighbours must be an int from 1 to {_MAX_NEIGHBOURS}, got {options.neighbours!r}")
    if options.cluster > 1 and options.cooperative:
        raise ValueError("a cooperative kernel cannot have clusters, as fewer of its blocks might then be resident")
    for name in ("dependent_launch", "cooperative"):
        if type(value := getattr(options, name)) is not bool:
            raise TypeError(f"{name} must be True or False, got {value!r}")


def _check_optional(name: str, value: object, least: int, most: int) -> None:
    if value is None:
        return
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be None or an int from {least} to {most}, got {value!r}")
