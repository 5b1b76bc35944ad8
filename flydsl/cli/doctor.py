"""`flydsl doctor`: tries each thing that this host may need, and says how to get what it lacks."""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.metadata
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.cli.options import Commands, add_imports
from flydsl.cli.wording import amount, counted
from flydsl.frames import PACKAGE
from flydsl.lowering.binary.tools import MLIR_DISTRIBUTIONS, packaged, pip_install
from flydsl.lowering.vendors import target_named, targets, vendor_of
from flydsl.runtime import settings
from flydsl.runtime.bundles import archive
from flydsl.runtime.compiling import cache
from flydsl.runtime.launch.devices import Gpu, open_device
from flydsl.runtime.tuning import catalogue
from flydsl.runtime.tuning.dispatch import OPERATORS

_PROBLEM = "PROBLEM"


class Check(NamedTuple):
    title: str
    attempt: Callable[[], str]
    is_needed: bool = True


def register(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="check the toolchain, the GPUs, the cache, bundles and tables")
    add_imports(parser)
    parser.set_defaults(run=_run)


def _new_kernel() -> fly.Kernel:
    @fly.kernel
    def count(out: fly.Tensor) -> None:
        out[:4] = fly.arange(4).to(fly.f32)

    return count


def _mlir() -> str:
    try:
        importlib.import_module("mlir.ir")
    except (ImportError, OSError) as error:
        raise fly.ToolchainError(f"{error}. To compile kernels: {pip_install(*MLIR_DISTRIBUTIONS)}") from None
    try:
        return f"{MLIR_DISTRIBUTIONS[0]} {importlib.metadata.version(MLIR_DISTRIBUTIONS[0])}"
    except importlib.metadata.PackageNotFoundError:
        return "mlir.ir imports"


def _code_generator(target: str) -> str:
    described: str = vendor_of(target_named(target)).compiler.describe()
    return described


def _builds(target: str) -> str:
    compiled = fly.compile(_new_kernel(), torch.empty(4), target=target)
    return f"compiles, to {len(compiled.binary):,} bytes of binary"


def _runs(device: str) -> str:
    out = torch.full((4,), -1.0, device=device)
    _new_kernel()[1](out)
    if out.tolist() != [0, 1, 2, 3]:
        raise fly.ToolchainError(f"a kernel that counts from 0 to 3 wrote {out.tolist()}")
    return f"compiles and runs a kernel as {fly.target_of(device)}"


def _no_gpu() -> str:
    if not torch.version.cuda and not torch.version.hip:
        raise fly.ToolchainError("this build of torch is for the CPU alone: install one for CUDA or ROCm")
    raise fly.ToolchainError("torch finds none: check the driver, and CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES")


def _gpu(index: int) -> str:
    device = open_device(torch.device("cuda", index))
    assert isinstance(device, Gpu)
    driver = f"{device.driver.identity()}, " if torch.version.cuda else ""  # AMD's tools have their own line
    return f"{torch.cuda.get_device_name(index)}, {driver}target {device.target().name}"


def _cache() -> str:
    folder = settings.cache_folder()
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ValueError(f"cannot write to {folder} ({error.strerror}): set FLYDSL_CACHE_DIR") from None
    return f"{folder}, {amount(cache.stored())}"


def _only_the_cache() -> str:
    if not cache.stored():
        raise ValueError("the cache is empty and FLYDSL_BUNDLES is not set, so every launch will fail")
    return "FLYDSL_BUNDLES is not set, so only the kernels in the cache will run"


def _bundle(path: Path) -> str:
    entries = archive.read(path).entries
    built = sorted({entry.target for entry in entries})
    if torch.cuda.is_available():
        target = fly.target_of("cuda")
        if target not in built:
            raise ValueError(f"{path} was built for {', '.join(built)}, and this GPU needs --target {target}")
    return f"{path}, {len(entries)} kernels for {', '.join(built)}"


