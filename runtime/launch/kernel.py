"""`@fly.kernel`, and the slow path of a launch: specialise, trace, compile, load."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple, cast, overload

import torch
from torch.compiler import is_dynamo_compiling

from flydsl.errors import CompileError
from flydsl.ir import Options, builder
from flydsl.lowering.target import Target
from flydsl.lowering.vendors import target_named
from flydsl.runtime import settings
from flydsl.runtime.calls import arguments as checks, dry_run, undeclared_writes
from flydsl.runtime.calls.contract import Contract
from flydsl.runtime.calls.torch_hooks import between_graphs
from flydsl.runtime.compiling import locks
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.launch import messages
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Cpu, Gpu, Loaded, open_device
from flydsl.runtime.launch.fast_launch import FastPaths, Launch, binder
from flydsl.tracing.source import Source
from flydsl.tracing.trace import Kind, places_of, trace


@dataclass
class Specialisation:
    kinds: Mapping[str, Kind]
    compiled: CompiledKernel
    dependencies: Dependencies
    contract: Contract
    loaded: dict[torch.device, Loaded] = field(default_factory=dict)


class _Ready(NamedTuple):
    """A specialisation on one device, whether it was compiled or bundled."""

    contract: Contract
    dependencies: Dependencies
    loaded: Loaded


_Note = Callable[[_Ready, Launch], None]


class Kernel:
    """A function that runs once for each block of a grid: `kernel[grid](*arguments)`."""

    def __init__(self, source: Source, options: Options) -> None:
        _check_options(options)
        self._source = source
        self._options = options
        functools.update_wrapper(self, source.function, updated=())
        self._name = source.function.__name__
        self._signature = inspect.signature(source.function)
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self._signature.parameters.values()):
            raise TypeError(
                f"the kernel {self._name} must name each of its parameters: *args and **kwargs are not supported"
            )
        self._roles = {name: checks.role_of(parameter) for name, parameter in self._signature.parameters.items()}
        self._specialisations: dict[Hashable, Specialisation] = {}
        self._ready: dict[Hashable, _Ready] = {}
        self._variants: dict[Options, Kernel] = {options: self}
        self._asked: dict[Hashable, Kernel] = {}  # the same, by the arguments of `options`, which is called often
        self._paths = FastPaths(self._name, self._signature, self._launch_slowly)

    def options(self, **changes: Any) -> Kernel:
        """The same kernel with other values for `fly.kernel`'s options."""
        if is_dynamo_compiling():
            return cast(Kernel, between_graphs(self.options, **changes))
        if found := self._asked.get(key := (*changes.items(), *map(type, changes.values()))):
            return found
        _check_names(changes)
        options = dataclasses.replace(self._options, **changes)
        if options not in self._variants:
            self._variants[options] = Kernel(self._source, options)
        return self._asked.setdefault(key, self._variants[options])

    def __getitem__(self, grid: Any) -> Launch:
        if is_dynamo_compiling():
            return lambda *args, **kwargs: between_graphs(lambda: self[grid](*args, **kwargs))
        if not (notes := dry_run.current.get()):
            return MethodType(self._paths.launch, () if grid is None else grid)
        if run := notes.run:
            return lambda *args, **kwargs: run(self, grid, self._by_name(grid, *args, **kwargs))
        return lambda *args, **kwargs: notes.launches.append((self, args, kwargs))

    @functools.cached_property
    def _by_name(self) -> Launch:
        """From a launch's grid and arguments to the arguments by name."""
        return binder(self._name, self._signature, lambda grid, arguments: arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if builder.is_tracing():
            raise CompileError(f"a kernel cannot call the kernel {self._name}: make it a @fly.func")
        raise TypeError(f"a launch needs a grid: write {self._name}[blocks](...)")

    def __repr__(self) -> str:
        return f"<kernel {self._name}>"

    def _launch_slowly(self, grid: Any, arguments: dict[str, Any], note: _Note | None = None) -> None:
        """`note` is told what was launched, if anything."""
        try:
            self._launch(grid, arguments, note)
        except CompileError as error:
            raise error.with_traceback(None) from None

    def _launch(self, grid: Any, arguments: dict[str, Any], note: _Note | None) -> None:
        if builder.is_tracing():
            self()
        kinds = checks.classify(self._roles, arguments)
        where = checks.device_of(self._name, arguments)
        device = open_device(where)
        target = device.target()
        sizes = checks.check_grid(grid, target, self._options.threads)
        if 0 in sizes:
            return
        if dry_run.recorder:
            with locks.compiling:
                dry_run.recorder(self, kinds, target)
            if where.type == "meta":
                return
        ready = self._prepare(kinds, target.without(settings.disabled()), device, where)
        ready.contract.check(self._name, arguments)
        undeclared_writes.report(self._name, ready.contract.written, arguments)
        slots = ready.contract.slots
        with messages.logged(self._name, ready.contract.messages, where) as log:
            arguments = {**arguments, **log}
            launch = ready.loaded.bind(sizes, slots, arguments)
            if not log and not dry_run.recorder and not dry_run.current.get():
                valid = device.while_valid(ready.dependencies.unchanged)
                self._paths.path(arguments, kinds).remember(grid, arguments, valid, launch)
            launch(*(checks.slot_value(slot, arguments) for slot in slots if not slot.is_geometry))
        if note:
            note(ready, launch)

    def _prepare(self, kinds: Mapping[str, Kind], target: Target, device: Cpu | Gpu, where: torch.device) -> _Ready:
        key = where, target.identity, *kinds.values()
        known = self._ready.get(key)
        if known and known.dependencies.unchanged():
            return known
        with locks.compiling:
            ready = self._from_bundle(kinds, target, device) if isinstance(device, Gpu) else None
            if ready is None:
                with self._dropping_on_failure(found := self._specialise(kinds, target)):
                    if where not in found.loaded:
                        found.loaded[where] = device.load(found.compiled)
                ready = _Ready(found.contract, found.dependencies, found.loaded[where])
            self._ready[key] = ready
        return ready

    def _from_bundle(self, kinds: Mapping[str, Kind], target: Target, device: Gpu) -> _Ready | None:
        if not settings.bundles():
            return None
        from flydsl.runtime.bundles import lookup  # which most processes never need

        dependencies = Dependencies(places_of(self._source, kinds))
        entry = lookup.find(self._source.function, self._options, kinds, target)
        return None if entry is None else _Ready(entry.contract, dependencies, device.load_bundled(entry))

    @contextlib.contextmanager
    def _dropping_on_failure(self, found: Specialisation) -> Iterator[None]:
        """Lowering rewrites a program in place, so one that it left halfway, as on an interrupt, is traced again."""
        try:
            yield
        except BaseException:
            self._specialisations = {key: each for key, each in self._specialisations.items() if each is not found}
            raise

    def _specialise(self, kinds: Mapping[str, Kind], target: Target) -> Specialisation:
        target = target.without(settings.disabled())
        key = target.identity, *kinds.values()
        known = self._specialisations.get(key)
        if known and known.dependencies.unchanged():
            return known
        program = trace(self._source, kinds, self._options)
        reason = f"{known.dependencies.changed()} changed" if known else self._novelty(kinds, target)
        compiled = CompiledKernel(program, target, reason)
        dependencies = Dependencies(places_of(self._source, kinds))
        found = self._specialisations[key] = Specialisation(kinds, compiled, dependencies, Contract.of(program))
        if known and known.compiled.ir == compiled.ir:
            found.loaded = known.loaded
        return found

    def _specialise_for(self, args: Any, kwargs: Mapping[str, Any], target: Target) -> Specialisation:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with locks.compiling:
            return self._specialise(checks.classify(self._roles, bound.arguments), target)

    def _novelty(self, kinds: Mapping[str, Kind], target: Target) -> str:
        earlier = [known.kinds for known in self._specialisations.values() if known.compiled.target == target.name]
        changes = [[name for name, kind in kinds.items() if kind != other[name]] for other in earlier]
        fewest = min(changes, key=len, default=[])
        return f"a new specialisation of {', '.join(fewest)}" if earlier else "it was not in the cache"


def _check_names(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - {option.name for option in dataclasses.fields(Options)}:
        hint = checks.HINTS.get(
            name := min(unknown), "it has threads, blocks_per_sm, max_registers and dependent_launch"
        )
        raise TypeError(f"a kernel has no option {name!r}: {hint}")


def _check_options(options: Options) -> None:
    threads = options.threads
    blocks = options.blocks_per_sm
    if type(threads) is not int or threads < 32 or threads % 32:
        raise ValueError(f"threads must be a positive multiple of 32, got {threads!r}")
    if blocks is not None and (type(blocks) is not int or not 1 <= blocks <= 32):
        raise ValueError(f"blocks_per_sm must be None or an int from 1 to 32, got {blocks!r}")
    if (most := options.max_registers) is not None and (type(most) is not int or not 24 <= most <= 255):
        raise ValueError(f"max_registers must be None or an int from 24 to 255, got {most!r}")
    if most and blocks:
        raise ValueError("blocks_per_sm and max_registers both limit registers: give one of them")
    if type(options.dependent_launch) is not bool:
        raise TypeError(f"dependent_launch must be True or False, got {options.dependent_launch!r}")


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    threads: int = 128,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
    dependent_launch: bool = False,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    threads: int = 128,
    blocks_per_sm: int | None = None,
    max_registers: int | None = None,
    dependent_launch: bool = False,
    **unknown: Any,
) -> Any:
    """Makes a function a kernel.

    `threads` is the size of a block, rounded up to whole waves. `blocks_per_sm` limits registers so that this many
    blocks fit on a multiprocessor, and `max_registers` limits them outright. With `dependent_launch`, the kernel runs
    up to its first access to a tensor before it waits for the previous one to end.
    """
    _check_names(unknown)
    options = Options(threads, blocks_per_sm, dependent_launch, max_registers)
    return (
        (lambda function: Kernel(Source(function), options)) if function is None else Kernel(Source(function), options)
    )


def compile(kernel: Kernel, /, *args: Any, **kwargs: Any) -> CompiledKernel:
    """Compiles a kernel for the given arguments without running it. Tensors may be on any device, `meta` included.

    The keyword `target` names the GPU; by default it is the one that a launch would use. If the kernel has a parameter
    of its own called `target`, pass that by position.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"fly.compile takes a @fly.kernel function, got {kernel!r}")
    if (name := kwargs.pop("target", None)) is not None and not isinstance(name, str) and "target" in kernel._roles:
        raise TypeError(f"fly.compile's keyword `target` names a GPU: pass {kernel._name}'s own by position")
    gpus = [value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor) and value.is_cuda]
    target = open_device(next(iter(gpus), torch.device("cpu"))).target() if name is None else target_named(name)
    try:
        with locks.compiling, kernel._dropping_on_failure(found := kernel._specialise_for(args, kwargs, target)):
            found.compiled.mlir  # noqa: B018  (the remaining mistakes show while lowering)
    except CompileError as error:
        raise error.with_traceback(None) from None
    return found.compiled
