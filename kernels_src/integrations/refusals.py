"""The checks of a layer that are the same in every engine. Each raises `Unserved` with the reason."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flydsl.kernels.formats import fp8
from flydsl.kernels.integrations.engines import Unserved


def raise_first(reasons: Mapping[str, object]) -> None:
    """Each reason comes with whether it applies."""
    for reason, applies in reasons.items():
        if applies:
            raise Unserved(reason)


def check_integer_bits(bits: object) -> None:
    if bits != 4:
        raise Unserved(f"its weights are integers of {bits} bits")


def check_scale_block(block: Sequence[int] | None) -> None:
    if block and any(fp8.BLOCK % side for side in block):
        raise Unserved(f"its scales are for blocks of {block}")
