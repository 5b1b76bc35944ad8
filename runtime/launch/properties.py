"""`fly.properties`: what host code may know of a GPU, to size a grid or to choose a tiling."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

from flydsl import dtypes
from flydsl.lowering.target import Target
from flydsl.lowering.vendors import targets
from flydsl.runtime.calls.torch_hooks import constant_in_graphs
from flydsl.runtime.launch.devices import open_device, with_index


@dataclass(frozen=True)
class Properties:
    """What `fly.properties` returns."""

    target: str
    wave: int  # its lanes
    shared_bytes: int  # that one block may have
    features: frozenset[str]  # those of the hardware, whatever FLYDSL_DISABLE rolls back
    native_fp8: torch.dtype  # of the two e4m3 formats, the one to store weights in
    native_bf16: bool  # whether the matrix units take it
    multiprocessors: int


_of_devices: dict[tuple[torch.device, str], Properties] = {}  # by the device, and the target that it runs as


def properties(where: torch.device | str = "cpu") -> Properties:
    """Of a torch device, or of a target by its name. A name, or the emulator, stands for the target's usual card."""
    if torch.compiler.is_dynamo_compiling():
        target, wave, shared_bytes, features, *rest = _as_constants(where)
        return Properties(target, wave, shared_bytes, frozenset(features), *rest)
    return _look_up(where)


def _look_up(where: torch.device | str) -> Properties:
    if isinstance(where, str) and where in targets():
        return _of_usual_card(where)
    device = with_index(where if isinstance(where, torch.device) else _device_named(where))
    target = open_device(device).target()
    key = device, target.name
    if key not in _of_devices:
        _of_devices[key] = _describe(target, _multiprocessors(device, target))
    return _of_devices[key]


@constant_in_graphs  # as a question to the driver cannot be traced
def _as_constants(where: torch.device | str) -> tuple[Any, ...]:
    """The fields, with the features as a tuple: `torch.compile` cannot look into a set that it is given this way."""
    fields = dataclasses.astuple(_look_up(where))
    return tuple(tuple(field) if isinstance(field, frozenset) else field for field in fields)


def _device_named(name: str) -> torch.device:
    if not isinstance(name, str):
        raise TypeError(f"fly.properties takes a torch.device or a name, got {type(name).__name__}")
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(f"{name!r} is neither a torch device nor one of the targets {', '.join(targets())}") from None


@functools.cache
def _of_usual_card(name: str) -> Properties:
    target = targets()[name]
    return _describe(target, target.multiprocessors)


def _multiprocessors(device: torch.device, target: Target) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).multi_processor_count)
    return target.multiprocessors


def _describe(target: Target, multiprocessors: int) -> Properties:
    multiplied = {instruction.dtype for instruction in target.matrix_instructions}
    return Properties(
        target=target.name,
        wave=target.wave,
        shared_bytes=target.shared_bytes,
        features=target.features,
        native_fp8=torch.float8_e4m3fnuz if dtypes.f8e4m3fnuz in multiplied else torch.float8_e4m3fn,
        native_bf16=dtypes.bf16 in multiplied,
        multiprocessors=multiprocessors,
    )
