"""Notes one call's allocations and launches, as its host code runs.

A call is taped as it really runs, on plain integers. If some of its sizes vary, or it looks at addresses, it is then
taped again with symbols for those. That second run is *dry*: it launches nothing, and may fail without harm.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.constants import identity
from flydsl.runtime.calls.grid import cannot_change
from flydsl.runtime.calls.torch_hooks import Extent, without_mode
from flydsl.runtime.calls.tuples import is_tensor_tuple, with_members
from flydsl.runtime.launch.kernel import Call, Kernel
from flydsl.runtime.replay import views
from flydsl.runtime.replay.tensors import Tensors, Unrepeatable, concrete, mapped
from flydsl.runtime.replay.views import View

# For each `fly.op`, what binds a call's arguments in the dispatcher's place. It gives None where it cannot.
OPS: dict[str, Callable[..., Callable[[], Any] | None]] = {}

_ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}
# Of a tensor, what is the same at any size.
_STEADY = {"dtype", "device", "ndim", "dim", "element_size", "itemsize", "layout", "requires_grad", "get_device"}
_STEADY |= {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_neg", "is_conj"}


class HostCode(NamedTuple):
    name: str
    signature: inspect.Signature
    run: Callable[..., Any]
    skipped: Callable[..., Any] | None  # the author's function, if a replay may skip that and all that it calls
    is_op: bool = False
    handed_on: tuple[str, ...] = ()  # numbers that only a `Called` function looks at, so that one plan serves any


class Launched(NamedTuple):
    kernel: Kernel
    grid: Any
    arguments: dict[str, Any]  # and their members, with a `View` for each tensor and the identity of each constant


class Called(NamedTuple):
    """A function that a replay calls too."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Given:
    """One of the numbers that are handed on."""

    position: int
    is_float: bool  # for which a caller may give an int


class Changed(NamedTuple):
    """An argument that an op has written."""

    view: View


