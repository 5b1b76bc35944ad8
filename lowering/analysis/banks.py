"""What an access to shared memory costs."""

from __future__ import annotations

from typing import Any

import numpy as np

_BANKS = 32
_BANK_BYTES = 4
_VECTOR_BYTES = 16


def cycles(offsets: Any, bits: int, wave: int) -> float:
    """Roughly how long one wave keeps shared memory busy: its instructions, times the conflicts in the first.

    `offsets` counts elements of this many bits, and has the lanes on its first axis.
    """
    item_bytes = max(bits // 8, 1)
    addresses = np.asarray(offsets) * bits // 8
    addresses = addresses.reshape(wave if addresses.ndim else 1, -1)
    _, distinct = np.unique(addresses[0], return_index=True)
    addresses = addresses[:, distinct]
    width = _VECTOR_BYTES // item_bytes
    while width > 1 and not _are_vectors(addresses, width, item_bytes):
        width //= 2
    instructions = addresses.shape[1] / width
    return float(instructions * (_conflicts(addresses[:, 0], width * item_bytes) + 1))


def _are_vectors(addresses: Any, width: int, item_bytes: int) -> bool:
    if addresses.shape[1] % width:
        return False
    firsts = addresses[:, ::width]
    lasts = addresses[:, width - 1 :: width]
    return not np.any(firsts % (width * item_bytes)) and bool(np.all(lasts - firsts == (width - 1) * item_bytes))


def _conflicts(addresses: Any, vector_bytes: int) -> int:
    """The hardware serves as many lanes at a time as would fill the banks once."""
    words = max(vector_bytes // _BANK_BYTES, 1)
    vectors = addresses // _BANK_BYTES // words
    phases = np.array_split(vectors, max(len(addresses) * words // _BANKS, 1))
    return int(sum(np.bincount(np.unique(phase) % (_BANKS // words)).max() for phase in phases))
