"""Reads the log of a kernel that prints or asserts. `flydsl.builtins.messages` has its layout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flydsl import dtypes
from flydsl.builtins.messages import FAILED, FIRST_RECORD, HEADING, LOG, USED
from flydsl.errors import KernelError
from flydsl.ir import Message
from flydsl.runtime.launch.devices import is_capturing

_CAPACITY = 1 << 21  # elements: twice the largest tile
_WORD_TYPES = {"bool": np.bool_, "uint": np.uint64, "int": np.int64}  # by a type's kind


class _Record(NamedTuple):
    block: tuple[int, ...]
    message: Message
    text: str


@contextlib.contextmanager
def logged(kernel: str, messages: Sequence[Message], device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
    """The further arguments of one launch. Leaving prints what the kernel printed, and raises if an assert failed."""
    if not messages:
        yield {}
        return
    if is_capturing(device):
        raise RuntimeError(
            f"{kernel} prints or asserts at run time, so its launch waits for it and cannot be captured in a "
            "graph: remove fly.print, and run `python -O` to leave assertions out"
        )
    log = torch.empty(_CAPACITY, dtype=torch.int64, device=device)
    log[:FIRST_RECORD] = 0
    try:
        yield {LOG: log}
    except KernelError:  # a failed assertion may be its cause
        _report(messages, log)
        raise
    _report(messages, log)


def _report(messages: Sequence[Message], log: torch.Tensor) -> None:
    header = log[:FIRST_RECORD].tolist()
    words = log[FIRST_RECORD : FIRST_RECORD + header[USED]].cpu().numpy()
    records = sorted(_records(messages, words), key=lambda record: record.block[::-1])  # by z, then y, then x
    for record in records:
        if not record.message.is_failure:
            print(f"block {record.block}: {record.text}".replace(" \n", "\n"))
    if header[USED] > len(words):
        print(f"(the rest is left out: a launch prints {_CAPACITY:,} numbers at most)")
    if header[FAILED]:
        first = next((record for record in records if record.message.is_failure), None)
        if first is None:
            raise KernelError("an assertion failed", messages[header[FAILED] - 1].location)
        detail = f": {first.text}" if first.text else ""
        raise KernelError(f"an assertion failed in block {first.block}{detail}", first.message.location)


def _records(messages: Sequence[Message], words: Any) -> Iterator[_Record]:
    start = 0
    while start + HEADING <= len(words) and 0 <= words[start] < len(messages):
        number, *block = words[start : start + HEADING].tolist()
        start += HEADING
        texts = []
        for part in messages[number].parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            type_name, shape = part
            end = start + math.prod(shape)
            if end > len(words):
                return
            texts.append(_tile_text(words[start:end].reshape(shape), dtypes.BY_NAME[type_name]))
            start = end
        yield _Record(tuple(block), messages[number], " ".join(texts))


def _tile_text(words: Any, dtype: dtypes.DType) -> str:
    """A float is logged as the bits of an f64 or an f32. A matrix starts on a line of its own."""
    if dtype is dtypes.f64:
        values = words.view(np.float64)
    elif dtype.is_float:
        values = words.astype(np.uint32).view(np.float32)
    else:
        values = words.astype(_WORD_TYPES[dtype.kind])
    return f"\n{values!s}" if values.ndim > 1 else str(values)