class _Watch(TorchDispatchMode):
    """Sees what one torch function comes down to."""

    def __init__(self, is_dry: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_dry = is_dry
        self.has_allocated = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function._schema.name
        if name in _ALLOCATIONS:
            self.has_allocated = True
        elif not function.is_view:
            dry_run.forbid_replay(f"it calls {name}")
            if self._is_dry:
                raise Unrepeatable(f"it calls {name}")
        return function(*args, **(kwargs or {}))


class Tape(TorchFunctionMode):
    def __init__(
        self,
        code: HostCode,
        inputs: Sequence[torch.Tensor],
        launcher: dry_run.Launcher | None,
        varying: Collection[Extent] = (),
    ) -> None:
        """With no `launcher`, the run is dry."""
        super().__init__()
        self.code = code
        self.tensors = Tensors(inputs, varying)
        self.steps: list[Launched | Called | Changed] = []
        self.calls: list[Call] = []  # how each launch was specialised, unless the run is dry
        self.result: Any = None
        self.reads_addresses = False
        self._inputs = list(inputs)
        self._launcher = launcher
        self._outer = dry_run.current.get()
        self._notes = dry_run.Notes(self._launch, may_tune=self._outer is None and launcher is not None, tape=self)

    @property
    def fault(self) -> str | None:
        """Why the call cannot be replayed."""
        return self._notes.unrepeatable

    def run(self, call: Callable[[], Any]) -> Any:
        try:
            with dry_run.using(self._notes), self:
                result = call()
            with self._noting():
                self.result = self._returned(result)
            return result
        finally:
            self.tensors.forget()
            self._inputs.clear()

    def agrees_with(self, real: Tape) -> bool:
        """Host code may tell a symbol from an `int`, and take another way."""
        with self.tensors.ledger.unguarded():
            own = concrete([self.steps, self.result, list(self.tensors.wholes.values())])
            return bool(own == concrete([real.steps, real.result, list(real.tensors.wholes.values())]))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        """A call that turns out to be unrepeatable still runs to its end."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Unrepeatable as reason:
            self._notes.unrepeatable = self.fault or str(reason)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_property = getattr(function, "__name__", "") == "__get__"
        name = getattr(function.__self__ if is_property else function, "__name__", "")
        if name in _STEADY:
            return function(*args, **kwargs)
        if self.fault:
            if not self._launcher:
                raise Unrepeatable(self.fault)
            return function(*args, **kwargs)
        bind = OPS.get(_op_name(function))
        if bind and (run := bind(*args, **kwargs)):
            with self:
                return run()
        view = self.tensors.find(args[0]) if args else None
        if view and name in views.FACTS:
            self.reads_addresses |= name == "data_ptr"
            if self._launcher:
                return function(*args, **kwargs)
            return getattr(view, name) if is_property else getattr(view, name)(*args[1:], **kwargs)
        if view and view.owner.is_input and name == "storage_offset":
            dry_run.forbid_replay("it asks where in its storage an argument lies")
        return self._follow(name, function, args, kwargs)

    def _follow(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        with _Watch(is_dry=not self._launcher) as watch:
            result = function(*concrete(args), **concrete(kwargs)) if not self._launcher else function(*args, **kwargs)
        if self.fault:
            return result
        with self._noting():
            if watch.has_allocated and isinstance(result, torch.Tensor):
                self.tensors.note_allocation(name, args, kwargs, result)
            elif isinstance(result, torch.Tensor):
                self.tensors.note_view(name, args, kwargs, result)
            else:
                self.tensors.pin((args, kwargs))
                for part in result if is_tensor_tuple(result) else ():
                    self.tensors.note_view("", args, kwargs, part)
        return result

    def _launch(self, kernel: Kernel, grid: Any, arguments: dict[str, Any]) -> None:
        if self._launcher:
            with torch._C.DisableTorchFunction():
                self._launcher(kernel, grid, arguments)
                self.calls.append(kernel._classify(grid, arguments).without_arguments())
        with self._noting():
            grid = tuple(grid) if isinstance(grid, list) else grid
            if not cannot_change(grid):
                raise Unrepeatable(f"it reads the grid of {kernel!r} from a tensor or another object")
            flat = {name: value for name, value in with_members(arguments).items() if not is_tensor_tuple(value)}
            constants = {name: identity(value) for name, value in flat.items() if kernel._roles.get(name) == "constant"}
            self.steps.append(Launched(kernel, grid, self._described(flat) | constants))

    def call(self, function: Callable[..., None], arguments: tuple[Any, ...], names: Sequence[str] = ()) -> None:
        """Runs it as if nothing were being taped. An op names its inputs, which come first."""
        with self._noting():
            described = list(self._described(arguments))
            for position, name in enumerate(self.code.handed_on if names else ()):
                index = names.index(name)
                described[index] = Given(position, type(arguments[index]) is float)
            self.steps.append(Called(function, tuple(described)))
        if self._launcher:
            with dry_run.using(self._outer), without_mode(self):
                function(*arguments)

    def mark_as_changed(self, tensor: torch.Tensor) -> None:
        if self._launcher:
            torch.autograd.graph.increment_version(tensor)
        with self._noting():
            owner = self.tensors.view_of(tensor).owner
            if owner.is_input:
                self.steps.append(Changed(self.tensors.wholes[owner]))

    def _described(self, arguments: Any) -> Any:
        return mapped(lambda each: self.tensors.view_of(each) if isinstance(each, torch.Tensor) else each, arguments)

    def _returned(self, value: Any) -> Any:
        if value is None:
            return None
        if type(value) is tuple:
            return tuple(map(self._returned, value))
        view = self.tensors.find(value)
        if any(value is given for given in self._inputs):
            return view
        if view and not view.owner.is_input and _is_bare(value):
            return view
        raise Unrepeatable("it returns something other than its arguments and new tensors")


def _is_bare(tensor: torch.Tensor) -> bool:
    """A replay would lose a subclass, an attribute or a gradient."""
    return type(tensor) is torch.Tensor and not vars(tensor) and not tensor.requires_grad


def _op_name(function: Any) -> str:
    packet = getattr(function, "overloadpacket", function)
    return getattr(packet, "_qualified_op_name", "")
