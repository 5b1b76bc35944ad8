"""`@fly.kernel`, and the slow path of a launch: check, specialise, compile, load, and leave a plan for the next."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Any, Generic, NamedTuple, SupportsIndex, cast, overload

import torch
from torch.compiler import is_dynamo_compiling
from typing_extensions import ParamSpec

from flydsl.errors import CompileError
from flydsl.ir import Options, builder
from flydsl.lowering.target import Target
from flydsl.lowering.vendors import target_named
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run, undeclared_writes
from flydsl.runtime.calls.arguments import classify, device_of, parameter_value, role_of
from flydsl.runtime.calls.contract import Contract
from flydsl.runtime.calls.descriptions import KnownByName, fixed
from flydsl.runtime.calls.effects import Effects, example_of, specialised
from flydsl.runtime.calls.grid import Grid, check_grid
from flydsl.runtime.calls.torch_hooks import constant_in_graphs
from flydsl.runtime.calls.tuples import tensors_in, with_members
from flydsl.runtime.compiling import locks
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.launch import messages
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Cpu, Gpu, Loaded, open_device
from flydsl.runtime.launch.fast_launch import FastPaths, binder, is_variadic
from flydsl.runtime.launch.options import check_names, check_options
from flydsl.runtime.launch.plans import Launch
from flydsl.runtime.launch.specialisations import Specialisation, Specialisations
from flydsl.tracing.source import Source
from flydsl.tracing.trace import Kind, places_of

P = ParamSpec("P", default=...)  # a kernel's parameters


class Ready(NamedTuple):
    """A specialisation on one device, whether it was compiled or bundled."""

    contract: Contract
    dependencies: Dependencies
    loaded: Loaded


class Call(NamedTuple):
    """A launch whose grid and arguments are of sound kinds."""

    grid: Any  # as it was written, which is how the fast path meets it
    sizes: Grid
    arguments: dict[str, Any]
    kinds: Mapping[str, Kind]
    device: torch.device
    target: Target

    def without_arguments(self) -> Call:
        """Enough to find its compiled kernel, and it keeps no tensor alive."""
        return self._replace(arguments={})


class Kernel(KnownByName, Generic[P]):
    """A function that runs once for each block of a grid: `kernel[grid](*arguments)`."""

    __name__: str
    _remedy = "something that the kernel reads has changed, so compile again after torch.compiler.reset()"

    def __init__(self, source: Source, options: Options) -> None:
        check_options(options)
        functools.update_wrapper(self, source.function, updated=())
        self._source = source
        self._options = options
        self._name = source.function.__name__
        self._signature = inspect.signature(source.function)
        if is_variadic(self._signature):
            raise TypeError(
                f"the kernel {self._name} must name each of its parameters: *args and **kwargs are not supported"
            )
        self._roles = {name: role_of(parameter) for name, parameter in self._signature.parameters.items()}
        self._specialisations = Specialisations(source, options)
        self._ready: dict[Hashable, Ready] = {}
        self._paths = FastPaths(self._name, self._signature, self._launch_slowly)
        self._with_options: dict[Options, Kernel[P]] = {options: self}
        self._with_changes: dict[Hashable, Kernel[P]] = {}  # the same, by the arguments of `options`, for speed

    def options(self, **changes: Any) -> Kernel[P]:
        """The same kernel with other values for `fly.kernel`'s options."""
        if is_dynamo_compiling():
            name = fixed(self)._keep_variant({option: fixed(value) for option, value in changes.items()})
            return cast("Kernel[P]", getattr(self, name))
        key = *changes.items(), *map(type, changes.values())  # as 1 equals True
        if found := self._with_changes.get(key):
            return found
        check_names(changes)
        options = dataclasses.replace(self._options, **changes)
        check_options(options)  # before it is taken for one that equals it
        if options not in self._with_options:
            self._with_options[options] = Kernel(self._source, options)
        return self._with_changes.setdefault(key, self._with_options[options])

    @constant_in_graphs
    def _keep_variant(self, changes: Any) -> str:
        """Makes `self.options(**changes)` an attribute, where `torch.compile` can find it by this name."""
        variant = self.options(**changes)
        name = f"_variant_{id(variant)}"
        setattr(self, name, variant)
        return name

    def __getitem__(self, grid: SupportsIndex | Sequence[SupportsIndex]) -> Callable[P, None]:
        if is_dynamo_compiling():
            from flydsl.runtime.calls.graph_nodes import add_call  # which imports torch's compiler

            return functools.partial(add_call, self, grid)
        notes = dry_run.current.get()
        if not notes:
            # The quickest way to bind the grid. It refuses None, so the slow path gets another bad grid to refuse.
            return MethodType(self._paths.launch, () if grid is None else grid)
        if launcher := notes.launcher:
            return lambda *args, **kwargs: launcher(self, grid, self._by_name(grid, *args, **kwargs))
        return lambda *args, **kwargs: notes.skipped.append(dry_run.SkippedLaunch(self, args, kwargs))

    @functools.cached_property
    def _by_name(self) -> Launch:
        """From a launch's grid and arguments to the arguments by name."""
        return binder(self._name, self._signature, lambda grid, arguments: arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._check_is_on_the_host()
        raise TypeError(f"a launch needs a grid: write {self._name}[blocks](...)")

    def __repr__(self) -> str:
        return f"<kernel {self._name}>"

    def _run(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        self[grid](*args, **kwargs)

    def _effects(self, grid: Any, /, *args: Any, **kwargs: Any) -> Effects:
        """For `torch.compile`, whose tensors and integers may be symbolic."""
        arguments = self._by_name(grid, *args, **kwargs)
        examples = {
            name: specialised(value) if self._roles[name] == "constant" else example_of(value)
            for name, value in arguments.items()
        }
        flat = with_members(arguments)
        target = open_device(device_of(self._name, flat)).target()
        with locks.compiling:
            found = self._specialisations.get(classify(self._roles, examples), target)
        written = [flat[name] for name in found.contract.written if name in flat]  # which its log is not
        return Effects(written, bool(found.contract.messages), found.dependencies.unchanged)

    def _check_is_on_the_host(self) -> None:
        if builder.is_tracing():
            raise CompileError(f"a kernel cannot call the kernel {self._name}: make it a @fly.func")

    def _launch_slowly(self, grid: Any, arguments: dict[str, Any]) -> None:
        try:
            self._launch(grid, arguments)
        except CompileError as error:
            raise error.with_traceback(None) from None

    def _launch(self, grid: Any, arguments: dict[str, Any]) -> None:
        call = self._classify(grid, arguments)
        if 0 in call.sizes:
            return
        if dry_run.recorder:
            with locks.compiling:
                dry_run.recorder(self, call.kinds, call.target)
            if call.device.type == "meta":
                return
        ready = self._prepare(call)
        contract = ready.contract
        flat = with_members(arguments)
        contract.check(self._name, flat)
        undeclared_writes.report(self._name, contract.written, flat)
        with messages.logged(self._name, contract.messages, call.device) as log:
            with_log = {**flat, **log}
            launch = ready.loaded.bind(call.sizes, contract.parameters, with_log)
            is_watched = dry_run.recorder or dry_run.current.get()
            if not (log or is_watched or ready.loaded.needs_tensors):
                self._leave_plan(call, ready.dependencies, launch)
            launch(*(parameter_value(parameter, with_log) for parameter in contract.changing_parameters))

    def _classify(self, grid: Any, arguments: dict[str, Any]) -> Call:
        self._check_is_on_the_host()
        kinds = classify(self._roles, arguments)
        device = device_of(self._name, with_members(arguments))
        target = open_device(device).target()
        sizes = check_grid(grid, target, self._options)
        return Call(grid, sizes, arguments, kinds, device, target)

    def _leave_plan(self, call: Call, dependencies: Dependencies, launch: Launch) -> None:
        """So that the next call like this one takes the fast path."""
        is_valid = open_device(call.device).while_valid(dependencies.unchanged)
        path = self._paths.path(call.arguments, call.kinds)
        path.remember(call.grid, call.arguments, is_valid, launch)

    def _prepare(self, call: Call) -> Ready:
        target = call.target.without(settings.disabled())
        key = call.device, target.identity, *call.kinds.values()
        known = self._ready.get(key)
        if known and known.dependencies.unchanged():
            return known
        with locks.compiling:
            ready = self._load_bundled(call, target) or self._compile_and_load(call, target)
            self._ready[key] = ready
        return ready

    def _unloaded(self, call: Call) -> Specialisation | None:
        """What `_prepare` would have to compile or load, if anything. It is traced here."""
        target = call.target.without(settings.disabled())
        with locks.compiling:
            if self._load_bundled(call, target):
                return None
            found = self._specialisations.get(call.kinds, target)
        return None if call.device in found.loaded else found

    def _load_bundled(self, call: Call, target: Target) -> Ready | None:
        gpu = open_device(call.device)
        if not isinstance(gpu, Gpu) or not settings.bundles():
            return None
        from flydsl.runtime.bundles import lookup  # which most processes never need

        dependencies = Dependencies(places_of(self._source, call.kinds))
        entry = lookup.find(self._source.function, self._options, call.kinds, target)
        if entry is None:
            return None
        return Ready(entry.contract, dependencies, gpu.load_bundled(entry))

    def _compile_and_load(self, call: Call, target: Target) -> Ready:
        found = self._specialisations.get(call.kinds, target)
        if call.device not in found.loaded:
            found.loaded[call.device] = open_device(call.device).load(found.compiled)
        return Ready(found.contract, found.dependencies, found.loaded[call.device])

    def _specialise_for(self, args: Any, kwargs: Mapping[str, Any], target: Target) -> Specialisation:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with locks.compiling:
            return self._specialisations.get(classify(self._roles, bound.arguments), target)


@overload
def kernel(function: Callable[P, None], /) -> Kernel[P]: ...
@overload
def kernel(
    *,
    threads: int = 128,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
    dependent_launch: bool = False,
    cooperative: bool = False,
    cluster: int = 1,
    neighbours: int = 1,
) -> Callable[[Callable[P, None]], Kernel[P]]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    threads: int = 128,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
    dependent_launch: bool = False,
    cooperative: bool = False,
    cluster: int = 1,
    neighbours: int = 1,
    **unknown: Any,
) -> Any:
    """Makes a function a kernel.

    `threads` is the size of a block, rounded up to whole waves. `blocks_per_sm` limits registers so that this many
    blocks fit on a multiprocessor, and `max_registers` limits them outright. With `dependent_launch`, the kernel runs
    up to its first access to a tensor before it waits for the previous one to end. The blocks of a `cooperative` kernel
    all run at once, so that they can wait for each other. Each `cluster` of neighbouring blocks may share its loads.
    On a GPU of several dies, each run of `neighbours` blocks goes to one, and shares its cache.
    """
    check_names(unknown)
    options = Options(
        threads=threads,
        blocks_per_sm=blocks_per_sm,
        max_registers=max_registers,
        dependent_launch=dependent_launch,
        cooperative=cooperative,
        cluster=cluster,
        neighbours=neighbours,
    )

    def decorate(function: Callable[..., None]) -> Kernel:
        return Kernel(Source(function), options)

    return decorate if function is None else decorate(function)


def compile(kernel: Kernel, /, *args: Any, **kwargs: Any) -> CompiledKernel:
    """Compiles a kernel for the given arguments without running it. Tensors may be on any device, `meta` included.

    The keyword `target` names the GPU; by default it is the one that a launch would use. If the kernel has a parameter
    of its own called `target`, pass that by position.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"fly.compile takes a @fly.kernel function, got {kernel!r}")
    name = kwargs.pop("target", None)
    if name is not None and not isinstance(name, str) and "target" in kernel._roles:
        raise TypeError(f"fly.compile's keyword `target` names a GPU: pass {kernel._name}'s own by position")
    device = _usual_device([*args, *kwargs.values()]) if name is None else None
    target = device.target() if device else target_named(name)
    try:
        with locks.compiling:
            found = kernel._specialise_for(args, kwargs, target)
            found.compiled.mlir  # noqa: B018  (the remaining mistakes show while lowering)
    except CompileError as error:
        raise error.with_traceback(None) from None
    if isinstance(device, Gpu):
        device.answer_for(found.compiled)
    return found.compiled


def _usual_device(arguments: list[Any]) -> Cpu | Gpu:
    """That of the first tensor on a GPU, or else the emulator."""
    for value in tensors_in(arguments):
        if value.is_cuda:
            return open_device(value.device)
    return open_device(torch.device("cpu"))
