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

_CAPACITY = 1 << 21  # elements: twice the largest tile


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
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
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
    records = sorted(_records(messages, words), key=lambda record: record.block[::-1])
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
        start = start + HEADING
        texts = []
        for part in messages[number].parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            dtype = dtypes.BY_NAME[part[0]]
            shape = part[1]
            bits = words[start : start + math.prod(shape)]
            start = start + math.prod(shape)
            if start > len(words):
                return
            kind = {"float": np.uint32, "bool": np.bool_, "uint": np.uint64, "int": np.int64}[dtype.kind]
            values = bits.astype(kind).view(np.float32 if dtype.is_float else kind).reshape(shape)
            texts.append("\n" * (len(shape) > 1) + str(values))
        yield _Record(tuple(block), messages[number], " ".join(texts))