def _tables() -> str:
    with warnings.catch_warnings(record=True, action="always") as faults:
        count = sum(len(catalogue.rows(name, None)) for name in OPERATORS)
    if faults:
        raise ValueError(str(faults[0].message))
    return f"{count} rows of your own in {', '.join(map(str, settings.tables()))}"


def _disabled() -> str:
    if problem := settings.misnamed(settings.disabled()):
        raise ValueError(problem)
    return ", ".join(settings.disabled())


def _in_a_spare_cache(attempt: Callable[[str], str], subject: str) -> str:
    """A hit would say nothing of the tools."""
    with (
        tempfile.TemporaryDirectory(prefix="flydsl-") as folder,
        settings.overridden(FLYDSL_CACHE_DIR=folder, FLYDSL_RUN_ONLY="", FLYDSL_BUNDLES="", FLYDSL_DUMP_DIR=""),
    ):
        return attempt(subject)


def _versions() -> str:
    return f"{fly.__version__}, Python {platform.python_version()}, torch {torch.__version__}"


def _import_name() -> str:
    """AMD's distribution is called flydsl, and this one flydsl-tiles."""
    theirs = next(iter(importlib.metadata.distributions(name="flydsl")), None)
    if theirs is None:
        return PACKAGE
    if PACKAGE != "flydsl":
        return f"{PACKAGE}, beside AMD's FlyDSL {theirs.version}"
    raise ValueError(
        f"AMD's FlyDSL {theirs.version} is installed too, and both claim `import flydsl`, which breaks aiter. "
        f"To keep both: pip uninstall flydsl-tiles; pip install --force-reinstall --no-deps flydsl=={theirs.version}; "
        "and pip install this project's folder beside_aiter, which imports as flydsl_tiles"
    )


def _checks() -> Iterator[Check]:
    compiles = not settings.run_only()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    has_amd_gpu = gpus > 0 and bool(torch.version.hip)
    has_amd_extra = packaged("ziglang", "zig") is not None
    wants_amd = has_amd_gpu or has_amd_extra

    yield Check("flydsl", _versions)
    yield Check("import name", _import_name)
    yield Check("MLIR", _mlir, is_needed=compiles)
    yield Check("LLVM", functools.partial(_code_generator, "sm_90"), is_needed=compiles)
    yield Check("AMD's LLVM", functools.partial(_code_generator, "gfx950"), is_needed=compiles and wants_amd)
    for name in targets():  # a launch has the driver assemble, so only a build needs these
        yield Check(f"build {name}", functools.partial(_in_a_spare_cache, _builds, name), is_needed=False)

    yield Check("emulator", functools.partial(_in_a_spare_cache, _runs, "cpu"), is_needed=compiles and not gpus)
    for index in range(gpus):
        yield Check(f"GPU {index}", functools.partial(_gpu, index))
    if gpus:
        yield Check("launch", functools.partial(_in_a_spare_cache, _runs, "cuda"), is_needed=compiles)
    else:
        yield Check("GPU", _no_gpu, is_needed=False)

    yield Check("cache", _cache, is_needed=compiles)
    for path in settings.bundles():
        yield Check("bundle", functools.partial(_bundle, path))
    if not compiles and not settings.bundles():
        yield Check("run only", _only_the_cache)
    yield Check("tables", _tables)
    if settings.disabled():
        yield Check("disabled", _disabled)


def _outcome(check: Check) -> tuple[str, str]:
    """The verdict, and what to say."""
    try:
        return "ok", check.attempt()
    except Exception as error:  # whatever a broken installation raises
        on_one_line = " ".join(str(error).split())
        return _PROBLEM if check.is_needed else "absent", on_one_line or repr(error)


def _run(options: argparse.Namespace) -> int:
    problems = 0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # each has a line of its own here
        for check in _checks():
            verdict, text = _outcome(check)
            print(f"{verdict:9}{check.title:14}{text}", flush=True)
            if verdict == _PROBLEM:
                problems += 1
    print(counted(problems, "problem") if problems else "no problems")
    return 1 if problems else 0
