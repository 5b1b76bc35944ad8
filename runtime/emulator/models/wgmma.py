"""What `wgmma` computes, from the PTX ISA's register fragments, matrix descriptors and canonical layouts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from flydsl.runtime.emulator.models.arithmetic import HALVES
from flydsl.runtime.emulator.models.waves import BYTES, accumulated, unpack
from flydsl.runtime.emulator.program import Instruction, Lanes

THREADS = 128
ROWS = 64
_TYPES: dict[str, Any] = {**HALVES, **BYTES, "f8e4m3fn": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}

Reader = Callable[[Lanes], Lanes]  # from offsets in shared memory to the 16 bytes at each


def swizzled(offsets: Lanes, width: int) -> Any:
    """Which 128 bytes an offset is in chooses how the 16-byte chunks of its row are exchanged."""
    return offsets ^ (offsets >> 7) % (width // 16) << 4


def _numbers(bits: Lanes, dtype: str) -> Lanes:
    """Of an f32, the unit reads as much as a tf32 has."""
    return unpack(bits.view(np.uint32), "tf32")[0] if dtype == "f32" else bits.view(_TYPES[dtype])


def _from_shared(descriptors: Lanes, rows: int, dtype: str, transposed: bool, read: Reader) -> Any:
    """[warpgroups, rows, depth]."""
    assert np.all(descriptors == descriptors[:, :1]), "a warpgroup's threads must agree on a descriptor"
    bits = descriptors[:, :1, None]
    start, leading, stride = ((bits >> shift & 0x3FFF).astype(np.int64) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[int(bits.flat[0] >> 62)]
    if transposed:  # a chunk is 8 rows at one depth
        depth, chunk = np.indices((16, rows // 8))
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = chunk * 16 % width + chunk * 16 // width * across + depth % 8 * width + depth // 8 * down
    else:  # a chunk is half of one row's depth
        row, chunk = np.indices((rows, 2))
        offsets = row % 8 * width + row // 8 * stride + chunk * (leading if width == 16 else 16)
    values = _numbers(read(swizzled(start + offsets, width)), dtype).reshape(len(bits), offsets.shape[1], -1)
    return (values.swapaxes(1, 2) if transposed else values).astype(np.float64)


def _from_registers(words: Sequence[Lanes], dtype: str) -> Any:
    """Word 2h + r of lane 4g + q in wave w holds row 16w + 8r + g, and quarter q of half h of its depth."""
    values = _numbers(np.stack(words, -1), dtype).reshape(len(words[0]), 4, 8, 4, 2, 2, -1)
    return values.transpose(0, 1, 5, 2, 4, 3, 6).reshape(len(values), ROWS, -1).astype(np.float64)


def multiply(op: Instruction, operands: Sequence[Lanes], read: Reader) -> Lanes:
    """The operands are [warpgroups, threads], and the result is [registers, warpgroups, threads]."""
    attrs = op.attrs
    count = 4 if op.name == "nv.wgmma_registers" else 1  # of A's operands
    columns = 2 * len(op.results)
    if count > 1:
        a = _from_registers(operands[:count], attrs["a"])
    else:
        a = _from_shared(operands[0], ROWS, attrs["a"], attrs["a_transposed"], read)
    b = _from_shared(operands[count], columns, attrs["b"], attrs["b_transposed"], read)
    # Register 4j + 2r + e of lane 4g + q in wave w holds row 16w + 8r + g and column 8j + 2q + e.
    product = (a @ b.swapaxes(1, 2)).reshape(len(a), 4, 2, 8, columns // 8, 4, 2)
    sums: Lanes = product.transpose(4, 2, 6, 0, 1, 3, 5).reshape(columns // 2, len(a), THREADS)
    starts = operands[count + 1 :]
    return accumulated(sums, np.stack(starts) if starts else np.zeros(1, op.types[0]))
