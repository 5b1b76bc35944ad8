"""Numerical tests take the `device` fixture, and so run on each emulated target, and on a GPU where there is one."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import poisoned
from mock_gpu import build_cuda
from random_kernels import amd_assembly

from flydsl.lowering.amd import compiler as amd_compiler
from flydsl.runtime.calls import dry_run
from flydsl.runtime.compiling.cache import read as read_entry
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.launch.specialisations import Specialisations

# FLYDSL_TEST_TARGETS="sm_70 gfx942" runs everything on other targets, and on a GPU as code for those that it can run.
EMULATED = os.environ.get("FLYDSL_TEST_TARGETS", "sm_90 gfx950").split()
ON_GPU = [f"gpu:{name}" for name in EMULATED] if "FLYDSL_TEST_TARGETS" in os.environ else ["gpu"]


def pytest_collection_modifyitems(items):
    gc.freeze()  # or the compiler's many small objects have the collector walk all of torch again and again
    gc.set_threshold(50_000)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("FLYDSL_", "AITER_")) and "GOLDEN" not in name]:
            patch.delenv(name)
        patch.setenv("FLYDSL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FLYDSL_TABLES", str(tmp_path_factory.mktemp("tables")))
        yield


@pytest.fixture(scope="session", autouse=True)
def checked_amd_assembly(tmp_path_factory):
    """All of it: as it is made in this process, and at the end whatever other processes have left in a cache."""
    to_assembly = amd_compiler.to_assembly
    checked = set()

    def and_check(llvm_ir, target):
        assembly = to_assembly(llvm_ir, target)
        amd_assembly.check(assembly)
        checked.add(hash(assembly))
        return assembly

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(amd_compiler, "to_assembly", and_check)
        yield
    for path in tmp_path_factory.getbasetemp().rglob("*-gfx*.asm"):
        parts = read_entry(path)  # or None for a lock, which has its entry's name
        if parts and hash(parts["asm"].decode()) not in checked:
            amd_assembly.check(parts["asm"].decode())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder."""
    monkeypatch.setenv("FLYDSL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def poisoned_allocations(monkeypatch):
    """Every new tensor starts as NaN or its type's largest integer, and torch is deterministic."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Only those of ops, for tests whose references torch has no deterministic way to compute."""
    monkeypatch.setattr(
        "flydsl.runtime.torch_ops.ops._allocate", lambda outputs, on: [poisoned(*each, on) for each in outputs]
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """The mock of NVIDIA's driver."""
    return build_cuda(tmp_path_factory.mktemp("mock"))[0]


def _open(name, monkeypatch):
    """Every launch on an emulated target is also compiled to a binary, so that the back ends see the same programs."""
    place, _, target = name.rpartition(":")
    if target != "gpu":
        monkeypatch.setenv("FLYDSL_TARGET", target)
    if place or target == "gpu":
        if torch.version.hip and place:
            pytest.skip("needs an NVIDIA GPU")
        # A GPU reads FLYDSL_TARGET only on a launch's slow path.
        monkeypatch.setattr(Kernel, "__getitem__", _always_slowly)
        return torch.device("cuda")
    specialise = Specialisations.get

    def and_assemble(self, kinds, target):
        found = specialise(self, kinds, target)
        assert found.compiled.binary.startswith(b"\x7fELF")
        return found

    monkeypatch.setattr(Specialisations, "get", and_assemble)
    return torch.device("cpu")


def _always_slowly(kernel, grid, usual=Kernel.__getitem__):
    if dry_run.current.get():
        return usual(kernel, grid)

    def launch(*args, **kwargs):
        bound = kernel._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        kernel._launch_slowly(grid, dict(bound.arguments))

    return launch


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


@pytest.fixture(params=[*EMULATED, *map(_on_gpu, ON_GPU)])
def device(request, monkeypatch):
    return _open(request.param, monkeypatch)


@pytest.fixture(
    params=["sm_70", "sm_80", "sm_90", "gfx942", "gfx950", *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))]
)
def any_device(request, monkeypatch):
    """For what differs between one vendor's targets."""
    return _open(request.param, monkeypatch)


@pytest.fixture(params=["sm_80", "sm_90", "gfx942", "gfx950", *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))])
def bf16_device(request, monkeypatch):
    """For large bf16 products. Those of sm_70 are scalar, and take the emulator a minute each."""
    return _open(request.param, monkeypatch)


@pytest.fixture(params=["sm_80", *EMULATED, *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))])
def most_devices(request, monkeypatch):
    """For tests with many cases, which the emulator would take too long to run on every target."""
    return _open(request.param, monkeypatch)


@pytest.fixture
def golden_folder():
    if not (folder := os.environ.get("FLYDSL_GOLDEN_DIR")):
        pytest.skip("FLYDSL_GOLDEN_DIR does not name a folder of aiter's reference outputs")
    return Path(folder)


@pytest.fixture
def golden(golden_folder):
    def load(name):
        arrays = np.load(golden_folder / f"{name}.npz")
        return {
            key: torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
            if key.endswith("_bf16")
            else torch.from_numpy(value)
            for key, value in arrays.items()
        }

    return load
