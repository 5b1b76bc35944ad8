"""Moves 4-bit weights and their scales between a checkpoint's layout and the kernels', in both directions.

Everything here takes and gives bytes or scales [experts, rows, columns].
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from flydsl.kernels.formats import catalogue, e8m0
from flydsl.kernels.formats.preshuffled import BAND, HALF_GROUPS, INTERLEAVED, PAIR, PATCH_GROUPS, RUN_BYTES

_CHUNK_BYTES = 64 << 20  # of weights that are moved at once
_SAMPLE_BYTES = 509  # of a matrix, by which it is known again
_LEAST_VARIETY = 4  # a sample with fewer different bytes could be that of many matrices

_repacked: set[int] = set()  # the samples of every matrix that this process has repacked, hashed


def _permuted(x: torch.Tensor, digits: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    """Each expert's elements, read as an array of these sizes, with its axes put in another order."""
    return x.reshape(len(x), *digits).permute(0, *(1 + axis for axis in order)).reshape(x.shape)


class _Shuffle(NamedTuple):
    digits: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return _permuted(x, self.digits, self.order)

    def undo(self, x: torch.Tensor) -> torch.Tensor:
        digits = tuple(self.digits[axis] for axis in self.order)
        return _permuted(x, digits, tuple(self.order.index(axis) for axis in range(len(digits))))


def _separating(x: torch.Tensor) -> _Shuffle:
    """Of rows that alternate."""
    return _Shuffle((x.shape[1] // 2, 2, -1), (1, 0, 2))


def _interleaving(x: torch.Tensor) -> _Shuffle:
    return _Shuffle((2, x.shape[1] // PAIR, -1), (1, 0, 2))


def _layout_w(x: torch.Tensor) -> _Shuffle:
    return _Shuffle((x.shape[1] // BAND, BAND, -1, RUN_BYTES), (0, 2, 1, 3))


def _layout_s(x: torch.Tensor) -> _Shuffle:
    """From pair, band, row, patch, half, group to pair, patch, group, row, half, band."""
    return _Shuffle((x.shape[1] // PAIR, 2, BAND, -1, 2, HALF_GROUPS), (0, 3, 5, 2, 4, 1))


def _by_band(x: torch.Tensor) -> _Shuffle:
    return _Shuffle((x.shape[1] // BAND, BAND, -1), (0, 2, 1))


_PAIRING = _Shuffle((-1, 4, 4, 2), (0, 2, 3, 1))  # of nibbles: from run, j, q, half to run, q, half, j


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Bytes [..., J] as [..., 2J], low nibble first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_nibbles(nibbles: torch.Tensor) -> torch.Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def movable(tensor: torch.Tensor) -> torch.Tensor:
    """Much of torch cannot handle the 4- and 8-bit floats, so those become bytes."""
    return tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()


def separate(alternating: torch.Tensor) -> torch.Tensor:
    """The even rows, and then the odd ones."""
    return _separating(alternating).apply(movable(alternating)).view(alternating.dtype)


def alternate(separated: torch.Tensor) -> torch.Tensor:
    """Undoes `separate`."""
    return _separating(separated).undo(movable(separated)).view(separated.dtype)


def pack_weights(plain: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == catalogue.PAIRED:
        plain = pack_nibbles(_PAIRING.apply(unpack_nibbles(plain)))
    return _layout_w(plain).apply(plain)


def unpack_weights(packed: torch.Tensor, layout: str) -> torch.Tensor:
    plain = _layout_w(packed).undo(packed)
    if layout == catalogue.PAIRED:
        return pack_nibbles(_PAIRING.undo(unpack_nibbles(plain)))
    return _interleaving(plain).undo(plain) if layout == INTERLEAVED else plain


def pack_scales(plain: torch.Tensor, layout: str) -> torch.Tensor:
    """Or zero points. The result never shares their memory."""
    if layout == catalogue.PAIRED:
        return _by_band(plain).apply(plain).clone(memory_format=torch.contiguous_format)
    padded = torch.nn.functional.pad(plain, (0, -plain.shape[2] % PATCH_GROUPS), value=e8m0.ONE)
    return _layout_s(padded).apply(padded)


def unpack_scales(packed: torch.Tensor, layout: str, groups: int) -> torch.Tensor:
    if layout == catalogue.PAIRED:
        return _by_band(packed).undo(packed).clone(memory_format=torch.contiguous_format)
    plain = _layout_s(packed).undo(packed)[..., :groups]
    return (_interleaving(plain).undo(plain) if layout == INTERLEAVED else plain).contiguous()


def in_chunks(move: Callable[[torch.Tensor], torch.Tensor], source: torch.Tensor, out: torch.Tensor) -> None:
    """A few experts at a time, so that little memory is needed beside `out`, which may be the source."""
    experts_at_once = max(_CHUNK_BYTES // out[0].nbytes, 1)
    for chunk, destination in zip(torch.split(source, experts_at_once), torch.split(out, experts_at_once)):
        destination.copy_(move(chunk))


def _samples(weights: torch.Tensor) -> list[bytes]:
    """Of each expert's matrix."""
    if weights.is_meta:
        return []
    _, rows, columns = weights.shape
    places = torch.arange(_SAMPLE_BYTES, device=weights.device) * (rows * columns) // _SAMPLE_BYTES
    return [row.tobytes() for row in weights[:, places // columns, places % columns].cpu().numpy()]


def repack_weights(plain: torch.Tensor, out: torch.Tensor, layout: str, *, alternating: bool) -> None:
    """Also notes the results, for `first_repacked`. No mark on a tensor would reach its views and copies."""
    before = _samples(plain)
    in_chunks(lambda chunk: pack_weights(separate(chunk) if alternating else chunk, layout), plain, out)
    for old, new in zip(before, _samples(out)):
        if old != new and len(set(new)) >= _LEAST_VARIETY:
            _repacked.add(hash(new))


def first_repacked(weights: torch.Tensor) -> int | None:
    """An expert whose matrix is one that `repack_weights` has made, if there is one."""
    return next((expert for expert, sample in enumerate(_samples(weights)) if hash(sample) in _repacked), None)
