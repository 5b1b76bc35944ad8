"""Numerical tests take the `device` fixture, and so run on each emulated target, and on a GPU where there is one."""

import gc
import os
import time
from pathlib import Path

import binaries
import fast_path
import numpy as np
import pytest
import sampling
import torch
from harness import poisoned
from mock_gpu import build_cuda

import flydsl.runtime.compiling.cache
import pytest_flydsl
from flydsl.runtime import settings
from flydsl.runtime.compiling.stages import Stages
from flydsl.runtime.launch.specialisations import Specialisations

pytest_plugins = ["pytest_flydsl"]  # which an installation has registered already
collect_ignore = ["engines"]  # each of which `make test-engines` runs in an environment of its own

# FLYDSL_TEST_TARGETS="sm_70 gfx942" runs everything on other targets, and on a GPU as code for those that it can run.
EMULATED = os.environ.get("FLYDSL_TEST_TARGETS", "sm_90 gfx950").split()
ON_GPU = [f"gpu:{name}" for name in EMULATED] if "FLYDSL_TEST_TARGETS" in os.environ else ["gpu"]

# Every worker and every run shares it. A test of the cache, or one that patches the compiler, takes `cache` instead.
SHARED_CACHE = Path(os.environ.get("FLYDSL_TEST_CACHE") or Path(__file__).parents[1] / "build" / "test_cache").resolve()
SHARED_CACHE_BYTES = 2 << 30


def pytest_addoption(parser):
    parser.addoption("--backlog", type=Path, metavar="FOLDER", help="where programs wait for a sweep to assemble them")


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(items):
    sampling.mark_sweeps(items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_runtest_setup():
    """Or the compiler's many small objects have the collector walk torch and every earlier kernel again and again."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):  # so once, after every worker
        with settings.overridden(FLYDSL_CACHE_DIR=str(SHARED_CACHE)):
            flydsl.runtime.compiling.cache.prune(SHARED_CACHE_BYTES)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("FLYDSL_", "AITER_")) and "GOLDEN" not in name]:
            patch.delenv(name)
        patch.setenv("FLYDSL_CACHE_DIR", str(SHARED_CACHE))
        patch.setenv("FLYDSL_TABLES", str(tmp_path_factory.mktemp("tables")))
        if torch.cuda.is_available():
            pytest_flydsl.tie_plans_to_the_environment(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def checked_amd_assembly(tmp_path_factory):
    """All of it: as this process makes or reads it, and at the end whatever other processes have left in a cache."""
    usual = Stages.code

    def and_check(stages, program):
        code = usual(stages, program)
        binaries.check_assembly(stages.target.name, code.assembly)
        return code

    start = time.time()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stages, "code", and_check)
        yield
    for folder in (SHARED_CACHE, tmp_path_factory.getbasetemp()):
        binaries.check_entries(folder, used_since=start)


@pytest.fixture(scope="session")
def backlog(pytestconfig):
    folder = pytestconfig.getoption("backlog")
    return binaries.Backlog(pytestconfig.invocation_params.dir / folder) if folder else None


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


def _open(request, monkeypatch):
    """As `fly_device` does, and with more checks of the compiler."""
    device = pytest_flydsl.open_target(request.param, monkeypatch)
    if device.type == "cuda":
        fast_path.launch_by_the_fast_path(monkeypatch)
    else:
        _assemble_too(request, monkeypatch)
    return device


def _assemble_too(request, monkeypatch):
    test = request.node.nodeid
    backlog = request.getfixturevalue("backlog")
    is_put_off = backlog and not request.node.get_closest_marker("sweep") and not binaries.is_in_the_sample(test)
    usual = Specialisations.get

    def and_assemble(*arguments):
        found = usual(*arguments)
        if is_put_off:
            backlog.add(test, found.compiled)
        else:
            binaries.check_binary(found.compiled.binary)
        return found

    monkeypatch.setattr(Specialisations, "get", and_assemble)


def _on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        names = pytest_flydsl.chosen_targets(metafunc.config) or [*EMULATED, *ON_GPU]
        targets = [_on_gpu(name) if name.startswith("gpu") else name for name in names]
        pytest_flydsl.parametrize(metafunc, "device", targets)


@pytest.fixture
def device(request, monkeypatch):
    return _open(request, monkeypatch)


@pytest.fixture(
    params=["sm_70", "sm_80", "sm_90", "gfx942", "gfx950", *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))]
)
def any_device(request, monkeypatch):
    """For what differs between one vendor's targets."""
    return _open(request, monkeypatch)


@pytest.fixture(params=["sm_80", "sm_90", "gfx942", "gfx950", *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))])
def bf16_device(request, monkeypatch):
    """For large bf16 products. Those of sm_70 are scalar, and take the emulator a minute each."""
    return _open(request, monkeypatch)


@pytest.fixture(params=["sm_80", *EMULATED, *map(_on_gpu, ("gpu", "gpu:sm_70", "gpu:sm_80"))])
def most_devices(request, monkeypatch):
    """For tests with many cases, which the emulator would take too long to run on every target."""
    return _open(request, monkeypatch)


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
