"""What `fly.Tensor` is to a type checker.

One annotation serves a kernel's body, which has a `Tensor`, and its launch, which passes torch's. So it must be a
protocol that both fit. A result of `Tile | Any` takes torch's own, and is still checked as a tile where it is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from flydsl.builtins.addressing import Size
from flydsl.dtypes import DType
from flydsl.tile import Tile


@runtime_checkable
class TensorLike(Protocol):
    """Memory that a kernel indexes with scalars and tiles. A launch passes a `torch.Tensor` for it."""

    @property
    def dtype(self) -> DType | Any: ...

    @property
    def ndim(self) -> int: ...

    @property
    def shape(self) -> tuple[Size, ...]: ...

    def stride(self, axis: int) -> Size: ...

    def view(self, dtype: Any) -> TensorLike | Any: ...

    def reshape(self, *shape: int | Any) -> TensorLike | Any: ...

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Size = 0) -> TensorLike | Any: ...

    def __getitem__(self, subscript: Any) -> Tile | Any: ...

    def __setitem__(self, subscript: Any, value: Any) -> None: ...
