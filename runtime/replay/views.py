"""Where each of host code's tensors lies, in terms of a call's symbols.

A view follows its symbols through the operations here. Any other pins them, and so does a rule that returns None.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Number = Any  # an int or a `Symbol`

FACTS = {"shape", "size", "stride", "numel", "nelement", "nbytes", "is_contiguous", "data_ptr"}  # that a `View` has


@dataclass(frozen=True)
class Owner:
    """An argument of the call, or one of its allocations."""

    name: str
    is_input: bool
    address: Number = field(compare=False)


@dataclass(frozen=True)
class View:
    """It answers questions about its geometry as a tensor does."""

    owner: Owner
    offset: Number  # in bytes
    sizes: tuple[Number, ...]
    strides: tuple[Number, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.sizes[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Number:
        return math.prod(self.sizes)

    nelement = numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Number:
        return self.numel() * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        axes = zip(self.sizes, self.strides, contiguous_strides(self.sizes))
        return all(stride == dense or size == 1 for size, stride, dense in axes) or not self.numel()

    def data_ptr(self) -> Number:
        return self.owner.address + self.offset if self.numel() else 0

    def with_axes(self, sizes: Sequence[Number], strides: Sequence[Number], elements_on: Number = 0) -> View:
        offset = self.offset + elements_on * self.dtype.itemsize
        return dataclasses.replace(self, offset=offset, sizes=tuple(sizes), strides=tuple(strides))


def contiguous_strides(sizes: Sequence[Number]) -> tuple[Number, ...]:
    strides = [1] * len(sizes)
    for axis in reversed(range(1, len(sizes))):
        strides[axis - 1] = strides[axis] * (sizes[axis] or 1)
    return tuple(strides)


def _listed(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """torch takes both `(2, 3)` and `2, 3`."""
    return tuple(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments)


def allocated_sizes(name: str, args: Sequence[Any], like: View | None) -> tuple[Number, ...] | None:
    """Of a contiguous tensor that the torch function with this name makes."""
    if name == "empty":
        return _listed(args)
    if name == "new_empty":
        return _listed(args[1:])
    return like.sizes if name == "empty_like" and like and like.is_contiguous() else None


def _reshape(view: View, *shape: Any) -> View | None:
    sizes = _listed(shape)
    known = math.prod(size for size in sizes if size != -1)
    sizes = tuple(view.numel() // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != view.numel():
        return None
    if view.is_contiguous():
        return view.with_axes(sizes, contiguous_strides(sizes))
    return view if sizes == view.sizes else None


def _view(view: View, *shape: Any) -> View | None:
    dtype = shape[0]
    if not isinstance(dtype, torch.dtype):
        return _reshape(view, *shape)
    if dtype.itemsize == view.dtype.itemsize:
        return dataclasses.replace(view, dtype=dtype)
    in_bytes = [number * view.dtype.itemsize for number in (view.sizes[-1], *view.strides[:-1])]
    if view.strides[-1] != 1 or any(number % dtype.itemsize for number in (view.offset, *in_bytes)):
        return None
    last, *strides = (number // dtype.itemsize for number in in_bytes)
    return View(view.owner, view.offset, (*view.sizes[:-1], last), (*strides, 1), dtype)


def _flatten(view: View, start_dim: int = 0, end_dim: int = -1) -> View | None:
    sizes = view.sizes
    start = start_dim % len(sizes)
    end = end_dim % len(sizes) + 1
    return _reshape(view, (*sizes[:start], math.prod(sizes[start:end]), *sizes[end:]))


def _unflatten(view: View, dim: int, sizes: Sequence[Number]) -> View | None:
    axis = dim % len(view.sizes)
    return _reshape(view, (*view.sizes[:axis], *sizes, *view.sizes[axis + 1 :]))


def _permute(view: View, *dims: Any) -> View:
    order = _listed(dims)
    return view.with_axes([view.sizes[axis] for axis in order], [view.strides[axis] for axis in order])


def _transpose(view: View, dim0: int = -2, dim1: int = -1) -> View:
    order = list(range(len(view.sizes)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(view, order)


def _squeeze(view: View, dim: int) -> View | None:
    return _index(view, (*[slice(None)] * (dim % len(view.sizes)), 0)) if view.sizes[dim] == 1 else view


def _unsqueeze(view: View, dim: int) -> View | None:
    return _index(view, (*[slice(None)] * (dim % (len(view.sizes) + 1)), None))


def _expand(view: View, *shape: Any) -> View:
    wanted = _listed(shape)
    missing = [(1, 0)] * (len(wanted) - len(view.sizes))
    axes = zip(wanted, [*missing, *zip(view.sizes, view.strides)])
    kept = [(size, stride) if given in (size, -1) else (given, 0) for given, (size, stride) in axes]
    return view.with_axes([size for size, _ in kept], [stride for _, stride in kept])


def _bound(given: Number, default: Number, size: Number) -> Number:
    if given is None:
        return default
    return max(given + size, 0) if given < 0 else min(given, size)


def _index(view: View, indices: Any) -> View | None:
    indices = list(indices) if isinstance(indices, tuple) else [indices]
    if ... not in indices:
        indices.append(...)
    whole = len(view.sizes) - sum(index is not None and index is not ... for index in indices)
    at = indices.index(...)
    indices[at : at + 1] = [slice(None)] * whole

    axes = list(zip(view.sizes, view.strides))
    kept = []
    elements_on = 0
    for index in indices:
        if index is None:
            kept.append((1, math.prod(axes[0]) if axes else 1))
            continue
        size, stride = axes.pop(0)
        if isinstance(index, slice):
            start = _bound(index.start, 0, size)
            length = max(_bound(index.stop, size, size) - start, 0)
            step = index.step or 1
            kept.append(((length + (step - 1)) // step, stride * step))
        elif -size <= index < size:
            start = index + size if index < 0 else index
        else:
            return None
        elements_on += start * stride
    return view.with_axes([size for size, _ in kept], [stride for _, stride in kept], elements_on)


RULES: dict[str, Callable[..., View | None]] = {
    "view": _view,
    "reshape": _reshape,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "permute": _permute,
    "transpose": _transpose,
    "mT": _transpose,
    "T": _transpose,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "expand": _expand,
    "__getitem__": _index,
    "detach": lambda view: view,
    "contiguous": lambda view: view if view.is_contiguous() else None,
    "to": lambda view, _: view,  # it has returned no copy
}
