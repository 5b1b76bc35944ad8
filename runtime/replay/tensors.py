"""Follows a call's tensors through the torch functions that its host code calls."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from flydsl.runtime.calls.symbols import Ledger, Symbol, value_of
from flydsl.runtime.calls.torch_hooks import Extent
from flydsl.runtime.replay import views
from flydsl.runtime.replay.views import Owner, View

_ADDRESS_BITS = 64


class Unrepeatable(Exception):
    """Its text says why, for the log."""


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """With the function applied to all that some nested arguments hold."""
    if isinstance(value, slice):
        return slice(function(value.start), function(value.stop), function(value.step))
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(function, item) for item in value]
        if hasattr(value, "_make"):
            return value._make(items)
        return items if type(value) is list else tuple(items)
    return function(value)


class Tensors:
    def __init__(self, inputs: Sequence[torch.Tensor], varying: Collection[Extent]) -> None:
        self.ledger = Ledger()
        self.symbols: dict[Extent, Symbol] = {}
        self.wholes: dict[Owner, View] = {}  # each argument and allocation
        self._device = inputs[0].device
        self._views: dict[int, tuple[torch.Tensor, View]] = {}  # by id. While a tensor is kept, no other gets its id
        for index, tensor in enumerate(inputs):
            if id(tensor) not in self._views:
                self._add_input(index, tensor, varying)

    def _add_input(self, index: int, tensor: torch.Tensor, varying: Collection[Extent]) -> None:
        def numbers(part: str, values: Sequence[int]) -> tuple[Any, ...]:
            extents = [Extent(index, part, axis) for axis in range(len(values))]
            self.symbols |= {each: self.ledger.given(values[each.axis]) for each in extents if each in varying}
            return tuple(self.symbols.get(extent, value) for extent, value in zip(extents, values))

        owner = Owner(f"input{index}", True, self.ledger.given(tensor.data_ptr(), address=f"input{index}_at"))
        view = View(owner, 0, numbers("size", tensor.shape), numbers("stride", tensor.stride()), tensor.dtype)
        for number in (*view.sizes, *view.strides):
            number > 1  # noqa: B015  (for the guard: torch treats 0 and 1 specially)
        self.wholes[owner] = view
        self._views[id(tensor)] = tensor, view

    def find(self, value: Any) -> View | None:
        known = self._views.get(id(value))
        return known[1] if known else None

    def view_of(self, tensor: torch.Tensor) -> View:
        if view := self.find(tensor):
            return view
        raise Unrepeatable("it uses a tensor that is neither new nor a view of an argument")

    def are_apart(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """In every call, as one is new and the other is no view of it."""
        owners = {view.owner for view in map(self.find, (a, b)) if view}
        return len(owners) == 2 and not all(owner.is_input for owner in owners)

    def pinned(self) -> dict[Extent, str]:
        """Those that were to vary, each with the line that has held it to this call's value."""
        return {extent: line for extent, symbol in self.symbols.items() if (line := symbol.variable.pinned_at)}

    def forget(self) -> None:
        """Lets go of the tensors themselves."""
        self._views.clear()

    def pin(self, arguments: Any) -> None:
        """All their symbols, for a function whose result may depend on them in any way."""

        def pin_one(value: Any) -> None:
            view = self.find(value)
            for number in (view.offset, *view.sizes, *view.strides) if view else (value,):
                if isinstance(number, Symbol):
                    int(number)

        mapped(pin_one, arguments)

    def note_allocation(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], new: torch.Tensor) -> None:
        if new.device != self._device:
            raise Unrepeatable(f"it allocates on {new.device}")
        number = len(self.wholes)
        owner = Owner(f"new{number}", False, number << _ADDRESS_BITS)  # aligned, and far from anything else
        sizes = views.allocated_sizes(name, args, self.find(args[0])) if args else None
        view = None if sizes is None else View(owner, 0, sizes, views.contiguous_strides(sizes), new.dtype)
        actual = View(owner, 0, tuple(new.shape), new.stride(), new.dtype)
        self.wholes[owner] = self._settle(view, actual, (args, kwargs))
        self._views[id(new)] = new, self.wholes[owner]

    def note_view(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: torch.Tensor) -> None:
        """A result that is no view of the first argument stays unknown."""
        source = self.find(args[0]) if args else None
        if source is None or result.untyped_storage()._cdata != args[0].untyped_storage()._cdata:
            return
        shift = result.storage_offset() * result.element_size() - args[0].storage_offset() * args[0].element_size()
        if shift and name == "as_strided" and source.owner.is_input:
            raise Unrepeatable("it reads an argument's storage from an offset of its own")
        actual = View(source.owner, value_of(source.offset) + shift, tuple(result.shape), result.stride(), result.dtype)
        view = None
        with contextlib.suppress(KeyError, TypeError, IndexError, ZeroDivisionError):  # no rule takes these arguments
            view = views.RULES[name](source, *args[1:], **kwargs)
        self._views.setdefault(id(result), (result, self._settle(view, actual, (args, kwargs))))

    def _settle(self, view: View | None, actual: View, arguments: Any) -> View:
        """What a rule gave, if torch agrees with it."""
        if view and concrete(view) == actual:
            return view
        self.pin(arguments)
        return actual


def concrete(value: Any) -> Any:
    """With this call's value for each symbol, and no guard."""

    def one(item: Any) -> Any:
        if isinstance(item, View):
            offset, sizes, strides = concrete((item.offset, item.sizes, item.strides))
            return dataclasses.replace(item, offset=offset, sizes=sizes, strides=strides)
        return value_of(item)

    return mapped(one, value)
