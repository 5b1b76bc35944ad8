"""What a kernel tells the next one, under dependent launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flydsl import dtypes
from flydsl.builtins.memory import check_pollable, store
from flydsl.builtins.shapes import full
from flydsl.tracing import builder

if TYPE_CHECKING:
    from flydsl.tensor import Tensor


def release_dependents(*, publish: bool = False) -> None:
    """Lets the next kernel start, if it uses dependent launch, once every block has got here or finished.

    With `publish`, that kernel's early loads see what this block has stored so far.
    """
    if publish:
        builder.current().append("publish", [], [])
    builder.current().append("release_dependents", [], [])


def reserve(tensor: Tensor, indices: Any) -> None:
    """Marks elements that this block will store later, so that the next kernel can poll them.

    It sets all their bits, and must come before the block releases that kernel.
    """
    check_pollable(tensor)
    store(tensor, indices, full((), -1, dtypes.BY_NAME[f"i{tensor.dtype.bits}"]).view(tensor.dtype))
    builder.current().append("publish", [], [])
