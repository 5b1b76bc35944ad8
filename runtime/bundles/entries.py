"""One compiled kernel in a bundle: what it assumes of a call, and how it is launched."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from flydsl.ir import Options
from flydsl.lowering.thread.program import ThreadProgram
from flydsl.runtime.bundles.fingerprint import VERSION, spell
from flydsl.runtime.calls.contract import Contract
from flydsl.tracing.trace import Constant, Kind, ScalarKind, TensorKind, TupleKind

Assumption = TensorKind | ScalarKind | str  # a constant goes by its spelling, and a tuple by its length


def assumptions(kinds: Mapping[str, Kind]) -> dict[str, Assumption]:
    return {name: _assumption(kind) for name, kind in kinds.items()}


def _assumption(kind: Kind) -> Assumption:
    if isinstance(kind, TupleKind):
        return f"a tuple of {kind.length} tensors"
    return spell(kind.value) if isinstance(kind, Constant) else kind


def holds(assumed: Assumption | None, actual: Assumption | None) -> bool:
    """Code that assumes less of an argument than is true of it is still right."""
    if isinstance(assumed, ScalarKind) and isinstance(actual, ScalarKind):
        return assumed.passed_as is actual.passed_as and actual.divisor % assumed.divisor == 0
    if isinstance(assumed, TensorKind) and isinstance(actual, TensorKind):
        return _holds_of_tensor(assumed, actual)
    return assumed == actual


def _holds_of_tensor(assumed: TensorKind, actual: TensorKind) -> bool:
    sizes = zip(assumed.size_divisors, actual.size_divisors)
    return (
        assumed.dtype == actual.dtype
        and len(assumed.size_divisors) == len(actual.size_divisors)
        and assumed.aliases == actual.aliases
        and (actual.aligned or not assumed.aligned)
        and (actual.small or not assumed.small)
        and (actual.short_axes or not assumed.relies_on_short_axes)
        and all(true % needed == 0 for needed, true in sizes)
        and all(map(_holds_of_stride, assumed.stride_divisors, actual.stride_divisors))
    )


def _holds_of_stride(assumed: int | None, actual: int | None) -> bool:
    """Each is a divisor of the stride, or None for a stride of 1."""
    if assumed is None:
        return actual is None
    return (actual or 1) % assumed == 0


@dataclass(frozen=True)
class Entry:
    name: str
    source: str  # the fingerprint
    options: Options
    target: str
    features: frozenset[str]  # that the compiler was free to use
    arguments: Mapping[str, Assumption]
    contract: Contract
    program: ThreadProgram  # without its MLIR
    binary: bytes = dataclasses.field(repr=False)
    assembly: bytes | None = dataclasses.field(repr=False)  # from which a later generation's driver makes its own
    version: int = VERSION  # of the format, which says what the fingerprint covers
