"""Warns of an op whose kernel writes an input that its signature does not mark `mut`.

A warm launch does not know what its kernel writes. So an op's first calls are watched, and their launches take the slow
path. It is a warning because such an op does run, and is right until torch relies on the signature.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.tensors import span_bytes


@dataclass(frozen=True)
class OpCall:
    name: str
    read_only: Mapping[str, torch.Tensor]
    mutable: Collection[torch.Tensor]  # which may share memory with the others, as when `out` is `x`
    warning: str | None = None  # its end, for a call that has no signature to mend


_watched: ContextVar[tuple[OpCall, ...]] = ContextVar("watched", default=())  # several, if one op calls another


def can_watch() -> bool:
    """Not while launches are left out."""
    notes = dry_run.current.get()
    return notes is None or notes.may_tune


@contextlib.contextmanager
def watching(call: OpCall) -> Iterator[None]:
    token = _watched.set((*_watched.get(), call))
    try:
        with dry_run.using(dry_run.current.get() or dry_run.Notes(_launch_slowly, may_tune=True)):
            yield  # a tape's launches take the slow path as it is
    finally:
        _watched.reset(token)


def _launch_slowly(kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
    with dry_run.always_run():  # so that it leaves a plan for the next launch
        kernel._launch_slowly(grid, arguments)


def report(kernel: str, written: Collection[str], arguments: Mapping[str, Any]) -> None:
    """For a launch that is about to write the named arguments."""
    for call in _watched.get():
        for parameter, value in arguments.items():
            name = _read_only_input(call, value) if parameter in written else None
            if name:
                message = f"{call.name}: the kernel {kernel} writes to {_mistake(call, name, parameter)}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)


def _mistake(call: OpCall, name: str, parameter: str) -> str:
    if call.warning:
        return f"its argument {parameter}, {call.warning}"
    whole = name.partition("[")[0]  # the list, for one of its members
    return (
        f"the input {name}, as its argument {parameter}. "
        f"Write 'mut {whole}' in the op's signature, or torch.compile and autograd will miss the change"
    )


def _read_only_input(call: OpCall, written: torch.Tensor) -> str | None:
    if any(_is_within(written, tensor) for tensor in call.mutable):
        return None
    return next((name for name, tensor in call.read_only.items() if _is_within(written, tensor)), None)


def _is_within(part: torch.Tensor, whole: torch.Tensor) -> bool:
    """Slices of one matrix's columns overlap as stretches of memory, but neither is within the other."""
    if part.device != whole.device or whole.layout != torch.strided or not part.numel():
        return False
    offset = part.data_ptr() - whole.data_ptr()
    return 0 <= offset <= span_bytes(whole) - span_bytes(part)
