"""A GPU for CPU tensors that compiles nothing and notes each launch, to hold a replay to what its host code does."""

import itertools
import types
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from flydsl.runtime.calls import dry_run, torch_hooks
from flydsl.runtime.calls.tuples import with_fields, with_members
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch import devices
from flydsl.runtime.replay.replayer import Replayer


class Launch(NamedTuple):
    compiled: object
    grid: tuple
    values: dict  # by parameter


class _Loaded(devices.OnGpu):
    _driver = types.SimpleNamespace(
        vendor="nvidia", architecture="sm_90", generation=90, shared_bytes=227 << 10, index=0
    )

    def __init__(self, compiled, launches):
        self._compiled = compiled
        self._launches = launches

    def check_grid(self, grid):
        pass

    def slots(self, grid, parameters, values):
        return lambda: self._slot(list(grid), parameters, list(values))

    def _slot(self, grid, parameters, values):
        def pack(*changing):
            values[: len(changing)] = changing

        def resize(sizes, geometry):
            grid[:] = sizes
            values[:] = [None] * (len(values) - len(geometry)) + list(geometry)

        def go():
            self._launches.append(Launch(self._compiled, tuple(grid), dict(zip(parameters, values))))

        return interface.Slot(pack, (), lambda stream: None, go, None, resize)


class NotedGpu:
    """A kernel remembers what it was launched on, so a test with this needs kernels, or a process, of its own."""

    def __init__(self, patch):
        self.launches = []
        self.allocations = []  # of replays
        self.slow_calls = 0  # of replayed functions and ops
        gpu = devices.Gpu(_Loaded._driver)
        gpu.load = lambda compiled: _Loaded(compiled, self.launches)
        patch.setattr(devices, "_open", lambda device: gpu)
        patch.setattr(interface, "torch_hooks", lambda: (lambda: 0, lambda index: 0))
        patch.setattr(torch_hooks, "allocator", lambda device: self._allocate)
        history = Replayer._history

        def counted(*arguments):
            self.slow_calls += 1
            return history(*arguments)

        patch.setattr(Replayer, "_history", counted)

    def _allocate(self, sizes, strides, dtype):
        self.allocations.append(torch.empty_strided(sizes, strides, dtype=dtype))
        return self.allocations[-1]

    def check(self, function, *args, **kwargs):
        """Calls it, and returns whether a plan served. If so, that must have done what the host code does."""
        before = self.slow_calls
        self.launches.clear()
        self.allocations.clear()
        result = function(*args, **kwargs)
        if self.slow_calls > before:
            return False
        replayed = self.launches.copy()
        self.launches.clear()
        tensors = []  # of each launch, which are kept so that none takes another's address

        def launch(kernel, grid, arguments):
            count = len(self.launches)
            kernel._launch_slowly(grid, arguments)
            tensors.extend([with_members(arguments)] * (len(self.launches) - count))

        with dry_run.taking_notes(launch):
            expected = function(*args, **kwargs)

        starts = _Starts()
        for given in with_fields({f"arg{index}": value for index, value in enumerate(args)} | kwargs).values():
            if isinstance(given, torch.Tensor):
                starts.meet(given, given.data_ptr())
        for actual, written in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            if written is not None:
                assert (actual.shape, actual.stride(), actual.dtype) == (written.shape, written.stride(), written.dtype)
                starts.meet(written, actual.data_ptr())
        for actual, written, arguments in zip(replayed, self.launches, tensors, strict=True):
            assert actual.compiled is written.compiled and actual.grid == written.grid
            for parameter, value in actual.values.items():
                if parameter.part == "pointer":
                    starts.meet(arguments[parameter.argument], value)
                else:
                    assert value == written.values[parameter], parameter
        starts.check_new_ones_lie_apart_in(self.allocations)
        return True


class _Starts:
    """Where the replay had each storage that the host code uses."""

    def __init__(self):
        self._known = {}

    def meet(self, tensor, address):
        if not tensor.numel():
            assert address == 0
            return
        storage = tensor.untyped_storage()
        start = address - (tensor.data_ptr() - storage.data_ptr())
        assert self._known.setdefault(storage.data_ptr(), (start, start + storage.nbytes()))[0] == start

    def check_new_ones_lie_apart_in(self, allocations):
        new = sorted(span for own, span in self._known.items() if span[0] != own)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(new))
        rooms = [(each.data_ptr(), each.data_ptr() + each.untyped_storage().nbytes()) for each in allocations]
        for start, end in new:
            assert start % 16 == 0 and any(first <= start and end <= last for first, last in rooms)
