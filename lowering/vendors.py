"""The vendors and their targets. This is the one module outside a vendor's package that names it.

Importing it loads neither MLIR nor LLVM. Asking for a back end does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flydsl.lowering import amd, nvidia
from flydsl.lowering.amd import assembler as amd_assembler, compiler as amd_compiler
from flydsl.lowering.binary.tools import Assembler, Compiler
from flydsl.lowering.nvidia import assembler as nvidia_assembler, compiler as nvidia_compiler
from flydsl.lowering.target import Target

if TYPE_CHECKING:
    from flydsl.lowering.backend import Backend


@dataclass(frozen=True)
class Vendor:
    targets: Sequence[Target]
    scope: str  # for the owner of a GPU that runs none of them
    backend: Callable[[Target], Backend]
    compiler: Compiler
    assembler: Assembler


def _nvidia_backend(target: Target) -> Backend:
    from flydsl.lowering.nvidia.backend import backend_for

    return backend_for(target)


def _amd_backend(target: Target) -> Backend:
    from flydsl.lowering.amd.backend import backend_for

    return backend_for(target)


_VENDORS = {
    nvidia.VENDOR: Vendor(nvidia.TARGETS, nvidia.SCOPE, _nvidia_backend, nvidia_compiler, nvidia_assembler),
    amd.VENDOR: Vendor(amd.TARGETS, amd.SCOPE, _amd_backend, amd_compiler, amd_assembler),
}
_TARGETS = {target.name: target for vendor in _VENDORS.values() for target in vendor.targets}


def vendor_of(target: Target) -> Vendor:
    return _VENDORS[target.vendor]


def scope_of(vendor: str) -> str:
    return _VENDORS[vendor].scope


def targets() -> dict[str, Target]:
    return _TARGETS


def vendor_and_target_names() -> list[str]:
    return [*_VENDORS, *_TARGETS]


def target_named(name: str, what: str = "target") -> Target:
    if name not in _TARGETS:
        raise ValueError(f"{what} must be one of {', '.join(_TARGETS)}, not {name!r}")
    return _TARGETS[name]
